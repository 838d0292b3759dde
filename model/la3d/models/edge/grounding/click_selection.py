"""Selects the 2D box of a clicked object."""

import numpy as np
from torch.nn import functional

from la3d.geometry.boxes_2d import get_bounding_box, get_box_areas, get_box_centers, get_box_sizes
from la3d.geometry.iou import compute_intersection_areas, compute_iou_2d
from la3d.models.edge.grounding.image_features import ImageFeatures
from la3d.utils.arrays import Array

PATCH_COSINE_RANGE = (0.15, 0.45)  # DINOv2 cosines that map to similarities of 0 and 1
CLICK_SCORE_WEIGHTS = {
    "log_objectness": 0.3,
    "is_patch_box": -0.6,
    "log_quality": 0.75,
    "log_core_similarity": 0.5,
    "squared_offset": -2.0,
    "clicked_patch_iou": 0.5,
}


def _compute_patch_similarities(features: ImageFeatures, patch_index: int) -> Array:
    """Return each DINOv2 patch's similarity, from 0 to 1, to the patch at `patch_index`."""
    patches = features.dino_patches.flatten(0, 1)
    # Centering makes the patches of a cluttered background distinguishable.
    patches = functional.normalize(patches - patches.mean(dim=0), dim=-1)
    return np.interp((patches @ patches[patch_index]).cpu().numpy(), PATCH_COSINE_RANGE, (0, 1))


def _compute_candidates(features: ImageFeatures, click: Array) -> tuple[Array, dict[str, Array]]:
    """Return (n, 4) boxes, proposals first, and the (n,) terms of CLICK_SCORE_WEIGHTS."""
    proposals = features.proposals
    patch_boxes = features.patch_boxes
    patch_index = int(np.abs(get_box_centers(patch_boxes.cells) - click).max(axis=1).argmin())
    clicked_box = get_bounding_box(np.vstack([patch_boxes.boxes[patch_index].reshape(2, 2), click]))
    clicked_quality = patch_boxes.qualities[patch_index]
    merged_boxes, merged_qualities = patch_boxes.merged_objects

    boxes = np.vstack([proposals.boxes, merged_boxes, clicked_box])
    qualities = np.append(merged_qualities, clicked_quality)
    proposal_count = len(proposals.boxes)
    sizes = get_box_sizes(boxes)
    cores = boxes + np.hstack([sizes, -sizes]) / 4
    core_overlaps = compute_intersection_areas(cores, patch_boxes.cells)
    similarities = _compute_patch_similarities(features, patch_index)
    return boxes, {
        "log_objectness": np.pad(np.log(proposals.objectness + 1e-9), (0, len(qualities))),
        "is_patch_box": np.arange(len(boxes)) >= proposal_count,
        "log_quality": np.pad(np.log(qualities + 1e-9), (proposal_count, 0)),
        "log_core_similarity": np.log(core_overlaps @ similarities / get_box_areas(cores) + 1e-3),
        "squared_offset": ((2 * (click - get_box_centers(boxes)) / sizes) ** 2).sum(axis=1),
        "clicked_patch_iou": compute_iou_2d(clicked_box[None], boxes)[0] * clicked_quality,
    }


def select_clicked_box(features: ImageFeatures, click: Array) -> tuple[Array, int | None]:
    """Return the best box that contains `click`, an (x, y) pixel.

    The score favors a box that is probably an object, is centered on the click, and has a core
    similar to the clicked patch. The last term keeps a click on a drill from selecting its table.

    Returns:
        The (4,) box, and its index among the proposals, or None if it is a per-patch box.
    """
    boxes, terms = _compute_candidates(features, click)
    scores = sum(weight * terms[name] for name, weight in CLICK_SCORE_WEIGHTS.items())
    contains_click = ((boxes[:, :2] <= click) & (click <= boxes[:, 2:])).all(axis=1)
    index = int(np.where(contains_click, scores, -np.inf).argmax())
    return boxes[index], index if index < len(features.proposals.boxes) else None
