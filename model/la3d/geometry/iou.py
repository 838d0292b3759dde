"""Intersection over union of 2D boxes, and exactly for oriented 3D boxes."""

from itertools import combinations

import numpy as np

from la3d.geometry.boxes_2d import get_box_areas
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.rotations import euler_angles_to_rotation
from la3d.utils.arrays import Array

MIN_UNION_AREA = 1e-9
PAIR_BATCH_SIZE = 256  # keeps the intermediate arrays in the CPU's cache
# A perturbation in general position, after which no two faces are parallel or coplanar.
PERTURBATION_ROTATION = euler_angles_to_rotation(np.array([2.39, -1.31, 3.17]) * 1e-8)
PERTURBATION_TRANSLATION = np.array([1.73, 2.71, -1.13]) * 1e-8
# Two boxes have 12 faces. Faces 2k and 2k + 1 are opposite, and every other pair meets in a line.
FACE_PAIRS = np.array([(a, b) for a, b in combinations(range(12), 2) if a // 2 != b // 2])
FACE_CONTAINS_LINE = (np.arange(12)[:, None, None] == FACE_PAIRS).any(axis=2)  # (faces, lines)


def compute_intersection_areas(first: Array, second: Array) -> Array:
    """Return the (n, m) intersection areas of (n, 4) and (m, 4) 2D boxes."""
    widths, heights = (
        np.minimum.outer(first[:, axis + 2], second[:, axis + 2])
        - np.maximum.outer(first[:, axis], second[:, axis])
        for axis in (0, 1)
    )
    return np.asarray(np.maximum(widths, 0) * np.maximum(heights, 0))


def compute_iou_2d(first: Array, second: Array) -> Array:
    """Return the (n, m) IoU of (n, 4) and (m, 4) 2D boxes.

    torchvision has this too, but `import la3d` and the dataset tools must not import torch.
    """
    intersections = compute_intersection_areas(first, second)
    unions = get_box_areas(first)[:, None] + get_box_areas(second) - intersections
    return np.asarray(intersections / unions.clip(min=MIN_UNION_AREA))


def _orthonormalize(rotations: Array) -> Array:
    """Rotations from label files are rounded."""
    left, _, right = np.linalg.svd(rotations)
    return np.asarray(left @ right)


def _compute_half_spaces(first: Box3D, second: Box3D) -> tuple[Array, Array]:
    """(pairs, 12, 3) normals and (pairs, 12) offsets. Inside, normal . point <= offset."""
    # Working in the first box's frame keeps the precision of boxes far from the origin.
    to_first = _orthonormalize(first.rotation).swapaxes(1, 2)
    axes = (PERTURBATION_ROTATION @ to_first @ _orthonormalize(second.rotation)).swapaxes(1, 2)
    center = to_first @ (second.center - first.center)[..., None]
    length_scales = np.minimum(first.extents, second.extents.max(axis=1)[:, None])
    center += (PERTURBATION_TRANSLATION * length_scales)[..., None]
    axes = np.concatenate([np.broadcast_to(np.eye(3), axes.shape), axes], axis=1)
    centers = np.concatenate([np.zeros_like(center), axes[:, 3:] @ center], axis=1)
    half_extents = np.hstack([first.extents, second.extents])[..., None] / 2
    normals = np.stack([axes, -axes], axis=2).reshape(-1, 12, 3)
    return normals, (half_extents + centers * (1, -1)).reshape(-1, 12)


def _compute_intersection_volumes(first: Box3D, second: Box3D) -> Array:
    """By Lasserre's recursion: a volume is a sum over faces, and a face's area one over edges."""
    normals, offsets = _compute_half_spaces(first, second)
    # Each pair of faces, a and b, meets in a line. The other faces clip that line to an edge.
    normal_a = normals[:, FACE_PAIRS[:, 0]]
    normal_b = normals[:, FACE_PAIRS[:, 1]]
    offset_a = offsets[:, FACE_PAIRS[:, 0]]
    offset_b = offsets[:, FACE_PAIRS[:, 1]]
    direction = np.cross(normal_a, normal_b)
    sine = np.linalg.norm(direction, axis=2)
    cosine = (normal_a * normal_b).sum(axis=2)
    direction /= sine[..., None]
    # Within each face's plane, from the projection of the origin to the line.
    distance_a = (offset_b - offset_a * cosine) / sine
    distance_b = offset_a * sine - distance_a * cosine
    point = normal_a * offset_a[..., None] + np.cross(direction, normal_a) * distance_a[..., None]

    slack = offsets[..., None] - normals @ point.swapaxes(1, 2)  # (pairs, faces, lines)
    slope = normals @ direction.swapaxes(1, 2)
    slope[slope == 0] = 1e-200
    limit = slack / slope
    end = np.where((slope > 0) & ~FACE_CONTAINS_LINE, limit, np.inf).min(axis=1)
    start = np.where((slope < 0) & ~FACE_CONTAINS_LINE, limit, -np.inf).max(axis=1)
    lengths = (end - start).clip(min=0)
    return np.asarray((lengths * (offset_a * distance_a + offset_b * distance_b)).sum(axis=1) / 6)


def compute_iou_3d(first: Box3D, second: Box3D) -> Array:
    """Return the (n,) IoU of two stacks of n boxes, pair by pair."""
    volumes = np.stack([first.dimensions.prod(axis=1), second.dimensions.prod(axis=1)])
    radius_sums = sum(np.linalg.norm(boxes.dimensions, axis=1) for boxes in (first, second)) / 2
    may_intersect = np.linalg.norm(second.center - first.center, axis=1) < radius_sums
    indices = np.flatnonzero(may_intersect & (volumes > 0).all(axis=0))
    intersections = np.zeros(len(may_intersect))
    for start in range(0, len(indices), PAIR_BATCH_SIZE):
        batch = indices[start : start + PAIR_BATCH_SIZE]
        intersections[batch] = _compute_intersection_volumes(first.take(batch), second.take(batch))
    intersections = intersections.clip(0, volumes.min(axis=0))
    return np.asarray(intersections / (volumes.sum(axis=0) - intersections).clip(min=1e-300))
