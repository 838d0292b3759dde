"""Matches a dataset's predictions to its labels, by Omni3D's rules."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from la3d.data.annotations import AnnotatedImage, Annotations, Label, normalize_name
from la3d.evaluation.predictions import Prediction
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.iou import compute_iou_2d, compute_iou_3d
from la3d.utils.arrays import Array

IOU_THRESHOLDS = np.linspace(0.05, 0.5, 10)
DEPTH_BANDS_M = {"all": (-np.inf, np.inf), "near": (0, 10), "medium": (10, 35), "far": (35, np.inf)}
MAX_PREDICTIONS_PER_GROUP = 100
PROXIMITY_IOU_THRESHOLD = 0.3  # in 2D, for lenient matching
GROUP_BATCH_SIZE = 500

# The status of a prediction.
FALSE_POSITIVE = 0
TRUE_POSITIVE = 1
IGNORED = 2

_BAND_LIMITS_M = np.array(list(DEPTH_BANDS_M.values()))  # (bands, 2)


def is_counted(label: Label, image: AnnotatedImage) -> bool:
    """Return whether `label` passes Omni3D's filters. A match to any other label is ignored."""
    box_2d = label.get_box_2d("trunc", "proj", "tight")
    if label.box is None or box_2d is None or label.box.volume <= 0:
        return False
    record = label.record
    relative_height = (box_2d[3] - box_2d[1]) / image.camera.height
    return not (
        record.get("behind_camera", False)
        or 0 in (record.get("lidar_pts"), record.get("segmentation_pts"))
        or record.get("depth_error", -1) > 0.5
        or not 1 / 16 < relative_height < 3 / 2
        or record.get("truncation", -1) >= 1 / 3
        or 0 <= record.get("visibility", -1) <= 1 / 3
    )


@dataclass(frozen=True, eq=False)
class MatchGroup:
    """The labels and predictions of one category in one image."""

    image: AnnotatedImage
    category: str
    labels: list[Label]
    """Only those that have a 3D box."""
    predictions: list[Prediction]
    """By descending score."""


@dataclass(frozen=True, kw_only=True, eq=False)
class MatchResult:
    """The result of matching one MatchGroup."""

    category: str
    scene: str
    label_counts: Array
    """(bands,) counted labels."""
    scores: Array
    """(predictions,)"""
    statuses: Array
    """(predictions, bands, thresholds): FALSE_POSITIVE, TRUE_POSITIVE or IGNORED."""


def _create_groups(annotations: Annotations, predictions: list[Prediction]) -> Iterator[MatchGroup]:
    names = {index: normalize_name(name) for index, name in annotations.categories.items()}
    predictions_by_image = defaultdict(list)
    for prediction in sorted(predictions, key=lambda prediction: -prediction.score):
        predictions_by_image[prediction.image_id].append(prediction)
    for image in annotations.images:
        labels_by_name = defaultdict(list)
        for label in image.labels:
            if label.box:
                labels_by_name[names[label.category_id]].append(label)
        predictions_by_name = defaultdict(list)
        for prediction in predictions_by_image[image.id]:
            predictions_by_name[names[prediction.category_id]].append(prediction)
        for name in sorted(labels_by_name.keys() | predictions_by_name.keys()):
            top_predictions = predictions_by_name[name][:MAX_PREDICTIONS_PER_GROUP]
            yield MatchGroup(image, name, labels_by_name[name], top_predictions)


def compute_overlaps(groups: list[MatchGroup]) -> list[Array]:
    """Return each group's (predictions, labels) 3D IoUs, computed in one batch for speed."""
    shapes = np.reshape([(len(group.predictions), len(group.labels)) for group in groups], (-1, 2))
    pair_counts = shapes.prod(axis=1)
    group_indices = np.repeat(np.arange(len(groups)), pair_counts)
    first_pair_indices = (pair_counts.cumsum() - pair_counts)[group_indices]
    rows, columns = np.divmod(
        np.arange(pair_counts.sum()) - first_pair_indices, shapes[group_indices, 1]
    )
    offsets = (shapes.cumsum(axis=0) - shapes)[group_indices]
    predicted_boxes = Box3D.stack(
        [prediction.box for group in groups for prediction in group.predictions]
    )
    label_boxes = Box3D.stack(
        [label.box for group in groups for label in group.labels if label.box]
    )
    ious = compute_iou_3d(
        predicted_boxes.take(offsets[:, 0] + rows), label_boxes.take(offsets[:, 1] + columns)
    )
    group_ious = np.split(ious, pair_counts.cumsum()[:-1])
    return [values.reshape(shape) for values, shape in zip(group_ious, shapes, strict=True)]


def _compute_band_mask(boxes: list[Box3D]) -> Array:
    """Return (bands, boxes): whether each box's center is in each depth band."""
    depths = np.array([box.center[2] for box in boxes])
    return np.asarray((depths >= _BAND_LIMITS_M[:, :1]) & (depths <= _BAND_LIMITS_M[:, 1:]))


def _match_greedily(ious: Array, counted_mask: Array) -> Array:
    """Return (predictions, bands, thresholds) statuses. `counted_mask` is (bands, labels)."""
    # Each combination of a band and a threshold is one row, and is matched independently.
    thresholds = np.tile(IOU_THRESHOLDS, len(counted_mask))
    counted_mask = counted_mask.repeat(len(IOU_THRESHOLDS), axis=0)
    rows = np.arange(len(thresholds))
    statuses = np.full((len(ious), len(thresholds)), FALSE_POSITIVE, np.int8)
    is_unmatched = np.ones(counted_mask.shape, bool)
    for index in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(axis=1)):
        is_eligible = is_unmatched & (ious[index] >= thresholds[:, None])
        # Adding the mask makes a counted label take precedence over an ignored one.
        label_indices = (is_eligible * (ious[index] + counted_mask)).argmax(axis=1)
        has_match = is_eligible[rows, label_indices]
        is_unmatched[rows, label_indices] &= ~has_match
        is_match_counted = counted_mask[rows, label_indices]
        statuses[index] = has_match * np.where(is_match_counted, TRUE_POSITIVE, IGNORED)
    return statuses.reshape(len(ious), len(DEPTH_BANDS_M), len(IOU_THRESHOLDS))


def _get_box_2d(box_2d: Array | tuple[float, ...] | None, box: Box3D, camera: Camera) -> Array:
    return camera.clip_boxes(camera.project_box(box)) if box_2d is None else np.asarray(box_2d)


def _compute_proximity_mask(group: MatchGroup) -> Array:
    """Return (predictions, labels): whether each pair overlaps in 2D."""
    camera = group.image.camera
    predicted_boxes = [
        _get_box_2d(prediction.box_2d, prediction.box, camera) for prediction in group.predictions
    ]
    label_boxes = [
        _get_box_2d(label.get_box_2d("trunc", "proj"), label.box, camera)
        for label in group.labels
        if label.box
    ]
    ious = compute_iou_2d(np.array(predicted_boxes), np.array(label_boxes))
    return ious > PROXIMITY_IOU_THRESHOLD


def _match_group(group: MatchGroup, ious: Array, is_lenient: bool) -> MatchResult:
    counted_mask = _compute_band_mask([label.box for label in group.labels if label.box])
    counted_mask &= np.array([is_counted(label, group.image) for label in group.labels], bool)
    is_ignorable = ~_compute_band_mask([prediction.box for prediction in group.predictions]).T
    if is_lenient and ious.size:
        proximity_mask = _compute_proximity_mask(group)
        ious = ious * proximity_mask
        is_ignorable |= ~proximity_mask.any(axis=1, keepdims=True)
    statuses = _match_greedily(ious, counted_mask)
    statuses[(statuses == FALSE_POSITIVE) & is_ignorable[..., None]] = IGNORED
    return MatchResult(
        category=group.category,
        scene=group.image.scene,
        label_counts=counted_mask.sum(axis=1),
        scores=np.array([prediction.score for prediction in group.predictions], float),
        statuses=statuses,
    )


def match_predictions(
    annotations: Annotations, predictions: list[Prediction], is_lenient: bool = False
) -> Iterator[MatchResult]:
    """Yield the matches for each category in each image.

    Args:
        annotations: The ground truth.
        predictions: In any order.
        is_lenient: For incomplete labels: ignore a prediction that overlaps no label in 2D.
    """
    groups = _create_groups(annotations, predictions)
    while batch := list(islice(groups, GROUP_BATCH_SIZE)):
        for group, ious in zip(batch, compute_overlaps(batch), strict=True):
            yield _match_group(group, ious, is_lenient)
