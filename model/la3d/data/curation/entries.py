"""Stage I's file format: one line for each image and category, with objects from near to far."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from la3d.data.annotations import AnnotatedImage, normalize_name
from la3d.data.curation.filters import FilteredLabels, filter_labels
from la3d.data.fields import Record, check_strings, get_array, get_list, get_string
from la3d.data.readers.omni3d import parse_camera
from la3d.data.storage.json_stream import iterate_json_lines
from la3d.geometry.boxes_2d import get_box_centers
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import rotation_to_euler_angles
from la3d.sequence.formats.base import BOX_GRID_SIZE
from la3d.sequence.formats.compact import get_image_scale
from la3d.sequence.formats.paper import normalize_angles
from la3d.utils.arrays import Array
from la3d.utils.filesystem import get_relative_path
from la3d.utils.report import MISSING, Report, check_condition

ENTRY_FORMAT_VERSION = 1
DECIMAL_DIGITS = 4  # the paper's two are too coarse for small objects; its format rounds later
BOX_LIST_FIELDS = ("boxes_2d", "centers", "dimensions", "rotations")


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    """One Stage I line: the n objects of one category in one image."""

    image_path: Path
    camera: Camera
    category: str
    annotated_names: list[str]
    """Every category annotated in the image, including those that the filters dropped."""
    boxes_2d: Array
    """(n, 4) pixels."""
    boxes: Box3D
    """A stack of n boxes in the camera frame."""
    expressions: list[list[str]]
    """For each object, the phrases that identify it uniquely."""
    record: Record


def check_version(record: Record, expected_version: int) -> None:
    """Raise ValueError unless the `version` of `record` is `expected_version`."""
    version = record["version"]
    check_condition(
        version == expected_version, f"cannot read version {version}; expected {expected_version}"
    )


def _format_columns(filtered: FilteredLabels, camera: Camera) -> dict[str, list[Any]]:
    """Return the fields that have one value for each label."""
    normalized_boxes = filtered.boxes_2d / get_image_scale(camera)
    normalized_centers = get_box_centers(normalized_boxes)
    angles = rotation_to_euler_angles(filtered.boxes.rotation)
    pixel_columns = {
        "boxes_2d": filtered.boxes_2d.round(2).tolist(),
        "boxes_1000": (normalized_boxes * BOX_GRID_SIZE).round().astype(int).tolist(),
        "points_1000": (normalized_centers * BOX_GRID_SIZE).round().astype(int).tolist(),
    }
    float_columns = {
        "centers": filtered.boxes.center,
        "dimensions": filtered.boxes.dimensions,
        "rotations": filtered.boxes.rotation,
        "euler_zyx": normalize_angles(angles),
        "euler_sin": (np.sin(angles) + 1) / 2,
        "euler_cos": (np.cos(angles) + 1) / 2,
        "visibility": filtered.visibility,
        "truncation": filtered.truncation,
    }
    return pixel_columns | {
        key: values.round(DECIMAL_DIGITS).tolist() for key, values in float_columns.items()
    }


def format_entries(
    image: AnnotatedImage,
    categories: dict[int, str],
    selected_names: Container[str],
    output_path: Path,
    report: Report,
) -> Iterator[Record]:
    """Filter the labels of `image`, and yield one Stage I record for each category.

    Args:
        image: It is reported and skipped if its file is missing.
        categories: The dataset's category names by id.
        selected_names: The normalized names of the categories to write.
        output_path: The file to which the image path is made relative.
        report: Counts the written and the dropped labels.
    """
    if image.path is None or not image.path.is_file():
        cause = f"there is no image {image.path or 'path'}"
        report.record_error(MISSING, image.source_location, cause)
        return
    filtered = filter_labels(image, report)
    columns = _format_columns(filtered, image.camera)
    annotated_names = {normalize_name(categories[label.category_id]) for label in image.labels}
    image_fields = {
        "version": ENTRY_FORMAT_VERSION,
        "image": get_relative_path(image.path, output_path),
        "width": image.camera.width,
        "height": image.camera.height,
        "K": image.camera.matrix.tolist(),
        "annotated": sorted(annotated_names),
    }
    label_names = [normalize_name(categories[label.category_id]) for label in filtered.labels]
    report.counts["images"] += 1
    for category in dict.fromkeys(label_names):
        indices = [index for index, name in enumerate(label_names) if name == category]
        if category not in selected_names:
            report.counts["labels dropped: category not selected"] += len(indices)
            continue
        report.counts["labels kept"] += len(indices)
        objects = {key: [column[index] for index in indices] for key, column in columns.items()}
        yield image_fields | {"category": category} | objects


def parse_boxes(record: Record) -> tuple[Array, Box3D]:
    """Parse the `BOX_LIST_FIELDS` of `record` to (n, 4) 2D boxes and a stack of n 3D boxes.

    Raises:
        ValueError: The lists differ in length, or a box is invalid.
    """
    count = len(get_list(record, "boxes_2d"))
    check_condition(
        all(len(get_list(record, key)) == count for key in BOX_LIST_FIELDS),
        "boxes_2d, centers, dimensions and rotations differ in length",
    )
    boxes_2d = get_array(record, "boxes_2d", count, 4)
    centers = get_array(record, "centers", count, 3)
    dimensions = get_array(record, "dimensions", count, 3)
    rotations = get_array(record, "rotations", count, 3, 3)
    check_condition(
        all(np.isfinite(values).all() for values in (boxes_2d, centers, dimensions, rotations)),
        "a box is not finite",
    )
    sizes_2d = boxes_2d[:, 2:] - boxes_2d[:, :2]
    check_condition(
        all((values > 0).all() for values in (sizes_2d, dimensions, centers[:, 2])),
        "a size or a depth is not positive",
    )
    return boxes_2d, Box3D(centers, dimensions, rotations)


def _parse_entry(record: Record, image_directory: Path) -> Entry:
    check_version(record, ENTRY_FORMAT_VERSION)
    boxes_2d, boxes = parse_boxes(record)
    expressions = get_list(record, "expressions", [[]] * len(boxes_2d))
    check_condition(
        0 < len(boxes_2d) == len(expressions),
        "boxes_2d is empty, or expressions has a different length",
    )
    annotated_names = list(map(normalize_name, check_strings(record["annotated"], "annotated")))
    check_condition(annotated_names, "annotated is empty")
    return Entry(
        image_path=image_directory / get_string(record, "image"),
        camera=parse_camera(record),
        category=normalize_name(get_string(record, "category")),
        annotated_names=annotated_names,
        boxes_2d=boxes_2d,
        boxes=boxes,
        expressions=[check_strings(phrases, "expressions") for phrases in expressions],
        record=record,
    )


def read_entries(path: Path, report: Report) -> Iterator[list[Entry]]:
    """Yield the entries of each image in a Stage I file. `report` records invalid lines."""
    entries = iterate_json_lines(path, partial(_parse_entry, image_directory=path.parent), report)
    for _, image_entries in groupby(entries, key=lambda entry: entry.image_path):
        yield list(image_entries)
