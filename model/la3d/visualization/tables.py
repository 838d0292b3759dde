"""Formats detections as a text table."""

from collections.abc import Mapping, Sequence

from la3d.core.detection import Detection
from la3d.utils.text import escape_control_characters

HEADINGS = ("#", "label", "score", "w x h x l (m)", "x", "y", "z (m)", "range (m)")


def _format_cells(rank: int, detection: Detection) -> list[str]:
    x, y, z = detection.box.center
    return [
        str(rank),
        escape_control_characters(detection.label),
        f"{detection.score:.2f}",
        " x ".join(f"{size:.2f}" for size in detection.box.dimensions),
        f"{x:.2f}",
        f"{y:.2f}",
        f"{z:.2f} +- {detection.covariance[2, 2] ** 0.5:.2f}",
        f"{detection.range:.2f}",
    ]


def format_detection_table(
    detections: Sequence[Detection], extra_columns: Mapping[str, list[str]] | None = None
) -> str:
    """Return one row for each detection. `extra_columns` maps further headings to their cells."""
    if not detections:
        return "Nothing found."
    rows = [_format_cells(rank, detection) for rank, detection in enumerate(detections, 1)]
    columns = list(zip(HEADINGS, *rows, strict=True))
    columns += [(heading, *cells) for heading, cells in (extra_columns or {}).items()]
    aligned_columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row) for row in zip(*aligned_columns, strict=True))
