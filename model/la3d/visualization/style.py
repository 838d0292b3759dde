"""The wireframe, color and caption of a box, shared by images and RViz markers."""

from collections.abc import Sequence

import cv2
import numpy as np

from la3d.core.detection import Detection
from la3d.geometry.boxes_3d import CORNER_SIGNS, EDGES
from la3d.utils.text import escape_control_characters

_HEADING_ARROW = [((0.5, 0.5, 0), (x, 0.5, z)) for x, z in ((0, 0), (0.3, 0.2), (0.3, -0.2))]
WIREFRAME = np.concatenate([CORNER_SIGNS[EDGES] / 2, _HEADING_ARROW]).reshape(-1, 3)
"""Pairs of endpoints: the unit cube's edges, and a heading arrow on its bottom face."""

_RED_TO_BLUE_BGR = cv2.applyColorMap(np.arange(235, 20, -1, dtype=np.uint8), cv2.COLORMAP_TURBO)
MIN_COLOR_SPAN_M = 2.0  # so that boxes at similar ranges get similar colors


def get_range_colors(detections: Sequence[Detection]) -> list[list[int]]:
    """Return an 8-bit RGB color for each detection, from red for the nearest toward blue."""
    if not detections:
        return []
    ranges = np.array([detection.range for detection in detections])
    fractions = (ranges - ranges.min()) / max(np.ptp(ranges), MIN_COLOR_SPAN_M)
    indices = [round(fraction * (len(_RED_TO_BLUE_BGR) - 1)) for fraction in fractions]
    return [_RED_TO_BLUE_BGR[index, 0, ::-1].tolist() for index in indices]


def format_caption(rank: int, detection: Detection) -> str:
    """Return the track id (or else `rank`), the label and the range, as in `#4 cup 1.2 m`."""
    identifier = f"#{detection.id}" if detection.id else rank
    return escape_control_characters(f"{identifier} {detection.label} {detection.range:.1f} m")
