"""Rigid transforms between frames."""

from dataclasses import dataclass, field

import numpy as np

from la3d.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class Pose:
    """Maps points of a child frame to its parent frame: a (3, 3) rotation, and metres."""

    rotation: Array = field(default_factory=lambda: np.eye(3))
    position: Array = field(default_factory=lambda: np.zeros(3))

    def apply(self, points: Array) -> Array:
        """Transform (..., 3) `points` to the parent frame."""
        return points @ self.rotation.T + self.position

    def inverse(self) -> "Pose":
        """Return the parent frame's pose in the child frame."""
        return Pose(self.rotation.T, -self.position @ self.rotation)

    def __matmul__(self, inner: "Pose") -> "Pose":
        return Pose(self.rotation @ inner.rotation, self.apply(inner.position))


BODY_IN_OPTICAL = Pose(np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]))
"""A frame at the camera with REP 103's axes (forward, left, up), in the optical frame."""
