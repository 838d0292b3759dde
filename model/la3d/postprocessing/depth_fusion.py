"""Fits a decoded box to a depth image.

The box is scaled about the camera, which changes its range and size but not its projection.
"""

import numpy as np
from scipy.special import softmax

from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.boxes_3d import NEAR_PLANE_M, Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.depth_sampling import (
    DEPTH_GRID_SIZE,
    MAX_SIZE_RATIO,
    MIN_DEPTH_SAMPLES,
    create_sample_grid,
    sample_depth,
)
from la3d.utils.arrays import Array

LOG_SCALES = np.linspace(-2.5, 2.5, 1001)
SAMPLE_LOG_STD = 0.015
SURFACE_DEPTH_FRACTION = 0.35  # how far into its box an object's surface lies, along a ray
OUTLIER_DENSITY = 1.0  # of samples on an occluder or on the background, per unit of log depth
EFFECTIVE_SAMPLE_COUNT = 5  # the errors of neighboring samples are correlated
MIN_LOG_STD = 0.04  # the center of an object is not observed, only its surface
FIT_LOG_STD = 0.06  # weighs the fit against the decoder's own variance, which is too small


def fit_depth_scale(
    box: Box3D, box_2d: Array, variance: float, camera: Camera, depth: Array
) -> tuple[float, float] | None:
    """Estimate the scale that puts the surface of `box` on the depth samples in `box_2d`.

    Args:
        box: The decoded box, in the optical frame.
        box_2d: (4,) pixels.
        variance: The prior variance of the log scale.
        camera: The calibration of `depth`.
        depth: (height, width) metres.

    Returns:
        The log scale and its variance. None if there are too few valid samples, or if no
        plausible scale explains them.
    """
    pixels = create_sample_grid(box_2d[None], DEPTH_GRID_SIZE).reshape(-1, 2)
    samples = sample_depth(depth, pixels)
    entry_depths, exit_depths = box.intersect_rays(camera.unproject_pixels(pixels))
    entry_depths = np.maximum(entry_depths, NEAR_PLANE_M)
    is_valid = (samples > 0) & (entry_depths < exit_depths)
    if is_valid.sum() < MIN_DEPTH_SAMPLES:
        return None
    entry_depths = entry_depths[is_valid]

    residuals = np.log(samples[is_valid] / entry_depths) - LOG_SCALES[:, None]  # (scales, samples)
    log_thicknesses = np.log(exit_depths[is_valid] / entry_depths)
    length_scales = SAMPLE_LOG_STD + SURFACE_DEPTH_FRACTION * log_thicknesses
    distances = np.maximum(residuals / length_scales, -residuals / SAMPLE_LOG_STD)
    inlier_densities = np.exp(-distances) / (length_scales + SAMPLE_LOG_STD)
    offsets = (pixels[is_valid] - get_box_centers(box_2d)) * 2 / get_box_sizes(box_2d)
    weights = 1 - np.abs(offsets).max(axis=1)
    log_likelihoods = np.log(inlier_densities + OUTLIER_DENSITY) @ weights / weights.sum()
    # The prior has heavy tails, so that consistent samples override it: a car may be a toy.
    log_priors = -2 * np.log1p(LOG_SCALES**2 / (3 * variance))
    posterior = softmax(log_likelihoods * EFFECTIVE_SAMPLE_COUNT + log_priors)
    log_scale = LOG_SCALES[posterior.cumsum().searchsorted(0.5)]
    if inlier_densities.max() < OUTLIER_DENSITY or log_scale > np.log(MAX_SIZE_RATIO):
        return None

    posterior_variance = float(posterior @ (LOG_SCALES - log_scale) ** 2) + MIN_LOG_STD**2
    # Where the two agree, a depth-conditioned decoder may be more accurate than the fit.
    agreement = np.exp(-(log_scale**2) / (8 * variance))
    decoder_weight = agreement * FIT_LOG_STD**2 / (FIT_LOG_STD**2 + variance)
    return float(log_scale * (1 - decoder_weight)), posterior_variance
