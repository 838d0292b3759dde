"""Rotation matrices, to and from angles in radians."""

import numpy as np

from la3d.utils.arrays import Array


def rotation_about_axis(axis: int, angle: float) -> Array:
    """Return the (3, 3) right-handed rotation by `angle` about x (0), y (1) or z (2)."""
    first = (axis + 1) % 3
    second = (axis + 2) % 3
    rotation = np.eye(3)
    rotation[first, first] = rotation[second, second] = np.cos(angle)
    rotation[second, first] = np.sin(angle)
    rotation[first, second] = -rotation[second, first]
    return rotation


def rotation_to_euler_angles(rotations: Array) -> Array:
    """Return (..., 3) angles a, b, c of (..., 3, 3) R = Rz(a) Ry(b) Rx(c). At gimbal lock c = 0."""
    (xx, xy, _), (yx, yy, _), (zx, zy, zz) = np.moveaxis(rotations, (-2, -1), (0, 1))
    cos_b = np.hypot(xx, yx)
    is_gimbal_locked = cos_b < 1e-3
    a = np.where(is_gimbal_locked, np.arctan2(-xy, yy), np.arctan2(yx, xx))
    b = np.arctan2(-zx, cos_b)
    c = np.where(is_gimbal_locked, 0, np.arctan2(zy, zz))
    return np.stack([a, b, c], axis=-1)


def euler_angles_to_rotation(angles: Array) -> Array:
    """Return the (3, 3) rotation Rz(a) Ry(b) Rx(c) of `angles` a, b, c."""
    a, b, c = angles
    return rotation_about_axis(2, a) @ rotation_about_axis(1, b) @ rotation_about_axis(0, c)


def compute_heading(rotation: Array) -> float:
    """Return the angle of the rotation about y that is nearest to the (3, 3) `rotation`."""
    return float(np.arctan2(rotation[0, 2] - rotation[2, 0], rotation[0, 0] + rotation[2, 2]))


def rotation_to_ray(ray: Array) -> Array:
    """Return the (3, 3) rotation, without roll, that maps the optical axis onto the (3,) `ray`."""
    azimuth = np.arctan2(ray[0], ray[2])
    elevation = np.arctan2(-ray[1], np.hypot(ray[0], ray[2]))
    return rotation_about_axis(1, azimuth) @ rotation_about_axis(0, elevation)
