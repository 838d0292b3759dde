"""Stage I's filters, which select the labels that are suitable for training."""

from dataclasses import dataclass

import numpy as np

from la3d.data.annotations import (
    UNKNOWN_VALUE,
    AnnotatedImage,
    Label,
    compute_truncation,
    is_in_image,
)
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.depth_sampling import create_sample_grid
from la3d.geometry.iou import compute_intersection_areas
from la3d.sequence.layout import Layout
from la3d.sequence.teacher_forcing import order_objects
from la3d.utils.arrays import Array
from la3d.utils.report import Report

MIN_VISIBILITY = 0.16  # fraction of the object's pixels
MAX_TRUNCATION = 0.84  # fraction of the projected box's area
RAY_GRID_SIZE = 6  # rays along each axis of a 2D box
NEAR_TO_FAR_LAYOUT = Layout(order="near_to_far")
_ORDER_RNG = np.random.default_rng(0)  # `order_objects` requires one; this order does not use it


@dataclass(frozen=True, kw_only=True, eq=False)
class FilteredLabels:
    """An image's n usable labels, nearest first, with arrays in the same order."""

    labels: list[Label]
    boxes: Box3D
    boxes_2d: Array
    """(n, 4) pixels, clipped to the image: the tight box if known, or else the projected box."""
    visibility: Array
    """(n,) fractions."""
    truncation: Array
    """(n,) fractions."""


def estimate_visibility(boxes: Box3D, boxes_2d: Array, camera: Camera, mask: Array) -> Array:
    """Estimate the fraction of each box's pixels that have no other box entirely in front.

    Rays are cast because, by 2D overlap alone, a table would occlude the cup that stands on it.

    Args:
        boxes: A stack of n boxes in the camera frame.
        boxes_2d: (n, 4) pixels.
        camera: The image's camera.
        mask: (n,) bools that select the boxes to estimate. The result is 1 for the others.
    """
    visibility = np.ones(len(boxes_2d))
    overlaps = compute_intersection_areas(boxes_2d, boxes_2d) > 0
    may_be_occluded = mask & (overlaps.sum(axis=1) > 1)
    pixels = create_sample_grid(boxes_2d, RAY_GRID_SIZE).reshape(len(boxes_2d), -1, 2)
    for index in np.flatnonzero(may_be_occluded):
        rays = camera.unproject_pixels(pixels[index])
        entry_depths, exit_depths = boxes.take(overlaps[index]).intersect_rays(rays)
        is_hit = (entry_depths < exit_depths) & (exit_depths > 0)  # (overlapping boxes, rays)
        target_row = overlaps[index, :index].sum()
        is_occluded = (is_hit & (exit_depths < entry_depths[target_row])).any(axis=0)
        hits_target = is_hit[target_row]
        visibility[index] = 1 - (is_occluded & hits_target).sum() / max(hits_target.sum(), 1)
    return visibility


def _get_field_values(labels: list[Label], key: str) -> Array:
    return np.array([label.record.get(key, UNKNOWN_VALUE) for label in labels], float)


def filter_labels(image: AnnotatedImage, report: Report) -> FilteredLabels:
    """Select the usable labels of `image`. `report` counts the dropped ones by cause."""
    camera = image.camera
    valid_labels = [label for label in image.labels if label.box and label.box.volume > 0]
    labels = [label for label in valid_labels if label.box and label.box.center[2] > 0]
    report.counts["labels dropped: no valid 3D box"] += len(image.labels) - len(valid_labels)
    report.counts["labels dropped: behind the camera"] += len(valid_labels) - len(labels)

    boxes = Box3D.stack([label.box for label in labels if label.box])
    projected_boxes = camera.project_box(boxes)
    boxes_2d = projected_boxes.copy()
    for index, label in enumerate(labels):
        if (tight_box := label.get_box_2d("tight")) is not None:
            boxes_2d[index] = tight_box
    boxes_2d = camera.clip_boxes(boxes_2d)

    truncation = _get_field_values(labels, "truncation")
    truncation = np.where(truncation >= 0, truncation, compute_truncation(projected_boxes, camera))
    visibility = _get_field_values(labels, "visibility")
    has_visibility = visibility >= 0
    if not has_visibility.all():
        estimates = estimate_visibility(boxes, boxes_2d, camera, ~has_visibility)
        visibility = np.where(has_visibility, visibility, estimates)

    is_selected = np.ones(len(labels), bool)
    for cause, passes_filter in (
        ("outside the image", is_in_image(projected_boxes, camera) & is_in_image(boxes_2d, camera)),
        ("truncated", truncation < MAX_TRUNCATION),
        ("occluded", visibility > MIN_VISIBILITY),
    ):
        report.counts[f"labels dropped: {cause}"] += int((is_selected & ~passes_filter).sum())
        is_selected &= passes_filter

    order = np.array(
        order_objects(NEAR_TO_FAR_LAYOUT, boxes_2d, boxes.center[:, 2], _ORDER_RNG), int
    )
    indices = order[is_selected[order]]
    return FilteredLabels(
        labels=[labels[index] for index in indices],
        boxes=boxes.take(indices),
        boxes_2d=boxes_2d[indices],
        visibility=visibility[indices],
        truncation=truncation[indices],
    )
