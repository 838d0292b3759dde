"""Decides which frame the header of a stereo pair's second camera names.

By REP 104 both cameras use the first one's frame, and P holds the baseline. RealSense, ZED and
depthai drivers give the second camera its own frame, and still set the baseline in P.
"""

import re
from collections.abc import Iterable

import numpy as np

from la3d.geometry.poses import Pose
from la3d.utils.arrays import Array

STEREO_FRAMES = ("auto", "shared", "own")
POSITION_TOLERANCE = 0.2  # fraction of the baseline; a URDF has the nominal value
ROTATION_TOLERANCE = 0.05  # for each element of the rotation matrix
# `zed_right_camera_optical_frame`, but not `right_wrist_stereo_optical_frame`.
SIDE_PATTERN = re.compile(r"(?:^|[_/])(left|right)(?:_(?:camera|cam|ir|optical|frame|link))*$")
NEXT_CAMERA_NAMES = {"left": "right", "0": "1", "1": "2"}


def is_stereo_partner(first_frame: str, second_frame: str) -> bool:
    """Whether the names are those of a pair, such as `infra1_optical` and `infra2_optical`."""
    return any(
        first_frame[: match.start()] + NEXT_CAMERA_NAMES[match[0]] + first_frame[match.end() :]
        == second_frame
        for match in re.finditer("|".join(NEXT_CAMERA_NAMES), first_frame)
    )


def is_own_frame(frame_id: str, baseline: Array, neighbor_poses: Iterable[Pose]) -> bool:
    """Whether `frame_id` is at the second camera itself, rather than at the first.

    `baseline` is (3,) metres from the first camera to the second. `neighbor_poses` are the poses
    of the other TF frames in `frame_id`. Where they do not decide, the frame's name does.
    """
    positions = [
        pose.position
        for pose in neighbor_poses
        if np.allclose(pose.rotation, np.eye(3), atol=ROTATION_TOLERANCE)
    ]
    tolerance = POSITION_TOLERANCE * np.linalg.norm(baseline)
    has_first = any(np.linalg.norm(position + baseline) < tolerance for position in positions)
    has_second = any(np.linalg.norm(position - baseline) < tolerance for position in positions)
    if has_first != has_second:
        return has_first
    side = SIDE_PATTERN.search(frame_id.lower())
    return side is not None and side[1] == ("right" if baseline[0] > 0 else "left")
