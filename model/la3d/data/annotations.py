"""Annotated images, independent of the file format. Records use Omni3D's field names."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

from la3d.data.fields import Record, get_array, get_number, get_numbers
from la3d.geometry.boxes_2d import get_box_areas, get_box_sizes
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.utils.arrays import Array
from la3d.utils.report import check_condition

BOX_3D_FIELDS = ("center_cam", "dimensions", "R_cam", "bbox3D_cam")
SCALAR_FIELDS = ("visibility", "truncation", "depth_error")
UNKNOWN_VALUE = -1  # Omni3D's placeholder for a missing number
ROTATION_TOLERANCE = 0.05  # maximum deviation of R_cam's columns from an orthonormal basis


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Label:
    """One annotated object."""

    category_id: int
    box: Box3D | None
    """In the camera frame. None if the annotation has no valid 3D box."""
    record: Record
    """The annotation's other fields."""

    def get_box_2d(self, *box_types: str) -> Array | None:
        """Return the first known `bbox2D_<box_type>` field as (4,) pixels, or None."""
        for box_type in box_types:
            box = self.record.get(f"bbox2D_{box_type}")
            if box is not None and max(box) != UNKNOWN_VALUE:
                return np.array(box, float)
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class AnnotatedImage:
    """An image file with its camera and labels."""

    id: int
    source_location: str
    """The annotation file and the line or index in it, for error messages."""
    camera: Camera
    path: Path | None
    depth_path: Path | None = None
    scene: str
    """Images of one scene are not independent samples."""
    labels: list[Label]


@dataclass(frozen=True, eq=False)
class AnnotationStream:
    """A dataset whose images are parsed lazily and can be iterated once."""

    images: Iterator[AnnotatedImage]
    count: int
    """The number of images, including any that the iterator skips as invalid."""
    categories: dict[int, str]


@dataclass(frozen=True, eq=False)
class Annotations:
    """A dataset in memory."""

    images: list[AnnotatedImage]
    categories: dict[int, str]


def parse_box(record: Record) -> Box3D:
    """Parse the fields `center_cam` and `dimensions`, in meters, and `R_cam`.

    Raises:
        KeyError: A field is missing.
        ValueError: A value is not finite, a size is negative, or `R_cam` is not orthonormal.
    """
    center = get_array(record, "center_cam", 3)
    dimensions = get_array(record, "dimensions", 3)
    rotation = get_array(record, "R_cam", 3, 3)
    # Python floats are faster than NumPy for three values, and this runs for every label.
    sizes = dimensions.tolist()
    x_axis, y_axis, z_axis = rotation.T.tolist()
    is_finite = math.isfinite(sum(center.tolist() + sizes))
    check_condition(is_finite, "center_cam or dimensions is not finite")
    check_condition(min(sizes) >= 0, "dimensions has a negative size")
    cross = [x_axis[i - 2] * y_axis[i - 1] - x_axis[i - 1] * y_axis[i - 2] for i in range(3)]
    if math.dist(cross, z_axis) > 1:  # a left-handed frame describes the same box
        rotation[:, 2] *= -1
    errors = [math.hypot(*axis) - 1 for axis in (x_axis, y_axis, cross)]
    errors.append(math.dist(cross, rotation[:, 2].tolist()))
    is_orthonormal = all(abs(error) < ROTATION_TOLERANCE for error in errors)
    check_condition(is_orthonormal, "R_cam is not a rotation matrix")
    return Box3D(center, dimensions, rotation)


def parse_label(record: Record, category_id: int) -> Label:
    """Parse an Omni3D annotation. Raise KeyError or ValueError for a missing or invalid field."""
    has_box = record.get("valid3D", True) and record["dimensions"] != [UNKNOWN_VALUE] * 3
    box = parse_box(record) if has_box else None
    fields = {
        key: value
        for key, value in record.items()
        if value is not None and key not in BOX_3D_FIELDS
    }
    for key in fields:
        if key.startswith("bbox2D_"):
            check_condition(math.isfinite(sum(get_numbers(fields, key, 4))), f"{key} is not finite")
        elif key in SCALAR_FIELDS:
            float(get_number(fields, key))  # raises if an integer overflows
    return Label(category_id=category_id, box=box, record=fields)


def box_to_record(box: Box3D) -> Record:
    """Convert `box` to the fields that `parse_box` reads."""
    return {
        "center_cam": box.center.tolist(),
        "dimensions": box.dimensions.tolist(),
        "R_cam": box.rotation.tolist(),
    }


def compute_truncation(projected_boxes: Array, camera: Camera) -> Array:
    """Return the fraction of the area of each (..., 4) 2D box that is outside the image."""
    clipped_areas = get_box_areas(camera.clip_boxes(projected_boxes))
    return np.asarray(1 - clipped_areas / get_box_areas(projected_boxes).clip(min=1e-9))


def add_projected_fields(label: Label, camera: Camera) -> Label:
    """Return `label` with the fields that derive from its 3D box. Existing fields are unchanged."""
    assert label.box
    projected_box = camera.project_box(label.box)
    derived_fields = {
        "behind_camera": bool(label.box.center[2] <= 0),
        "bbox2D_proj": projected_box.tolist(),
        "bbox2D_trunc": camera.clip_boxes(projected_box).tolist(),
        "truncation": float(compute_truncation(projected_box, camera)),
    }
    return replace(label, record=derived_fields | label.record)


def is_in_image(box_2d: Array, camera: Camera) -> Array:
    """Return whether each (..., 4) 2D box covers at least one pixel of the image."""
    return np.asarray(get_box_sizes(camera.clip_boxes(box_2d)).min(axis=-1) >= 1)


def normalize_name(name: str) -> str:
    """Convert a category name such as `Traffic_Cone` to `traffic cone`; ValueError if blank."""
    normalized_name = " ".join(normalize("NFC", name).replace("_", " ").lower().split())
    check_condition(normalized_name, "the category name is blank")
    return normalized_name


def assign_category_ids(names: Iterable[str]) -> dict[str, int]:
    """Number the distinct `names` in sorted order, for formats without category ids."""
    return {name: index for index, name in enumerate(sorted(set(names)))}


def create_annotation_stream(
    images: Iterator[AnnotatedImage], image_count: int, category_ids: dict[str, int]
) -> AnnotationStream:
    """Create a stream from `category_ids`, as `assign_category_ids` returns them."""
    categories = {category_id: name for name, category_id in category_ids.items()}
    return AnnotationStream(images, image_count, categories)
