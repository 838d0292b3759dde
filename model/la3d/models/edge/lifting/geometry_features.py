"""The decoder's geometric inputs: each 2D box's rays, and any gravity, camera height and depth.

Lengths are relative to the size prior, so a mug and a bus give features in the same range.
Below, `angular_size` is the box's diagonal on the plane z = 1, and `log_diagonal` is the log of the
3D diagonal, in meters, that the size prior expects. The constants only scale and center features.
"""

from dataclasses import dataclass

import numpy as np

from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.camera import Camera
from la3d.geometry.depth_sampling import create_sample_grid, sample_depth
from la3d.sequence.formats.compact import get_image_scale
from la3d.sequence.layout import DEPTH, DIMENSIONS, FIELD_COUNT
from la3d.utils.arrays import Array

DEPTH_FEATURE_GRID_SIZE = 10  # samples per side
MIN_VALID_DEPTH_SAMPLES = 8
DEPTH_QUANTILES = np.array([0.08, 0.25, 0.5, 0.75, 0.92])
SURFACE_QUANTILE = 0.4  # of the samples at the box's center
TRUNCATION_MARGIN = 0.012  # fraction of the image; a box this near its border may be truncated
FEATURE_COUNT = 28 + 12 + 8 + 9 + DEPTH_FEATURE_GRID_SIZE**2  # view, prior, ground, depth


@dataclass(frozen=True, kw_only=True, eq=False)
class BoxGeometry:
    """The geometry of n 2D boxes, of any images. The field names are keys in feature caches."""

    edges: Array
    """(n, 4): x1 y1 x2 y2 on the plane z = 1."""
    fractions: Array
    """(n, 4): x1 y1 x2 y2 as fractions of the image."""
    gravity: Array
    """(n, 3); zeros where unknown."""
    camera_height: Array
    """(n,) meters; zero where unknown."""
    depth: Array
    """(n, grid size, grid size) meters, sampled over each box; zero where missing."""

    @classmethod
    def from_boxes(cls, boxes: Array, camera: Camera, depth: Array | None) -> "BoxGeometry":
        """Describe the (n, 4) pixel `boxes` of one image, with its aligned `depth` in meters."""
        if depth is None:
            samples = np.zeros((len(boxes), DEPTH_FEATURE_GRID_SIZE, DEPTH_FEATURE_GRID_SIZE))
        else:
            samples = sample_depth(depth, create_sample_grid(boxes, DEPTH_FEATURE_GRID_SIZE))
        return cls(
            edges=camera.unproject_pixels(boxes.reshape(-1, 2))[:, :2].reshape(-1, 4),
            fractions=boxes / get_image_scale(camera),
            gravity=np.tile(camera.gravity or (0.0, 0.0, 0.0), (len(boxes), 1)),
            camera_height=np.full(len(boxes), camera.height_above_ground or 0.0),
            depth=samples.astype(np.float32),
        )


def compute_geometry_features(geometry: BoxGeometry, log_sizes: Array) -> tuple[Array, Array]:
    """Compute the decoder's geometric inputs.

    Args:
        geometry: The geometry of n boxes.
        log_sizes: (n, 3) logs of the size prior's width, height and length, in meters.

    Returns:
        (n, FEATURE_COUNT) features, in which unknown inputs are zero and have a flag, and the
        (n, FIELD_COUNT) origins to which the decoder's numbers are relative.
    """
    angular_size, log_diagonal = _compute_diagonals(geometry, log_sizes)
    depth_features, log_ratios = _compute_depth_features(geometry.depth, angular_size, log_diagonal)
    origins = np.zeros((len(angular_size), FIELD_COUNT))
    origins[:, DEPTH] = log_diagonal + log_ratios
    origins[:, DIMENSIONS] = log_sizes + log_ratios[:, None]
    features = [
        _compute_view_features(geometry, angular_size),
        _compute_prior_features(geometry.edges, angular_size, log_sizes, log_diagonal),
        _compute_ground_features(geometry, angular_size, log_diagonal),
        depth_features,
    ]
    return np.hstack(features), origins


def compute_log_size_ratios(geometry: BoxGeometry, log_sizes: Array) -> Array:
    """Return (n,) logs of the size that depth implies over the prior's size; 0 without depth."""
    angular_size, log_diagonal = _compute_diagonals(geometry, log_sizes)
    _, log_ratios = _compute_depth_features(geometry.depth, angular_size, log_diagonal)
    return log_ratios


def _compute_diagonals(geometry: BoxGeometry, log_sizes: Array) -> tuple[Array, Array]:
    angular_size = np.linalg.norm(get_box_sizes(geometry.edges), axis=1)
    log_diagonal = np.log(np.linalg.norm(np.exp(log_sizes), axis=1))
    return angular_size, log_diagonal


def _compute_view_features(geometry: BoxGeometry, angular_size: Array) -> Array:
    """Encode the box's direction, extent and truncation, and the field of view."""
    edges = geometry.edges
    fractions = geometry.fractions
    log_extents = np.log(get_box_sizes(edges))
    return np.column_stack(
        [
            2 * np.arctan(edges),
            np.tanh(8 * edges[:, 1::2]),
            np.arcsinh(edges / angular_size[:, None]),
            log_extents / 1.5 + 1,
            np.log(angular_size) / 1.5 + 1,
            2 * (log_extents - np.log(angular_size)[:, None]) + 1,
            log_extents[:, 0] - log_extents[:, 1],
            np.log1p(get_box_centers(edges) ** 2) * 3,
            np.abs(fractions - 0.5) > 0.5 - TRUNCATION_MARGIN,
            2 * fractions - 1,
            log_extents - np.log(get_box_sizes(fractions)),
        ]
    )


def _compute_prior_features(
    edges: Array, angular_size: Array, log_sizes: Array, log_diagonal: Array
) -> Array:
    """Encode the prior's shape and implied position. Several positions constrain the ground."""
    distance = np.exp(log_sizes[:, 1]) / get_box_sizes(edges)[:, 1]
    log_shape = log_sizes - log_diagonal[:, None]
    return np.column_stack(
        [
            np.arcsinh(2 * log_shape + 1.2),
            2 * np.exp(log_shape) - 1,
            log_diagonal / 1.5,
            np.arcsinh(3 * (np.log(distance * angular_size) - log_diagonal)),
            np.log(distance) / 1.5 - 1,
            np.arcsinh(get_box_centers(edges)[:, 0] * distance / 3),
            np.arcsinh(edges[:, 3] * distance),
            np.arcsinh(edges[:, 3] * np.exp(log_diagonal) / angular_size),
        ]
    )


def _compute_ground_features(
    geometry: BoxGeometry, angular_size: Array, log_diagonal: Array
) -> Array:
    """Encode the box's pitch and roll against gravity, and its drop against the camera height."""
    gravity_norm = np.linalg.norm(geometry.gravity, axis=1)
    has_gravity = gravity_norm > 0
    has_height = has_gravity & (geometry.camera_height > 0)
    unit_gravity = geometry.gravity / np.where(has_gravity, gravity_norm, 1)[:, None]
    centers = get_box_centers(geometry.edges)
    center_x, center_y = centers.T
    ones = np.ones(len(centers))

    def project_on_gravity(x: Array, y: Array, z: Array) -> Array:
        return np.asarray((np.column_stack([x, y, z]) * unit_gravity).sum(axis=1))

    bottom_drop = project_on_gravity(center_x, geometry.edges[:, 3], ones)  # at z = 1
    log_drop = np.log((bottom_drop / angular_size).clip(0.02, 50)) + log_diagonal
    log_height = np.log(np.where(has_height, geometry.camera_height, 1))
    ray_length = np.sqrt(1 + (centers**2).sum(axis=1))
    return has_gravity[:, None] * np.column_stack(
        [
            has_gravity,
            3 * np.arcsin(project_on_gravity(center_x, center_y, ones) / ray_length),
            3 * project_on_gravity(ones, 0 * ones, -center_x) / np.hypot(1, center_x),
            log_drop,
            2 * unit_gravity[:, 2],
            has_height,
            log_height,
            has_height * np.arcsinh(4 * (log_height - log_drop)),
        ]
    )


def _compute_quantiles(values: Array, quantiles: Array) -> Array:
    """Return the (n, quantiles) quantiles of (n, ...) `values`, ignoring NaN."""
    sorted_values = np.sort(values.reshape(len(values), -1), axis=1)
    counts = np.isfinite(sorted_values).sum(axis=1, keepdims=True)
    return np.take_along_axis(sorted_values, (counts * quantiles).astype(int), axis=1)


def _compute_depth_features(
    samples: Array, angular_size: Array, log_diagonal: Array
) -> tuple[Array, Array]:
    """Return the features, and the (n,) logs of the measured depth over the prior's depth."""
    is_valid = samples > 0
    has_depth = is_valid.sum(axis=(1, 2)) >= MIN_VALID_DEPTH_SAMPLES
    log_samples = np.log(np.where(is_valid, samples * angular_size[:, None, None], np.nan))
    quantiles = _compute_quantiles(log_samples, DEPTH_QUANTILES)
    central = _compute_quantiles(log_samples[:, 3:-3, 3:-3], np.array([SURFACE_QUANTILE]))[:, 0]
    surface = np.where(np.isnan(central), quantiles[:, 2], central)
    log_ratios = np.where(has_depth, surface - log_diagonal, 0)
    # Depth variation is in units of the box's size, which approximates the object's thickness.
    gain = 2 / angular_size.clip(0.03, 0.7)
    residuals = (log_samples - surface[:, None, None]).reshape(len(log_samples), -1)
    features = np.column_stack(
        [
            has_depth,
            np.arcsinh(3 * log_ratios),
            np.tanh(8 * log_ratios),
            is_valid.mean(axis=(1, 2)),
            np.arcsinh(2 * gain[:, None] * (quantiles - surface[:, None])),
            np.tanh(residuals * gain[:, None] / 2) / 2,
        ]
    )
    return has_depth[:, None] * np.nan_to_num(features), log_ratios
