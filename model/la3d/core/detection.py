"""The result type: one located object."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from la3d.geometry.boxes_2d import get_box_sizes
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.poses import Pose
from la3d.utils.arrays import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Detection:
    """One located object."""

    label: str
    score: float
    """From 0 to 1: the confidence of the match, reduced where the range is uncertain."""
    box_2d: Array
    """x1 y1 x2 y2, in the pixels of the image as it was given."""
    box: Box3D
    """In the camera's optical frame."""
    covariance: Array
    """(6, 6): of the center in metres, then of rotations about the camera's axes in radians."""
    measured: bool
    """Whether a depth image contributed to the range."""
    prompt: int
    """An index into the query's phrases, then its clicks, then its boxes."""
    id: str = ""
    """The same for one object in each frame where it is tracked; else that of its BoxPrompt."""

    @property
    def range(self) -> float:
        """The distance from the frame's origin to the box's center, in metres."""
        return float(np.linalg.norm(self.box.center))

    def transform(self, pose: Pose) -> "Detection":
        """Return it in the parent frame of `pose`, covariance included."""
        jacobian = np.kron(np.eye(2), pose.rotation)
        box = self.box.transform(pose.rotation, pose.position)
        return replace(self, box=box, covariance=jacobian @ self.covariance @ jacobian.T)

    def to_json(self) -> dict[str, Any]:
        """Return a JSON-serializable dictionary with Omni3D's field names."""
        numbers: dict[str, Any] = {
            "score": self.score,
            "bbox": [*self.box_2d[:2], *get_box_sizes(self.box_2d)],
            "center_cam": self.box.center,
            "dimensions": self.box.dimensions,
            "R_cam": self.box.rotation,
        }
        return {"label": self.label} | {k: np.round(v, 6).tolist() for k, v in numbers.items()}


def sort_by_range(detections: Iterable[Detection], pose: Pose | None = None) -> list[Detection]:
    """Sort by range: from their frame's origin, or from that of the frame that `pose` maps to."""
    origin = pose.inverse().position if pose else 0
    return sorted(detections, key=lambda each: float(np.linalg.norm(each.box.center - origin)))
