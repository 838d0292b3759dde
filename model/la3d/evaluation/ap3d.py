"""Omni3D's AP3D, by category and by depth band."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from la3d.errors import InputError
from la3d.evaluation.matching import DEPTH_BANDS_M, IGNORED, TRUE_POSITIVE, MatchResult
from la3d.utils.arrays import Array

RECALL_POINTS = np.linspace(0, 1, 101)
MIN_LABEL_COUNT = 5
BOOTSTRAP_SAMPLE_COUNT = 200
ALL_DEPTHS_BAND_INDEX = 0


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Average precisions, in percent."""

    ap3d: float
    """The mean over the categories with enough counted labels."""
    interval: tuple[float, float] | None
    """The 90% confidence interval, by bootstrap over scenes. None for a single scene."""
    bands: dict[str, float | None]
    """None for a depth band without labels."""
    categories: dict[str, float]
    labels: dict[str, int]
    """The number of counted labels, for every category that has any."""


class _PrecisionRecallCurves:
    """One category's curves in one depth band, under any weighting of the scenes."""

    def __init__(self, scene_matches: list[tuple[int, MatchResult]], band_index: int) -> None:
        matches = [match for _, match in scene_matches]
        self._scene_indices = np.array([scene_index for scene_index, _ in scene_matches])
        self._label_counts = np.array([match.label_counts[band_index] for match in matches])
        order = np.argsort(-np.concatenate([match.scores for match in matches]), kind="stable")
        ranked_scenes = self._scene_indices.repeat([len(match.scores) for match in matches])[order]
        statuses = np.concatenate([match.statuses[:, band_index] for match in matches])[order].T
        # For each IoU threshold: the scene of each prediction, and the ranks of true positives.
        self._rankings = [
            (ranked_scenes[row != IGNORED], np.flatnonzero(row[row != IGNORED] == TRUE_POSITIVE))
            for row in statuses
        ]

    def compute_average_precision(self, scene_weights: Array) -> float:
        """Return the AP in percent, or NaN if `scene_weights` leave no label."""
        if not (label_count := scene_weights[self._scene_indices] @ self._label_counts):
            return np.nan
        samples = []
        for scene_indices, true_positive_ranks in self._rankings:
            # Precision has its local maxima at true positives, so only those are evaluated.
            weights = scene_weights[scene_indices]
            true_positive_counts = weights[true_positive_ranks].cumsum()
            prediction_counts = weights.cumsum()[true_positive_ranks].clip(min=1)
            precision = np.append(true_positive_counts / prediction_counts, 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            recall = true_positive_counts / label_count
            samples.append(envelope[np.searchsorted(recall, RECALL_POINTS)])
        return 100 * float(np.mean(samples))


def _compute_mean_ap(curves: Iterable[_PrecisionRecallCurves], weights: Array) -> float | None:
    """Return the mean over the categories that have labels, or None if none has."""
    values = [curve.compute_average_precision(weights) for curve in curves]
    valid_values = [value for value in values if not np.isnan(value)]
    return float(np.mean(valid_values)) if valid_values else None


def _compute_confidence_interval(
    curves: list[_PrecisionRecallCurves], scene_count: int
) -> tuple[float, float] | None:
    if scene_count == 1:
        return None
    rng = np.random.default_rng(0)
    probabilities = np.full(scene_count, 1 / scene_count)
    samples = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        mean_ap = _compute_mean_ap(curves, rng.multinomial(scene_count, probabilities))
        if mean_ap is not None:
            samples.append(mean_ap)
    if not samples:
        return None
    return float(np.percentile(samples, 5)), float(np.percentile(samples, 95))


def compute_ap3d(
    datasets: Sequence[Iterable[MatchResult]], min_labels: int = MIN_LABEL_COUNT
) -> Scores:
    """Pool the datasets by category, and average the categories' APs.

    Args:
        datasets: For each dataset, the output of `match_predictions`.
        min_labels: The minimum number of counted labels for a category to be scored.

    Raises:
        InputError: No category has `min_labels` counted labels.
    """
    scene_indices: dict[tuple[int, str], int] = {}
    matches_by_category = defaultdict(list)
    for dataset_index, matches in enumerate(datasets):
        for match in matches:
            scene_index = scene_indices.setdefault((dataset_index, match.scene), len(scene_indices))
            matches_by_category[match.category].append((scene_index, match))
    label_counts = {}
    for name in sorted(matches_by_category):
        counts = (match.label_counts for _, match in matches_by_category[name])
        if label_count := sum(count[ALL_DEPTHS_BAND_INDEX] for count in counts):
            label_counts[name] = int(label_count)
    category_names = [name for name, count in label_counts.items() if count >= min_labels]
    if not category_names:
        raise InputError(f"no category has {min_labels} counted labels, so there is none to score")

    def create_curves(band_index: int) -> Iterable[_PrecisionRecallCurves]:
        for name in category_names:
            yield _PrecisionRecallCurves(matches_by_category[name], band_index)

    unit_weights = np.ones(len(scene_indices), int)
    curves = list(create_curves(ALL_DEPTHS_BAND_INDEX))
    category_aps = [curve.compute_average_precision(unit_weights) for curve in curves]
    return Scores(
        ap3d=float(np.mean(category_aps)),
        interval=_compute_confidence_interval(curves, len(scene_indices)),
        bands={
            band_name: _compute_mean_ap(create_curves(band_index), unit_weights)
            for band_index, band_name in enumerate(DEPTH_BANDS_M)
            if band_index != ALL_DEPTHS_BAND_INDEX
        },
        categories=dict(zip(category_names, category_aps, strict=True)),
        labels=label_counts,
    )
