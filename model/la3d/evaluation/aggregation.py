"""Scores one or more datasets from their files, both pooled and separately."""

from collections.abc import Iterator
from pathlib import Path

from la3d.data.annotations import Annotations
from la3d.data.readers.registry import read_annotations
from la3d.data.splits import select_categories
from la3d.errors import InputError
from la3d.evaluation.ap3d import Scores, compute_ap3d
from la3d.evaluation.grounding import (
    GroundingScores,
    GroundingType,
    compute_best_overlaps,
    score_grounding,
)
from la3d.evaluation.matching import match_predictions
from la3d.evaluation.predictions import Prediction, read_predictions

PathPairs = list[tuple[Path, Path]]
"""For each dataset, the paths of its annotations and its predictions."""


def _read_datasets(
    path_pairs: PathPairs, image_directory: Path | None
) -> Iterator[tuple[Path, Annotations, list[Prediction]]]:
    if len({path.resolve() for path, _ in path_pairs}) < len(path_pairs):
        raise InputError("an annotation file is given twice")
    for annotation_path, prediction_path in path_pairs:
        annotations = read_annotations(annotation_path, image_directory)
        yield annotation_path, annotations, read_predictions(prediction_path, annotations)


def score_sets(
    path_pairs: PathPairs,
    categories: str,
    min_labels: int,
    lenient_paths: list[Path],
    image_directory: Path | None,
) -> tuple[Scores, dict[str, Scores]]:
    """Compute AP3D over all datasets, and for each that has enough labels.

    Args:
        path_pairs: The datasets.
        categories: `all`, `base`, `novel`, or comma-separated names.
        min_labels: The minimum number of counted labels for a category to be scored.
        lenient_paths: The annotation paths of datasets whose labels are incomplete.
        image_directory: The root of relative image paths, or None for the format's default.

    Returns:
        The pooled scores, and the separate scores by annotation path.

    Raises:
        InputError: A file is invalid or repeated, or no category has `min_labels` labels.
    """
    resolved_lenient_paths = {path.resolve() for path in lenient_paths}
    if unknown_paths := resolved_lenient_paths - {path.resolve() for path, _ in path_pairs}:
        raise InputError(f"--lenient names {min(unknown_paths)}, which is not among the datasets")
    matches_by_dataset = {}
    category_names: set[str] = set()
    for path, annotations, predictions in _read_datasets(path_pairs, image_directory):
        is_lenient = path.resolve() in resolved_lenient_paths
        matches_by_dataset[str(path)] = list(
            match_predictions(annotations, predictions, is_lenient)
        )
        category_names.update(annotations.categories.values())
    selected_categories = select_categories(categories, category_names)
    matches_by_dataset = {
        name: [match for match in matches if match.category in selected_categories]
        for name, matches in matches_by_dataset.items()
    }
    pooled_scores = compute_ap3d(list(matches_by_dataset.values()), min_labels)
    if len(matches_by_dataset) == 1:
        return pooled_scores, dict.fromkeys(matches_by_dataset, pooled_scores)
    dataset_scores = {}
    for name, matches in matches_by_dataset.items():
        try:
            dataset_scores[name] = compute_ap3d([matches], min_labels)
        except InputError:  # too few labels to score separately
            continue
    return pooled_scores, dataset_scores


def score_grounding_sets(
    path_pairs: PathPairs,
    categories: str,
    grounding_type: GroundingType,
    image_directory: Path | None,
) -> tuple[GroundingScores, dict[str, GroundingScores]]:
    """Like `score_sets`, but score the best prediction for each phrase of `grounding_type`."""
    ious_by_dataset = {}
    for path, annotations, predictions in _read_datasets(path_pairs, image_directory):
        selected_categories = select_categories(categories, annotations.categories.values())
        ious_by_dataset[str(path)] = compute_best_overlaps(
            annotations, predictions, grounding_type, selected_categories
        )
    pooled_scores = score_grounding([iou for ious in ious_by_dataset.values() for iou in ious])
    dataset_scores = {name: score_grounding(ious) for name, ious in ious_by_dataset.items() if ious}
    return pooled_scores, dataset_scores
