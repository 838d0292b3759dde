"""Measures the errors of predictions, and the calibration of their uncertainty."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from la3d.data.annotations import Annotations, Label
from la3d.evaluation.ap3d import compute_ap3d
from la3d.evaluation.inference import ImageDetection
from la3d.evaluation.matching import is_counted, match_predictions
from la3d.evaluation.predictions import Prediction
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.iou import compute_iou_2d

MATCH_IOU_THRESHOLD = 0.4  # in 2D; low, since a label's box may be a loose projection
INTERVAL_90_Z_SCORE = 1.645
NO_CORRECTION = "as predicted"
CORRECTIONS: dict[str, Callable[[Box3D, Box3D], Box3D]] = {
    NO_CORRECTION: lambda box, target: box,
    "ground-truth distance": lambda box, target: replace(
        box, center=box.center * target.center[2] / box.center[2]
    ),
    "ground-truth center": lambda box, target: replace(box, center=target.center),
    "ground-truth size": lambda box, target: replace(box, dimensions=target.dimensions),
    "ground-truth rotation": lambda box, target: replace(box, rotation=target.rotation),
    "ground-truth box": lambda box, target: target,
}
"""Each replaces part of a predicted box with that of its ground truth."""


def _match_in_2d(
    annotations: Annotations, results: list[ImageDetection]
) -> Iterator[tuple[ImageDetection, Label | None]]:
    """Yield each result with its label, matched greedily by descending score."""
    unmatched_labels = defaultdict(list)
    for image in annotations.images:
        for label in image.labels:
            if label.box and (box := label.get_box_2d("tight", "trunc")) is not None:
                clipped_box = image.camera.clip_boxes(box)
                unmatched_labels[image.id, label.category_id].append((clipped_box, label))
    for result in sorted(results, key=lambda result: -result.detection.score):
        candidates = unmatched_labels[result.image_id, result.category_id]
        boxes = np.reshape([box for box, _ in candidates], (-1, 4))
        ious = compute_iou_2d(result.detection.box_2d[None], boxes)[0]
        has_match = ious.max(initial=0) > MATCH_IOU_THRESHOLD
        yield result, candidates.pop(ious.argmax())[1] if has_match else None


def _apply_correction(result: ImageDetection, label: Label | None, correction: str) -> Prediction:
    box = result.detection.box
    if label and label.box:
        box = CORRECTIONS[correction](box, label.box)
    score = result.detection.score
    return Prediction(
        image_id=result.image_id, category_id=result.category_id, score=score, box=box
    )


def score_detections(
    annotations: Annotations, results: list[ImageDetection], correction: str = NO_CORRECTION
) -> float:
    """Return the AP3D of `results` in percent, after applying `CORRECTIONS[correction]`."""
    predictions = [
        _apply_correction(result, label, correction)
        for result, label in _match_in_2d(annotations, results)
    ]
    return compute_ap3d([match_predictions(annotations, predictions)]).ap3d


def compute_error_breakdown(
    annotations: Annotations, results: list[ImageDetection]
) -> dict[str, float]:
    """Return the AP3D with each correction. After the last, only 2D detection errors remain."""
    return {name: score_detections(annotations, results, name) for name in CORRECTIONS}


def compute_median_errors(
    annotations: Annotations, results: list[ImageDetection], is_selected: Callable[[Label], bool]
) -> dict[str, float]:
    """Return error statistics over the counted labels that are matched and pass `is_selected`."""
    images = {image.id: image for image in annotations.images}
    pairs = [
        (result.detection, label.box)
        for result, label in _match_in_2d(annotations, results)
        if label and label.box and is_counted(label, images[result.image_id]) and is_selected(label)
    ]
    predicted = Box3D.stack([detection.box for detection, _ in pairs])
    ground_truth = Box3D.stack([box for _, box in pairs])
    cosines = (predicted.rotation[..., 0] * ground_truth.rotation[..., 0]).sum(axis=1).clip(-1, 1)
    center_errors = predicted.center - ground_truth.center
    z_errors = np.abs(center_errors)[:, 2]
    z_stds = np.sqrt([detection.covariance[2, 2] for detection, _ in pairs])
    return {
        "objects": len(pairs),
        "center error, cm": 100 * np.median(np.linalg.norm(center_errors, axis=1)),
        "error in z, %": 100 * np.median(z_errors / ground_truth.center[:, 2]),
        "heading error, degrees": np.degrees(np.median(np.arccos(cosines))),
        "within the 90% interval of z, %": 100 * np.mean(z_errors < INTERVAL_90_Z_SCORE * z_stds),
    }
