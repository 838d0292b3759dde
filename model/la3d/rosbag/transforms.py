"""Looks up the poses between a recording's frames in its /tf_static."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property

from la3d.geometry.poses import Pose
from la3d.ros_conversions.geometry import message_to_pose
from la3d.rosbag.recording import TF_TYPE, Recording

STATIC_TF_TOPIC = "/tf_static"


class StaticTransforms:
    """The static transform tree, which is read on the first lookup."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @cached_property
    def _adjacent_poses(self) -> dict[str, dict[str, Pose]]:
        """For each frame, the poses in it of its parent and children."""
        transforms = {
            stamped.child_frame_id: (stamped.header.frame_id, stamped.transform)
            for _, message in self._recording.read_valid_messages(STATIC_TF_TOPIC, [TF_TYPE])
            for stamped in message.transforms
        }
        poses: dict[str, dict[str, Pose]] = defaultdict(dict)
        for child, (parent, transform) in transforms.items():
            with suppress(ValueError):  # a zero quaternion, which tf2 ignores too
                pose = message_to_pose(transform.translation, transform.rotation)
                poses[parent][child] = pose
                poses[child][parent] = pose.inverse()
        return poses

    def lookup_neighbors(self, frame_id: str) -> list[Pose]:
        """Return the poses in `frame_id` of all other frames that are rigidly attached to it."""
        root = frame_id.lstrip("/")
        poses = {root: Pose()}
        pending = [root]
        while pending:
            frame = pending.pop()
            for neighbor, pose in self._adjacent_poses[frame].items():
                if neighbor not in poses:
                    poses[neighbor] = poses[frame] @ pose
                    pending.append(neighbor)
        return [pose for frame, pose in poses.items() if frame != root]
