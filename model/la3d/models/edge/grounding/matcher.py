"""Matches phrases to 2D boxes, and classifies boxes that have no phrase."""

import numpy as np
from scipy.special import softmax

from la3d.core.categories import get_subcategories, load_categories
from la3d.core.query import DEFAULT_THRESHOLD
from la3d.geometry.boxes_2d import get_box_areas, get_box_centers, get_box_sizes
from la3d.geometry.iou import compute_intersection_areas
from la3d.models.edge.encoders.detr import Proposals
from la3d.models.edge.grounding.colors import compute_color_fractions
from la3d.models.edge.grounding.image_features import ImageFeatures
from la3d.models.edge.grounding.nms import (
    CONTAINMENT_THRESHOLD,
    HIGH_CONFIDENCE,
    MIN_CONFIDENCE,
    suppress_duplicates,
)
from la3d.models.edge.grounding.open_vocabulary import OpenVocabularyScorer
from la3d.models.edge.grounding.phrase_parser import COLORS, Phrase
from la3d.models.edge.grounding.vocabulary import Vocabulary
from la3d.utils.arrays import Array

DETR_CONFIDENCE_EXPONENT = 3  # DETR's probabilities are overconfident
PIXEL_COLOR_WEIGHT = 1.5  # of a log color fraction, relative to SigLIP's logit
COLOR_FRACTION_SMOOTHING = 0.02
# The offset from a vehicle's center to its rider's, as a fraction of the larger box.
RIDER_OFFSET_Y = -0.35
RIDER_TOLERANCE_X = 0.35
RIDER_TOLERANCE_Y = 0.3


def pair_riders(proposals: Proposals, rider_class: str, vehicle_class: str) -> tuple[Array, Array]:
    """Return the (n, 4) boxes around each rider and its vehicle, and their (n,) confidences."""
    rider_probabilities = proposals.sum_class_probabilities([rider_class])
    vehicle_probabilities = proposals.sum_class_probabilities([vehicle_class])
    probabilities = np.sqrt(np.outer(rider_probabilities, vehicle_probabilities))
    min_probability = MIN_CONFIDENCE ** (1 / DETR_CONFIDENCE_EXPONENT)
    rider_indices, vehicle_indices = np.nonzero(probabilities > min_probability)
    riders = proposals.boxes[rider_indices]
    vehicles = proposals.boxes[vehicle_indices]
    sizes = np.maximum(get_box_sizes(riders), get_box_sizes(vehicles))
    offsets = (get_box_centers(riders) - get_box_centers(vehicles)) / sizes
    is_riding = np.abs(offsets[:, 0]) < RIDER_TOLERANCE_X
    is_riding &= np.abs(offsets[:, 1] - RIDER_OFFSET_Y) < RIDER_TOLERANCE_Y
    boxes = np.hstack([np.minimum(riders, vehicles)[:, :2], np.maximum(riders, vehicles)[:, 2:]])
    pair_probabilities = probabilities[rider_indices, vehicle_indices]
    return boxes[is_riding], pair_probabilities[is_riding] ** DETR_CONFIDENCE_EXPONENT


class Matcher:
    """Uses DETR for its own classes, and SigLIP for all other names. Boxes are in pixels."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._detr_classes: dict[str, str] = {}  # by category, where the two are synonyms
        self._rider_classes: dict[str, list[str]] = {}  # by category: rider, then vehicle
        for category in load_categories().values():
            for detr_class in category.detector_classes:
                if detr_class in category.names:
                    self._detr_classes[category.name] = detr_class
                if "+" in detr_class:
                    self._rider_classes[category.name] = detr_class.split("+")
        self._categories_by_detr_class = {
            detr_class: name for name, detr_class in self._detr_classes.items()
        }

    def match_phrase(
        self, features: ImageFeatures, phrase: Phrase, threshold: float
    ) -> tuple[Array, Array]:
        """Return the (n, 4) boxes and (n,) confidences of the matches that reach `threshold`."""
        boxes, confidences = self._score_candidates(features, phrase)
        selected_indices = suppress_duplicates(boxes, confidences * (confidences >= threshold))
        boxes = boxes[selected_indices]
        confidences = confidences[selected_indices]
        if selected_indices and phrase.has_description:
            confidences *= self._score_description(features, boxes, phrase)
        is_match = confidences >= threshold
        return boxes[is_match], confidences[is_match]

    def classify_box(
        self, features: ImageFeatures, box: Array, proposal_index: int | None = None
    ) -> tuple[str, float]:
        """Return the most probable class of `box`, and its probability.

        If `box` is the proposal at `proposal_index`, a high-confidence DETR class is preferred.
        """
        if proposal_index is not None:
            probabilities = features.proposals.probabilities[proposal_index]
            detr_class = features.proposals.classes[probabilities.argmax()]
            category = self._categories_by_detr_class.get(detr_class)
            if category and probabilities.max() > HIGH_CONFIDENCE:
                return category, float(probabilities.max())
        logits = self._vocabulary.compute_class_logits(features.encode_crops(box[None]))
        probabilities = softmax(logits[0])
        return self._vocabulary.classes[probabilities.argmax()], float(probabilities.max())

    def find_rider_pair(
        self, features: ImageFeatures, box: Array
    ) -> tuple[Array, str, float] | None:
        """If `box` is a rider or a ridden vehicle, return the pair's box, category and score."""
        for category, classes in self._rider_classes.items():
            boxes, confidences = pair_riders(features.proposals, *classes)
            min_overlaps = np.maximum(
                CONTAINMENT_THRESHOLD * get_box_areas(box), get_box_areas(boxes) / 4
            )
            confidences *= compute_intersection_areas(box[None], boxes)[0] > min_overlaps
            if confidences.max(initial=0) > DEFAULT_THRESHOLD:
                return boxes[confidences.argmax()], category, float(confidences.max())
        return None

    def find_enclosing_proposal(
        self, features: ImageFeatures, box: Array, category: str
    ) -> int | None:
        """Return the index of a high-confidence proposal of `category` that contains `box`."""
        if category not in self._detr_classes:
            return None
        proposals = features.proposals
        overlaps = compute_intersection_areas(box[None], proposals.boxes)[0]
        contains_box = overlaps > CONTAINMENT_THRESHOLD * get_box_areas(box)
        scores = contains_box * proposals.sum_class_probabilities([self._detr_classes[category]])
        return int(scores.argmax()) if scores.max(initial=0) > HIGH_CONFIDENCE else None

    def _score_candidates(self, features: ImageFeatures, phrase: Phrase) -> tuple[Array, Array]:
        proposals = features.proposals
        categories = get_subcategories(phrase.category) if phrase.name else []
        detr_probabilities = proposals.sum_class_probabilities(
            self._detr_classes[name] for name in categories if name in self._detr_classes
        )
        detr_confidences = detr_probabilities**DETR_CONFIDENCE_EXPONENT
        if phrase.category in self._detr_classes:
            return proposals.boxes, detr_confidences
        if phrase.category in self._rider_classes:
            return pair_riders(proposals, *self._rider_classes[phrase.category])
        scorer = OpenVocabularyScorer(self._vocabulary, features, phrase)
        boxes, confidences = scorer.score_candidates()
        return np.vstack([proposals.boxes, boxes]), np.append(detr_confidences, confidences)

    def _score_description(self, features: ImageFeatures, boxes: Array, phrase: Phrase) -> Array:
        """Score a color against the other colors, and any other description against the name."""
        embeddings = features.encode_crops(boxes)
        if not phrase.color:
            logits = self._vocabulary.compute_logits(embeddings, [phrase.text, phrase.name])
            return softmax(logits, axis=1)[:, 0]
        texts = [f"{color} {phrase.name}" for color in COLORS]
        logits = self._vocabulary.compute_logits(embeddings, texts)
        color_fractions = compute_color_fractions(features.image, boxes)
        logits = logits + PIXEL_COLOR_WEIGHT * np.log(color_fractions + COLOR_FRACTION_SMOOTHING)
        return np.exp(logits[:, COLORS.index(phrase.color)] - logits.max(axis=1))
