"""An example client: locates an object, and prints a goal pose 0.5 m in front of it."""

import sys

import numpy as np
from geometry_msgs.msg import PoseStamped
from rclpy.utilities import remove_ros_args

from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.poses import Pose
from la3d.ros_conversions.detections import result_to_detections
from la3d.ros_conversions.geometry import create_pose_message
from la3d.utils.text import escape_control_characters
from la3d_ros.conversions import create_message
from la3d_ros.examples.action_client import open_locate_client

STANDOFF_M = 0.5
MIN_DISTANCE_M = 1e-3


def compute_approach_pose(box: Box3D) -> Pose:
    """Return a pose that faces `box`, between it and the camera, at the height of its base.

    The pose's x axis is forward and its z axis is up. If the object is nearer than STANDOFF_M,
    the pose is below the camera, and never behind it.
    """
    up = -box.rotation[:, 1]
    forward = box.center - (box.center @ up) * up
    distance_m = np.linalg.norm(forward)
    if distance_m < MIN_DISTANCE_M:  # directly below the camera, so any heading faces it
        forward = np.cross(up, (1, 0, 0))
    forward /= np.linalg.norm(forward)
    half_depth_m = np.abs(forward @ box.rotation) @ box.extents / 2
    offset_m = min(half_depth_m + STANDOFF_M, distance_m)
    position = box.center - offset_m * forward - box.dimensions[1] / 2 * up
    return Pose(np.column_stack([forward, np.cross(up, forward), up]), position)


def main() -> None:
    """Print the approach pose of the best match for the phrase on the command line."""
    phrase = " ".join(remove_ros_args(sys.argv)[1:])
    with open_locate_client("la3d_approach") as client:
        try:
            result = client.locate_phrases([phrase])
        except ConnectionError as error:
            sys.exit(f"error: {error}")
    if not result.detections:
        sys.exit(f"error: {escape_control_characters(result.message) or 'nothing was detected'}")
    best = max(result_to_detections(result), key=lambda detection: detection.score)
    pose = create_pose_message(create_message, compute_approach_pose(best.box))
    print(PoseStamped(header=result.header, pose=pose))


if __name__ == "__main__":
    main()
