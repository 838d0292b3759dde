"""Filters a phrase's matches by a selector ("nearest chair") or a relation ("cup on a table")."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from la3d.core.detection import Detection
from la3d.geometry.boxes_2d import get_box_centers
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.iou import compute_iou_2d
from la3d.utils.arrays import Array

DEPTH_DEVIATIONS = np.linspace(-1.5, 1.5, 31)  # in standard deviations
MARGIN_FRACTION = 0.1  # of the reference object's size
SAME_OBJECT_IOU_THRESHOLD = 0.7
BOTTOM_CENTER = np.array([[0, 0.5, 0]])  # in the unit cube

Relation = Callable[[Detection, Detection], bool]
"""Whether a detection has the relation to a reference object."""

SELECTORS: dict[str, Callable[[Detection], float]] = {
    "leftmost": lambda detection: get_box_centers(detection.box_2d)[0],
    "rightmost": lambda detection: -get_box_centers(detection.box_2d)[0],
    "most central": lambda detection: abs(detection.box.center[0] / detection.box.center[2]),
    "nearest": lambda detection: detection.range,
    "farthest": lambda detection: -detection.range,
    "smallest": lambda detection: detection.box.volume,
    "largest": lambda detection: -detection.box.volume,
}
"""The match with the minimum value is selected."""


def select_detection(matches: list[Detection], selector: str) -> list[Detection]:
    """Return the one of `matches` that `selector` names, or all of them if it is empty."""
    return [min(matches, key=SELECTORS[selector])] if selector and matches else matches


def _get_log_depth_std(detection: Detection) -> float:
    return float(detection.covariance[2, 2] ** 0.5 / detection.box.center[2])


def _sample_along_ray(detection: Detection, reference: Detection) -> Box3D:
    """A stack of the box at the ranges that the two depth uncertainties allow."""
    log_depth_std = np.hypot(_get_log_depth_std(detection), _get_log_depth_std(reference))
    scales = np.exp(log_depth_std * DEPTH_DEVIATIONS)[:, None]
    box = detection.box
    rotations = np.broadcast_to(box.rotation, (len(scales), 3, 3))
    return Box3D(scales * box.center, scales * box.dimensions, rotations)


def _is_any_in_column(points: Array, box: Box3D, top: float, bottom: float) -> bool:
    """Whether a point is in the footprint, between two levels. The box spans 0 (top) to 1."""
    local = (points - box.center) @ box.rotation / box.extents
    levels = local[:, 1] + 0.5
    is_in_footprint = np.abs(local[:, ::2]).max(axis=1) < 0.5 + MARGIN_FRACTION
    return bool((is_in_footprint & (top < levels) & (levels < bottom)).any())


def _is_on(detection: Detection, reference: Detection) -> bool:
    """A seat or a shelf supports objects well below the top of its box."""
    points = _sample_along_ray(detection, reference).map_unit_points(BOTTOM_CENTER)[:, 0]
    return _is_any_in_column(points, reference.box, -2 * MARGIN_FRACTION, 0.6)


def _is_center_in_column(
    detection: Detection, reference: Detection, *, top: float, bottom: float
) -> bool:
    centers = _sample_along_ray(detection, reference).center
    return _is_any_in_column(centers, reference.box, top, bottom)


def _is_next_to(detection: Detection, reference: Detection) -> bool:
    samples = _sample_along_ray(detection, reference)
    box = reference.box
    local = np.abs((samples.center - box.center) @ box.rotation)
    gaps = np.linalg.norm((local - box.extents / 2).clip(min=0), axis=1)
    return bool((gaps < samples.dimensions.max(axis=1) + box.dimensions.max() / 4).any())


def _is_in_front_of(near: Detection, far: Detection) -> bool:
    overlaps_in_x = near.box_2d[0] < far.box_2d[2] and far.box_2d[0] < near.box_2d[2]
    return bool(overlaps_in_x and near.box.center[2] < far.box.center[2])


def _is_left_of(left: Detection, right: Detection) -> bool:
    left_x = get_box_centers(left.box_2d)[0]
    right_x = get_box_centers(right.box_2d)[0]
    return bool(left_x < right.box_2d[0] and left.box_2d[2] < right_x)


RELATIONS: dict[str, Relation] = {
    "on": _is_on,
    "in": partial(_is_center_in_column, top=-MARGIN_FRACTION, bottom=1),
    "under": partial(_is_center_in_column, top=0.3, bottom=np.inf),
    "above": partial(_is_center_in_column, top=-np.inf, bottom=0),
    "next to": _is_next_to,
    "in front of": _is_in_front_of,
    "behind": lambda detection, reference: _is_in_front_of(reference, detection),
    "left of": _is_left_of,
    "right of": lambda detection, reference: _is_left_of(reference, detection),
}
"""Left, right, front and behind are from the camera's viewpoint."""


def has_relation(detection: Detection, relation: str, references: Iterable[Detection]) -> bool:
    """Whether `detection` has `relation`, a key of RELATIONS, to another of `references`."""
    return any(
        compute_iou_2d(detection.box_2d[None], reference.box_2d[None]) < SAME_OBJECT_IOU_THRESHOLD
        and RELATIONS[relation](detection, reference)
        for reference in references
    )
