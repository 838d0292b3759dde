"""Distinguishes cropped images in a dataset from intrinsics for another resolution."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from la3d.data.annotations import (
    AnnotatedImage,
    Annotations,
    Label,
    add_projected_fields,
    is_in_image,
)
from la3d.errors import BadCameraError
from la3d.geometry.boxes_2d import get_box_areas
from la3d.geometry.camera import Camera

MIN_PROJECTION_IOU = 0.8
# A tight box is smaller than the projection of its 3D box, and lies mostly inside it.
MIN_TIGHT_IOU = 0.3
MIN_TIGHT_CONTAINMENT = 0.7


def _has_derived_projection(label: Label, camera: Camera) -> bool:
    """Return whether a reader computed the projected boxes, which `data split` copies."""
    derived_record = add_projected_fields(replace(label, record={}), camera).record
    return all(label.record.get(key) == value for key, value in derived_record.items())


def _compare_boxes(label: Label, camera: Camera) -> bool | None:
    """Return whether the annotated 2D boxes agree with the 3D box, or None if there are none."""
    if label.box is None:
        return None
    projected_box = camera.clip_boxes(camera.project_box(label.box))
    tight_box = label.get_box_2d("tight")
    annotated_projection = label.get_box_2d("trunc", "proj")
    if annotated_projection is not None and _has_derived_projection(label, camera):
        annotated_projection = None
    agreements = []
    for box in (tight_box, annotated_projection):
        if box is None or not is_in_image(box, camera):
            continue
        clipped_box = camera.clip_boxes(box)
        intersection = get_box_areas(
            np.clip(clipped_box, np.tile(projected_box[:2], 2), np.tile(projected_box[2:], 2))
        )
        iou = intersection / (
            get_box_areas(clipped_box) + get_box_areas(projected_box) - intersection
        )
        if box is annotated_projection:
            agreements.append(iou >= MIN_PROJECTION_IOU)
            continue
        agreements.append(intersection >= MIN_TIGHT_CONTAINMENT * get_box_areas(clipped_box))
        if annotated_projection is None:
            # A large box still overlaps its projection through a wrong principal point.
            shift = math.hypot(*(clipped_box - projected_box).reshape(2, 2).mean(axis=0))
            offset = math.hypot(camera.cx - camera.width / 2, camera.cy - camera.height / 2)
            agreements.append(iou >= MIN_TIGHT_IOU and shift < offset / 2)
    return all(agreements) if agreements else None


def _check_camera(camera: Camera, images: list[AnnotatedImage], cropped: bool) -> None:
    location = f"{images[0].source_location} ({images[0].path})"
    try:
        replace(camera, cropped=True).check_plausible()
    except BadCameraError as error:
        raise BadCameraError(f"{location}: {error}") from error
    if cropped:
        return
    try:
        camera.check_plausible()
    except BadCameraError as error:
        # Use a majority, since in a large dataset a single label can agree by coincidence.
        agreements = [_compare_boxes(label, camera) for image in images for label in image.labels]
        if agreements.count(True) < max(agreements.count(False), 1):
            evidence = (
                "the 2D boxes disagree with the projected 3D boxes"
                if False in agreements
                else "the dataset has no 2D boxes to confirm it"
            )
            raise BadCameraError(
                f"{location}: the principal point ({camera.cx:g}, {camera.cy:g}) is far from the "
                f"center of the {camera.width}x{camera.height} image, and {evidence}; correct the "
                "intrinsics, or give --cropped if the image is a crop"
            ) from error


def accept_crops(annotations: Annotations, cropped: bool) -> Annotations:
    """Check all intrinsics, and return the dataset with cameras that the detector accepts.

    Args:
        annotations: The dataset.
        cropped: Whether to accept an off-center principal point that the labels do not confirm.

    Raises:
        BadCameraError: A camera's intrinsics are implausible.
    """
    images_by_camera: dict[Camera, list[AnnotatedImage]] = defaultdict(list)
    for image in annotations.images:
        images_by_camera[replace(image.camera, gravity=None, height_above_ground=None)].append(
            image
        )
    has_labels = any(image.labels for image in annotations.images)
    for camera, images in images_by_camera.items():
        # A labeled dataset's unlabeled images can neither confirm nor contradict their intrinsics.
        is_background = has_labels and not any(image.labels for image in images)
        _check_camera(camera, images, cropped or is_background)
    images = [
        replace(image, camera=replace(image.camera, cropped=True)) for image in annotations.images
    ]
    return replace(annotations, images=images)
