"""Samples depth images, and checks that their values are plausible."""

import numpy as np

from la3d.errors import BadImageError
from la3d.geometry.boxes_2d import get_box_sizes
from la3d.utils.arrays import Array

DEPTH_GRID_SIZE = 16  # samples along each side of a 2D box
MIN_DEPTH_SAMPLES = 12
SATURATED_DEPTH_M = 65.535  # the largest 16-bit value, in millimetres
MIN_SCENE_DEPTH_M = 0.03  # below the working distance of any depth camera
MAX_SCENE_DEPTH_M = 300.0  # beyond the range of a lidar
# Bounds on measured size over typical size. Scale models reach 1:87; oversized objects are rare.
MIN_SIZE_RATIO = 1 / 150
MAX_SIZE_RATIO = 4.0
MAX_UNNAMED_SIZE_RATIO = 20.0
MAX_SIZE_DEVIATIONS = 4.0


def create_sample_grid(boxes: Array, count: int) -> Array:
    """Return (n, count, count, 2) pixels: a regular grid in each of (n, 4) 2D `boxes`."""
    steps = (np.indices((count, count))[::-1].transpose(1, 2, 0) + 0.5) / count
    return boxes[:, None, None, :2] + get_box_sizes(boxes)[:, None, None] * steps


def sample_depth(depth: Array, pixels: Array) -> Array:
    """Return the metres in (height, width) `depth` at (..., 2) `pixels`; 0 where invalid."""
    indices = pixels.astype(int).clip(0, np.array(depth.shape[::-1]) - 1)
    samples = depth[indices[..., 1], indices[..., 0]]
    is_saturated = np.abs(samples - SATURATED_DEPTH_M) < 1e-4
    return np.where(np.isfinite(samples) & (samples > 0) & ~is_saturated, samples, 0)


def check_depth_unit(depth: Array) -> None:
    """Raise BadImageError if nearly all of a depth image is too near or too far to be metres."""
    height, width = depth.shape
    pixels = create_sample_grid(np.array([[0, 0, width, height]]), 4 * DEPTH_GRID_SIZE)
    samples = sample_depth(depth, pixels)
    samples = samples[samples > 0]
    if len(samples) < MIN_DEPTH_SAMPLES:
        return
    near, far = np.quantile(samples, (0.02, 0.98))
    if near > MAX_SCENE_DEPTH_M or far < MIN_SCENE_DEPTH_M:
        raise BadImageError(
            f"the depth image spans {near:.3g} to {far:.3g} m, so its unit is wrong: "
            "floats must be metres, and 16-bit integers millimetres"
        )


def is_plausible_size(log_size_ratio: Array, log_size_std: Array, is_named: Array) -> Array:
    """Whether each object can have the size that a depth image gives it.

    If not, the depth has another unit, is clamped, or is of the background behind glass.
    `log_size_ratio` is the log of measured over typical size; `log_size_std` is the category's.
    """
    named_limit = np.maximum(np.log(MAX_SIZE_RATIO), MAX_SIZE_DEVIATIONS * log_size_std)
    limit = np.where(is_named, named_limit, np.log(MAX_UNNAMED_SIZE_RATIO))
    return (log_size_ratio > np.log(MIN_SIZE_RATIO)) & (log_size_ratio < limit)
