"""Conversions of points, poses and stamps."""

from typing import Any, Protocol

import numpy as np
from pyquaternion import Quaternion

from la3d.geometry.poses import BODY_IN_OPTICAL, Pose
from la3d.utils.arrays import Array

ROTATION_TOLERANCE = 0.01  # calibration files round their rectification matrices

Message = Any
"""A message of rclpy or of rosbags, whose fields are the same."""


class MessageFactory(Protocol):
    """Lets the conversions create the messages of either library."""

    def __call__(self, message_type: str, /, **fields: Any) -> Message:
        """Create a message of a type such as `std_msgs/Header`; other fields get defaults."""


def stamp_to_nanoseconds(stamp: Message) -> int:
    """Convert a builtin_interfaces/Time."""
    return int(stamp.sec) * 10**9 + int(stamp.nanosec)


def vector_to_array(vector: Message) -> Array:
    """Convert a Point or a Vector3 to a (3,) array."""
    return np.array([vector.x, vector.y, vector.z])


def create_point_message(
    create_message: MessageFactory, values: Array, message_type: str = "Point"
) -> Message:
    """Convert (3,) `values` to a `Point` or a `Vector3`."""
    x, y, z = map(float, values)
    return create_message(f"geometry_msgs/{message_type}", x=x, y=y, z=z)


def create_quaternion_message(create_message: MessageFactory, rotation: Array) -> Message:
    """Convert a (3, 3) `rotation` to a unit Quaternion."""
    w, x, y, z = Quaternion(matrix=rotation, atol=ROTATION_TOLERANCE).normalised.elements.tolist()
    return create_message("geometry_msgs/Quaternion", x=x, y=y, z=z, w=w)


def create_pose_message(create_message: MessageFactory, pose: Pose) -> Message:
    """Convert `pose` to a geometry_msgs/Pose."""
    position = create_point_message(create_message, pose.position)
    orientation = create_quaternion_message(create_message, pose.rotation)
    return create_message("geometry_msgs/Pose", position=position, orientation=orientation)


def message_to_pose(position: Message, orientation: Message) -> Pose:
    """Convert a Point or Vector3 and a Quaternion. Raise ValueError if that is no rotation."""
    quaternion = Quaternion(orientation.w, orientation.x, orientation.y, orientation.z)
    if not 0 < quaternion.norm < np.inf:
        raise ValueError(f"the quaternion {quaternion.elements.tolist()} is zero or not finite")
    return Pose(quaternion.rotation_matrix, vector_to_array(position))


def create_view_transform(
    create_message: MessageFactory, optical_header: Message, child_frame_id: str
) -> Message:
    """Create the TransformStamped of a frame at the camera with z up, for viewers such as RViz."""
    rotation = create_quaternion_message(create_message, BODY_IN_OPTICAL.rotation)
    return create_message(
        "geometry_msgs/TransformStamped",
        header=optical_header,
        child_frame_id=child_frame_id,
        transform=create_message("geometry_msgs/Transform", rotation=rotation),
    )
