"""Measures whether a color or a position selects the correct instance, on synthetic scenes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from la3d.core.categories import get_subcategories, load_categories
from la3d.core.detection import Detection
from la3d.data.annotations import AnnotatedImage, Label
from la3d.detector import Detector
from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.iou import compute_iou_2d
from la3d.io.images import read_image
from la3d.utils.arrays import Array

MIN_TARGET_SIZE_PX = 32
MIN_TARGET_VISIBILITY = 0.7
MAX_TARGET_TRUNCATION = 0.3
MIN_POSITION_MARGIN = 0.15  # to the second instance: a fraction of the image width, or log range
MATCH_IOU_THRESHOLD = 0.5


def _get_visible_box(label: Label) -> Array:
    return np.array(label.record["bbox2D_visible"])


def _is_clearly_visible(label: Label) -> bool:
    return bool(
        label.record["visibility"] > MIN_TARGET_VISIBILITY
        and label.record["truncation"] < MAX_TARGET_TRUNCATION
        and get_box_sizes(_get_visible_box(label)).min() > MIN_TARGET_SIZE_PX
    )


def _has_match(detections: list[Detection], label: Label) -> bool:
    box = _get_visible_box(label)
    return any(
        compute_iou_2d(detection.box_2d[None], box[None]) >= MATCH_IOU_THRESHOLD
        for detection in detections
    )


def _generate_phrases(
    name: str, instances: list[Label], image_width: int
) -> Iterator[tuple[str, str, Label]]:
    """Yield (phrase type, phrase, label) for each phrase that describes exactly one instance."""
    colors = [label.record.get("color") for label in instances]
    for color, label in zip(colors, instances, strict=True):
        if color and colors.count(color) == 1:
            yield "color", f"the {color} {name}", label
    x = np.array([get_box_centers(_get_visible_box(label))[0] / image_width for label in instances])
    log_ranges = np.log([np.linalg.norm(label.box.center) for label in instances if label.box])
    sort_keys = {"{} on the left": x, "{} on the right": -x, "nearest {}": log_ranges}
    for template, keys in sort_keys.items():
        first_index, second_index = keys.argsort()[:2]
        if keys[second_index] - keys[first_index] > MIN_POSITION_MARGIN:
            yield "position", template.format(name), instances[first_index]


def measure_referring(
    detector: Detector, images: Iterable[AnnotatedImage], category_names: dict[int, str]
) -> dict[str, float]:
    """Return the phrase count and the accuracy in percent, for colors and for positions.

    Only categories with their own 3D models count, since the others are rendered as substitutes.
    """
    outcomes = defaultdict(list)
    detectable_outcomes = defaultdict(list)
    for image in images:
        assert image.path
        pixels = read_image(image.path)
        for name in sorted({category_names[label.category_id] for label in image.labels}):
            instances = [
                label
                for label in image.labels
                if category_names[label.category_id] in get_subcategories(name)
            ]
            if not load_categories()[name].model_pattern:
                continue
            if sum(map(_is_clearly_visible, instances)) < 2:
                continue
            for phrase_type, phrase, label in _generate_phrases(
                name, instances, image.camera.width
            ):
                if not _is_clearly_visible(label):
                    continue
                detections = detector.detect(pixels, image.camera, phrase)
                detections.sort(key=lambda detection: detection.score)
                is_correct = _has_match(detections[-1:], label)
                outcomes[phrase_type].append(is_correct)
                if _has_match(detector.detect(pixels, image.camera, name), label):
                    detectable_outcomes[phrase_type].append(is_correct)
    metrics = {}
    for phrase_type, values in outcomes.items():
        detectable_accuracy = 100 * float(np.mean(detectable_outcomes[phrase_type]))
        metrics[f"{phrase_type}: phrases"] = float(len(values))
        metrics[f"{phrase_type}: correct, %"] = 100 * float(np.mean(values))
        metrics[f"{phrase_type}: correct where the name alone detects it, %"] = detectable_accuracy
    return metrics
