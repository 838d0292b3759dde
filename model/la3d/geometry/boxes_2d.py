"""Axis-aligned 2D boxes, as (..., 4) arrays of x1, y1, x2, y2."""

import numpy as np

from la3d.utils.arrays import Array


def get_bounding_box(pixels: Array) -> Array:
    """Return the (..., 4) boxes that enclose (..., n, 2) `pixels`."""
    return np.concatenate([pixels.min(axis=-2), pixels.max(axis=-2)], axis=-1)


def get_box_centers(boxes: Array) -> Array:
    """Return the (..., 2) centers of `boxes`."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_box_sizes(boxes: Array) -> Array:
    """Return the (..., 2) widths and heights of `boxes`."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_areas(boxes: Array) -> Array:
    """Return the (...) areas of `boxes`; 0 for an inverted one."""
    return np.asarray(get_box_sizes(boxes).clip(min=0).prod(axis=-1))
