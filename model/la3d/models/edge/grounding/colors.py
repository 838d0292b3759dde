"""Color names from a box's pixels, since SigLIP alone confuses its color with a neighbor's."""

import cv2
import numpy as np

from la3d.models.edge.encoders.preprocessing import crop_boxes
from la3d.models.edge.grounding.phrase_parser import COLORS
from la3d.utils.arrays import Array

COLOR_CROP_SIZE_PX = 48
COLOR_CROP_MARGIN = 1.5  # the crop's size over the box's
COLORS_BY_MAX_HUE_DEG = {
    14: "red", 42: "orange", 70: "yellow", 170: "green", 255: "blue", 305: "purple", 345: "pink",
    361: "red",
}  # fmt: skip


def _classify_pixels(pixels: Array) -> Array:
    """Return the index into COLORS of each uint8 RGB pixel."""
    hsv = cv2.cvtColor(pixels.astype(np.float32) / 255, cv2.COLOR_RGB2HSV)
    hue, saturation, value = np.moveaxis(hsv, -1, 0)
    hue_indices = np.searchsorted(list(COLORS_BY_MAX_HUE_DEG), hue)
    names = np.array(list(COLORS_BY_MAX_HUE_DEG.values()))[hue_indices]
    overrides = {
        "black": value < 0.17,
        "white": (saturation < 0.22) & (value > 0.7),
        "grey": saturation < 0.22,
        "brown": (names == "orange") & (value < 0.55),
        "pink": (names == "red") & (saturation < 0.5) & (value > 0.5),
    }
    names = np.select(list(overrides.values()), list(overrides), names)
    return (names[..., None] == np.array(COLORS)).argmax(axis=-1)


def _compute_histogram(color_indices: Array, weights: Array) -> Array:
    return np.bincount(color_indices.ravel(), weights.ravel(), len(COLORS)) / weights.sum()


def compute_color_fractions(image: Array, boxes: Array) -> Array:
    """Return the (n, len(COLORS)) color fractions of the (n, 4) pixel `boxes` of `image`.

    A color has less weight near the box's border, and if it also surrounds the box.
    """
    size = COLOR_CROP_SIZE_PX
    offsets = np.abs(np.indices((size, size)) - (size - 1) / 2).max(axis=0)
    radii = offsets * 2 * COLOR_CROP_MARGIN / size  # 1 at the box's border
    inside_weights = (1 - radii).clip(min=0)
    outside_weights = radii > 1
    scores = []
    for crop in crop_boxes(image, boxes, size, COLOR_CROP_MARGIN, min_aspect=0):
        color_indices = _classify_pixels(crop)
        inside = _compute_histogram(color_indices, inside_weights)
        outside = _compute_histogram(color_indices, outside_weights)
        scores.append(inside**2 / (inside + outside + 1e-9))
    return np.array(scores) / np.sum(scores, axis=1, keepdims=True)
