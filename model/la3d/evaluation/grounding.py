"""The grounding metric: whether a phrase's best prediction overlaps a label that it describes."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

import numpy as np

from la3d.data.annotations import AnnotatedImage, Annotations, Label, normalize_name
from la3d.errors import InputError
from la3d.evaluation.matching import MatchGroup, compute_overlaps, is_counted
from la3d.evaluation.predictions import Prediction

GroundingType = Literal["category", "location"]
GROUNDING_IOU_THRESHOLDS = (0.15, 0.25, 0.5)
HORIZONTAL_PHRASES = ("on the left", "in the center", "on the right")
DISTANCE_PHRASES = ("close to the camera", "at a medium distance", "far from the camera")
TERTILES = (1 / 3, 2 / 3)


class GroundingPhrases:
    """Generates phrases. Locations are thirds of the image width and of the labels by depth."""

    def __init__(self, annotations: Annotations, grounding_type: GroundingType) -> None:
        self._category_names = annotations.categories
        self._grounding_type = grounding_type
        depths = [
            label.box.center[2]
            for image in annotations.images
            for label in image.labels
            if label.box and is_counted(label, image)
        ]
        self._depth_limits_m = np.quantile(depths or [0], TERTILES)

    def group_labels(self, image: AnnotatedImage) -> dict[str, list[Label]]:
        """Map each phrase that describes a counted label to all labels that it describes."""
        labels_by_phrase = defaultdict(list)
        for label in image.labels:
            for phrase in self._generate_phrases(label, image):
                labels_by_phrase[phrase].append(label)
        return {
            phrase: labels
            for phrase, labels in labels_by_phrase.items()
            if any(is_counted(label, image) for label in labels)
        }

    def _generate_phrases(self, label: Label, image: AnnotatedImage) -> list[str]:
        name = normalize_name(self._category_names[label.category_id])
        box_2d = label.get_box_2d("tight", "trunc")
        if label.box is None or box_2d is None:
            return []
        if self._grounding_type == "category":
            return [name]
        horizontal_index = np.searchsorted(TERTILES, box_2d[::2].mean() / image.camera.width)
        distance_index = np.searchsorted(self._depth_limits_m, label.box.center[2])
        return [
            f"{name} {HORIZONTAL_PHRASES[horizontal_index]}",
            f"{name} {DISTANCE_PHRASES[distance_index]}",
        ]


@dataclass(frozen=True, kw_only=True)
class GroundingScores:
    """Percentages of phrases whose best prediction reaches an IoU threshold."""

    ap3d: float
    """The mean over `thresholds`."""
    thresholds: dict[float, float]
    phrases: int
    """The number of phrases."""


def compute_best_overlaps(
    annotations: Annotations,
    predictions: list[Prediction],
    grounding_type: GroundingType,
    categories: Container[str],
) -> list[float]:
    """Return the 3D IoU of each phrase's highest-scoring prediction, or 0 if it has none.

    Args:
        annotations: The ground truth, from which the phrases are generated.
        predictions: For `location`, their labels must be the phrases.
        grounding_type: Whether phrases are category names, or include a location.
        categories: The normalized names of the categories to score.

    Raises:
        InputError: `grounding_type` is `location`, and no prediction is for such a phrase.
    """
    names = {index: normalize_name(name) for index, name in annotations.categories.items()}
    best_predictions = {}
    for prediction in sorted(predictions, key=lambda prediction: prediction.score):
        phrase = prediction.label if grounding_type == "location" else names[prediction.category_id]
        best_predictions[prediction.image_id, phrase] = [prediction]
    phrases = GroundingPhrases(annotations, grounding_type)
    groups = [
        MatchGroup(image, phrase, labels, best_predictions.get((image.id, phrase), []))
        for image in annotations.images
        for phrase, labels in phrases.group_labels(image).items()
        if names[labels[0].category_id] in categories
    ]
    has_prediction = any(group.predictions for group in groups)
    if grounding_type == "location" and predictions and not has_prediction:
        raise InputError("no prediction is for a location phrase; predict with --prompt location")
    return [float(ious.max(initial=0)) for ious in compute_overlaps(groups)] if groups else []


def score_grounding(best_ious: list[float]) -> GroundingScores:
    """Score the output of `compute_best_overlaps`. Raise InputError if `best_ious` is empty."""
    if not best_ious:
        raise InputError("there is no counted label, so there is no phrase to score")
    percentages = {
        threshold: 100 * float(np.mean(np.array(best_ious) >= threshold))
        for threshold in GROUNDING_IOU_THRESHOLDS
    }
    mean_percentage = float(np.mean(list(percentages.values())))
    return GroundingScores(ap3d=mean_percentage, thresholds=percentages, phrases=len(best_ious))
