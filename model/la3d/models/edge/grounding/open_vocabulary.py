"""Scores candidate boxes with SigLIP, for phrases that are not a class of the detector."""

import numpy as np
from scipy import ndimage
from scipy.special import expit, logsumexp
from torch import Tensor

from la3d.core.categories import get_subcategories, load_categories
from la3d.geometry.boxes_2d import get_bounding_box, get_box_areas
from la3d.geometry.iou import compute_iou_2d
from la3d.models.edge.grounding.image_features import ImageFeatures
from la3d.models.edge.grounding.nms import suppress_duplicates
from la3d.models.edge.grounding.phrase_parser import Phrase
from la3d.models.edge.grounding.vocabulary import Vocabulary
from la3d.utils.arrays import Array

MIN_CELL_PROBABILITY = 0.3
MIN_COMPONENT_CELL_COUNT = 4
CANDIDATE_NMS_IOU_THRESHOLD = 0.45  # these boxes are less accurate than the detector's
POOLED_LOGIT_WEIGHTS = {
    "log_odds": 0.21,
    "proposal_overlap": 2.85,
    "patch_box_overlap": 3.6,
    "component_overlap": 2.9,
    "related_class_overlap": 2.0,
    "other_class_overlap": -3.4,
    "bias": -5.2,
}
"""The first stage, which needs only one pass over the image."""
RESCORING_WEIGHTS = np.array([0.8, 0.28, -0.14, 0.2])
"""The second stage: its terms are the first logit, the crop's log odds, the pooled ones, and 1."""
MAX_RESCORED_COUNT = 5
MIN_RESCORED_CONFIDENCE = 0.03
MAX_RESCORED_AREA_FRACTION = 0.04  # of the image; pooled embeddings suffice for larger boxes


def _find_component_boxes(cells: Array, probabilities: Array) -> Array:
    """Return the (n, 4) boxes of the connected components of high-probability `cells`."""
    labels, count = ndimage.label(probabilities.reshape(cells.shape[:2]) > MIN_CELL_PROBABILITY)
    components = (cells[labels == label] for label in range(1, count + 1))
    boxes = [
        get_bounding_box(component.reshape(-1, 2))
        for component in components
        if len(component) >= MIN_COMPONENT_CELL_COUNT
    ]
    return np.reshape(boxes, (-1, 4))


class OpenVocabularyScorer:
    """Scores the boxes of one image for one phrase."""

    def __init__(self, vocabulary: Vocabulary, features: ImageFeatures, phrase: Phrase) -> None:
        self._vocabulary = vocabulary
        self._features = features
        self._phrase = phrase
        self._categories = get_subcategories(phrase.category) if phrase.name else []
        ancestors = load_categories()[phrase.category].lineage if phrase.name else ()
        self._is_target_class = np.isin(vocabulary.classes, self._categories)
        self._is_competing_class = ~self._is_target_class & ~np.isin(vocabulary.classes, ancestors)

    def score_candidates(self) -> tuple[Array, Array]:
        """Return (n, 4) pixel boxes and their (n,) confidences, after suppression."""
        boxes, terms = self._compute_candidates()
        logits = np.sum(
            [weight * terms[name] for name, weight in POOLED_LOGIT_WEIGHTS.items()], axis=0
        )
        selected_indices = suppress_duplicates(boxes, expit(logits), CANDIDATE_NMS_IOU_THRESHOLD)
        boxes = boxes[selected_indices]
        logits = logits[selected_indices]
        pooled_log_odds = terms["log_odds"][selected_indices]

        image_area = np.prod(self._features.image.shape[:2])
        is_small = get_box_areas(boxes) < MAX_RESCORED_AREA_FRACTION * image_area
        needs_crop = is_small & (expit(logits) > MIN_RESCORED_CONFIDENCE)
        indices = np.flatnonzero(needs_crop)[:MAX_RESCORED_COUNT]
        if len(indices):
            crop_log_odds = self._compute_log_odds(self._features.encode_crops(boxes[indices]))
            ones = np.ones_like(crop_log_odds)
            rescoring_terms = [logits[indices], crop_log_odds, pooled_log_odds[indices], ones]
            logits[indices] = RESCORING_WEIGHTS @ rescoring_terms
        return boxes, expit(logits)

    def _compute_log_odds(self, embeddings: Tensor) -> Array:
        """Return each region's log odds of the phrase against all competing classes."""
        class_logits = self._vocabulary.compute_class_logits(embeddings)
        target_logits = class_logits[:, self._is_target_class]
        if self._phrase.text != self._phrase.name:
            phrase_logits = self._vocabulary.compute_logits(embeddings, [self._phrase.text])
            target_logits = np.hstack([target_logits, phrase_logits])
        competing_logits = class_logits[:, self._is_competing_class]
        return target_logits.max(axis=1) - logsumexp(competing_logits, axis=1)

    def _compute_candidates(self) -> tuple[Array, dict[str, Array]]:
        """Return (n, 4) boxes, and the (n,) terms of POOLED_LOGIT_WEIGHTS."""
        features = self._features
        proposals = features.proposals
        patch_boxes = features.patch_boxes
        cell_probabilities = expit(self._compute_log_odds(features.cell_embeddings))
        component_boxes = _find_component_boxes(features.siglip_cells, cell_probabilities)
        merged_boxes, _ = patch_boxes.merged_objects
        boxes = np.vstack([proposals.boxes, merged_boxes, component_boxes])
        log_odds = self._compute_log_odds(features.object_embeddings)
        if len(component_boxes):
            component_log_odds = self._compute_log_odds(features.pool_boxes(component_boxes))
            log_odds = np.concatenate([log_odds, component_log_odds])

        related_scores = proposals.sum_class_probabilities(
            detector_class
            for category in self._categories
            for detector_class in load_categories()[category].detector_classes
        )
        other_scores = (proposals.probabilities.max(axis=1) - related_scores).clip(min=0) ** 3
        proposal_overlaps = compute_iou_2d(boxes, proposals.boxes) ** 2
        patch_box_overlaps = compute_iou_2d(boxes, patch_boxes.boxes)
        return boxes, {
            "log_odds": log_odds,
            "proposal_overlap": (proposal_overlaps * proposals.objectness).max(axis=1, initial=0),
            "patch_box_overlap": (patch_box_overlaps * patch_boxes.qualities).max(axis=1),
            # A book's embedding resembles its bookshelf's, but it does not fill the component.
            "component_overlap": compute_iou_2d(boxes, component_boxes).max(axis=1, initial=0),
            "related_class_overlap": (proposal_overlaps * related_scores).max(axis=1, initial=0),
            "other_class_overlap": (proposal_overlaps * other_scores).max(axis=1, initial=0),
            "bias": np.ones(len(boxes)),
        }
