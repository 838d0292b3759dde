"""Reads and writes Omni3D's JSON, the format of all six of the paper's datasets."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from la3d.data.annotations import (
    AnnotatedImage,
    AnnotationStream,
    Label,
    box_to_record,
    parse_label,
)
from la3d.data.fields import Record, get_array, get_integer, get_number, get_string
from la3d.data.readers.coco_index import CocoIndex
from la3d.geometry.camera import Camera
from la3d.utils.filesystem import get_relative_path, write_atomically
from la3d.utils.report import Report


def parse_camera(record: Record) -> Camera:
    """Parse `width`, `height`, `K`, and the optional `gravity` and `camera_height` in meters.

    Raises:
        KeyError: A required field is missing.
        ValueError: A field is invalid.
    """
    size = get_integer(record, "width"), get_integer(record, "height")
    has_height = record.get("camera_height") is not None
    return replace(
        Camera.from_matrix(get_array(record, "K", 3, 3), *size),
        gravity=tuple(get_array(record, "gravity", 3).tolist()) if record.get("gravity") else None,
        height_above_ground=get_number(record, "camera_height") if has_height else None,
    )


def _find_image_directory(path: Path, index: CocoIndex) -> Path:
    """Omni3D stores its files in `datasets/Omni3D`, with image paths relative to `datasets`."""
    _, first_image = next(iter(index.images.values()))
    first_component = Path(str(first_image.get("file_path"))).parts[:1]
    for directory in (path.parent, path.absolute().parent.parent):
        if directory.joinpath(*first_component).exists():
            return directory
    return path.parent


def read_omni3d(path: Path, image_directory: Path | None, report: Report) -> AnnotationStream:
    """Open an Omni3D annotation file.

    Args:
        path: The JSON file.
        image_directory: The base of relative image paths. None uses the directory of `path`, or
            its parent if the images are there.
        report: Records each invalid record, which is then skipped.

    Raises:
        InputError: The file is not JSON, or has no valid image.
    """
    index = CocoIndex(path, report)
    base_directory = image_directory or _find_image_directory(path, index)

    def iterate_labels(image_id: int) -> Iterator[Label]:
        for location, record in index.annotations.get(image_id):
            with report.catch_record_errors(location):
                yield parse_label(record, index.get_category_id(record))

    def iterate_images() -> Iterator[AnnotatedImage]:
        for image_id, (location, record) in index.images.items():
            labels = list(iterate_labels(image_id))
            with report.catch_record_errors(location):
                file_path = get_string(record, "file_path", "")
                depth_path = get_string(record, "depth_path", "")
                yield AnnotatedImage(
                    id=image_id,
                    source_location=location,
                    camera=parse_camera(record),
                    path=base_directory / file_path if file_path else None,
                    depth_path=base_directory / depth_path if depth_path else None,
                    scene=str(record.get("scene", image_id)),
                    labels=labels,
                )

    return AnnotationStream(iterate_images(), len(index.images), index.categories)


def _format_image(image: AnnotatedImage, output_path: Path) -> Record:
    camera = image.camera
    record = {
        "id": image.id,
        "width": camera.width,
        "height": camera.height,
        "K": camera.matrix.tolist(),
        "file_path": image.path and get_relative_path(image.path, output_path),
        "depth_path": image.depth_path and get_relative_path(image.depth_path, output_path),
        "gravity": camera.gravity,
        "camera_height": camera.height_above_ground,
        "scene": image.scene,
    }
    return {key: value for key, value in record.items() if value is not None}


def write_omni3d(
    output_path: Path, images: Iterable[AnnotatedImage], categories: dict[int, str]
) -> None:
    """Stream `images` to `output_path` atomically, with image paths relative to that file."""
    image_records = []
    annotation_id = 0
    with write_atomically(output_path) as path, path.open("w", encoding="utf-8") as file:
        file.write('{"annotations": [')
        for image in images:
            image_records.append(_format_image(image, output_path))
            for label in image.labels:
                record = label.record | {
                    "id": annotation_id,
                    "image_id": image.id,
                    "category_id": label.category_id,
                    "category_name": categories[label.category_id],
                }
                record |= box_to_record(label.box) if label.box else {"valid3D": False}
                separator = ",\n" if annotation_id else ""
                file.write(separator + json.dumps(record))
                annotation_id += 1
        category_records = [{"id": index, "name": name} for index, name in categories.items()]
        file.write(f'], "images": {json.dumps(image_records)}')
        file.write(f', "categories": {json.dumps(category_records)}}}\n')
