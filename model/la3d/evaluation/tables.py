"""Formats scores as text tables."""

from la3d.evaluation.ap3d import Scores
from la3d.evaluation.grounding import GroundingScores

_TableRow = tuple[str, float | None, str]
"""A name, a score in percent, and a note."""


def _format_rows(rows: list[_TableRow]) -> str:
    name_width = max(len(name) for name, _, _ in rows)
    lines = []
    for name, score, note in rows:
        score_text = "-" if score is None else f"{score:.1f}"
        lines.append(f"{name:{name_width}}  {score_text:>5}  {note}".rstrip())
    return "\n".join(lines)


def _format_interval(scores: Scores) -> str:
    return "(90%: {:.1f} to {:.1f})".format(*scores.interval) if scores.interval else ""


def format_score_table(pooled_scores: Scores, dataset_scores: dict[str, Scores]) -> str:
    """Return rows for the categories, the depth bands, the datasets and the pooled AP3D."""
    rows: list[_TableRow] = [
        (name, pooled_scores.categories.get(name), f"{label_count:5} labels")
        for name, label_count in pooled_scores.labels.items()
    ]
    rows += [(f"({band_name})", score, "") for band_name, score in pooled_scores.bands.items()]
    rows += [
        (name, scores.ap3d, _format_interval(scores))
        for name, scores in dataset_scores.items()
        if scores is not pooled_scores
    ]
    rows.append(("AP3D", pooled_scores.ap3d, _format_interval(pooled_scores)))
    return _format_rows(rows)


def format_grounding_table(
    pooled_scores: GroundingScores, dataset_scores: dict[str, GroundingScores]
) -> str:
    """Return rows for the IoU thresholds, the datasets and the pooled score."""
    rows: list[_TableRow] = [
        (f"IoU {threshold:g}", percentage, "")
        for threshold, percentage in pooled_scores.thresholds.items()
    ]
    named_scores = (dataset_scores if len(dataset_scores) > 1 else {}) | {"AP3D": pooled_scores}
    rows += [
        (name, scores.ap3d, f"{scores.phrases} phrases") for name, scores in named_scores.items()
    ]
    return _format_rows(rows)
