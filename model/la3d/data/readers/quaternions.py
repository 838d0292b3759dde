"""Validates the quaternions of label files and converts them to rotation matrices."""

import math

from pyquaternion import Quaternion

from la3d.utils.arrays import Array


def quaternion_to_rotation(w: float, x: float, y: float, z: float) -> Array:
    """Return the (3, 3) rotation matrix of a quaternion, which need not be normalized.

    Raises:
        ValueError: The norm is zero or not finite. pyquaternion would return zeros or NaN.
    """
    squared_norm = w * w + x * x + y * y + z * z
    if not 0 < squared_norm < math.inf:
        raise ValueError(
            f"the quaternion (w={w:g}, x={x:g}, y={y:g}, z={z:g}) must have a finite, non-zero norm"
        )
    # The copy is contiguous, and releases the 4x4 array of which `rotation_matrix` is a view.
    return Quaternion(w, x, y, z).rotation_matrix.copy()
