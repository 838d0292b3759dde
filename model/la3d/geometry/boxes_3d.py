"""Oriented 3D boxes in Omni3D's convention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from la3d.utils.arrays import Array

CORNER_SIGNS = np.array(
    [[-1, -1, -1], [1, -1, -1], [1, 1, -1], [-1, 1, -1],
     [-1, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]]
)  # fmt: skip
EDGES = np.array(
    [[0, 1], [1, 2], [2, 3], [3, 0], [4, 5], [5, 6], [6, 7], [7, 4], [0, 4], [1, 5], [2, 6], [3, 7]]
)
NEAR_PLANE_M = 0.02
# Columns: REP 103's front, left and up, in Omni3D's front, down and left.
REP_103_AXES = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


@dataclass(frozen=True, eq=False)
class Box3D:
    """A box whose local x points to the object's front, y down and z to its left.

    A stack, as `stack` creates it, holds several boxes, with a leading axis on every array.
    """

    center: Array
    """(3,) metres."""
    dimensions: Array
    """(3,) width, height and length: the extents on local z, y and x."""
    rotation: Array
    """(3, 3), from the box's frame to the frame that `center` is in."""

    @classmethod
    def stack(cls, boxes: Sequence["Box3D"]) -> "Box3D":
        """Combine `boxes` into one stack."""
        return cls(
            np.reshape([box.center for box in boxes], (-1, 3)),
            np.reshape([box.dimensions for box in boxes], (-1, 3)),
            np.reshape([box.rotation for box in boxes], (-1, 3, 3)),
        )

    def take(self, index: Any) -> "Box3D":
        """Index a stack's leading axis, as NumPy would."""
        return Box3D(self.center[index], self.dimensions[index], self.rotation[index])

    @property
    def extents(self) -> Array:
        """(3,) sizes along local x, y and z, in metres."""
        return self.dimensions[..., ::-1]

    @property
    def volume(self) -> float:
        """In cubic metres."""
        return float(self.dimensions.prod())

    def map_unit_points(self, unit_points: Array) -> Array:
        """Map (n, 3) points of the centered unit cube into this box."""
        rotated = (unit_points * self.extents[..., None, :]) @ self.rotation.swapaxes(-1, -2)
        return rotated + self.center[..., None, :]

    def intersect_rays(self, rays: Array) -> tuple[Array, Array]:
        """Return the (n,) multiples of (n, 3) `rays` from the origin at which they enter and exit.

        For a ray that misses the box, the exit precedes the entry.
        """
        directions = rays @ self.rotation
        directions = np.where(directions == 0, 1e-12, directions)
        centers = self.center[..., None, :] @ self.rotation / directions
        half_extents = np.abs(self.extents[..., None, :] / 2 / directions)
        return (centers - half_extents).max(axis=-1), (centers + half_extents).min(axis=-1)

    def corners(self) -> Array:
        """Return the (8, 3) corners, in Omni3D's order."""
        return self.map_unit_points(CORNER_SIGNS / 2)

    def transform(self, rotation: Array, translation: Array) -> "Box3D":
        """Apply the (3, 3) `rotation`, and then the (3,) `translation` in metres."""
        center = rotation @ self.center + translation
        return Box3D(center, self.dimensions, rotation @ self.rotation)

    def align_to_gravity(self, down: Array) -> "Box3D":
        """Apply the smallest rotation that makes one face normal to the (3,) direction `down`."""
        cosines = down @ self.rotation
        axis = int(np.abs(cosines).argmax())
        correction, _ = Rotation.align_vectors(
            down, np.sign(cosines[axis]) * self.rotation[:, axis]
        )
        return Box3D(self.center, self.dimensions, correction.as_matrix() @ self.rotation)

    def clip_edges_to_near_plane(self) -> Array:
        """Return the (n, 2, 3) end points of the parts of the edges in front of the camera."""
        edges = self.corners()[EDGES]
        edges = edges[edges[..., 2].max(axis=1) > NEAR_PLANE_M]
        for end in (0, 1):
            is_behind = edges[:, end, 2] < NEAR_PLANE_M
            start = edges[is_behind, end]
            step = edges[is_behind, 1 - end] - start
            edges[is_behind, end] = start + step * (NEAR_PLANE_M - start[:, 2:]) / step[:, 2:]
        return edges
