"""Greedy non-maximum suppression of 2D boxes.

It does not use torchvision.ops.nms, which has no containment rule and takes seconds to import.
"""

from collections.abc import Callable

import numpy as np

from la3d.geometry.boxes_2d import get_box_areas
from la3d.geometry.iou import compute_intersection_areas, compute_iou_2d
from la3d.utils.arrays import Array

NMS_IOU_THRESHOLD = 0.6
CONTAINMENT_THRESHOLD = 0.85  # the fraction of a box's area inside another that makes it a part
HIGH_CONFIDENCE = 0.8
MIN_CONFIDENCE = 1e-3


def suppress_duplicates(
    boxes: Array, confidences: Array, iou_threshold: float = NMS_IOU_THRESHOLD
) -> list[int]:
    """Return the indices of the boxes that survive suppression, by descending confidence.

    Args:
        boxes: (n, 4) pixels.
        confidences: (n,). Boxes below MIN_CONFIDENCE are dropped, and those below HIGH_CONFIDENCE
            are also suppressed by a selected box that contains them.
        iou_threshold: A selected box suppresses those whose IoU with it is greater.
    """
    containment_areas = CONTAINMENT_THRESHOLD * get_box_areas(boxes)

    def find_suppressed(index: int) -> Array:
        selected_box = boxes[[index]]
        is_contained = compute_intersection_areas(selected_box, boxes)[0] > containment_areas
        is_duplicate = compute_iou_2d(selected_box, boxes)[0] > iou_threshold
        return is_duplicate | (is_contained & (confidences < HIGH_CONFIDENCE))

    return select_greedily(confidences, confidences >= MIN_CONFIDENCE, find_suppressed)


def select_greedily(
    scores: Array,
    is_candidate: Array,
    find_suppressed: Callable[[int], Array],
    max_count: float = np.inf,
) -> list[int]:
    """Repeatedly select the remaining candidate with the highest score, and return the indices.

    Args:
        scores: (n,).
        is_candidate: (n,) mask of the indices that may be selected.
        find_suppressed: Maps a selected index to the (n,) mask of the candidates that it removes.
        max_count: The maximum number of indices.
    """
    is_remaining = is_candidate.copy()
    selected_indices: list[int] = []
    while is_remaining.any() and len(selected_indices) < max_count:
        index = int(np.where(is_remaining, scores, -np.inf).argmax())
        selected_indices.append(index)
        is_remaining &= ~find_suppressed(index)
        is_remaining[index] = False
    return selected_indices
