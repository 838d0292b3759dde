"""Looks up poses in TF, and broadcasts RViz's default Fixed Frame."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import yaml
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.time import Time
from std_msgs.msg import Header

from la3d.errors import InputError
from la3d.geometry.poses import Pose
from la3d.ros_conversions.geometry import create_view_transform, message_to_pose
from la3d_ros.conversions import create_message

HAS_TF = find_spec("tf2_ros") is not None  # the ROS wheels on PyPI lack it
if HAS_TF:
    import tf2_ros

TF_CACHE_TIME_S = 60  # a request may stay in the queue for long
LOOKUP_TIMEOUT_S = 0.2  # for a transform that lags behind its image


class NoTransformError(InputError):
    """TF does not connect two frames at the requested time."""


class TransformProvider:
    """A TF listener that starts on demand, since `/tf` costs much CPU time on a busy robot.

    The executor thread owns it. Any thread may call the `lookup_` methods, which read one
    swapped reference to the thread-safe TF buffer.

    Attributes:
        view_frame_id: The frame that `broadcast_view_frame` attaches to the camera.
    """

    def __init__(self, node: Node) -> None:
        self.view_frame_id = f"{node.get_fully_qualified_name().lstrip('/')}_view"
        self._node = node
        self._listener: Any = None
        self._broadcaster: Any = None
        self._view_parent_id = ""

    def start_listening(self) -> None:
        """Subscribe to TF, unless that is done already or tf2_ros is not installed."""
        if HAS_TF and not self._listener:
            self._listener = self._create_listener()

    def reset_buffer(self) -> None:
        """Discard all transforms. After time jumps back, TF would drop new ones as too old."""
        if self._listener:
            self._listener.unregister()
            self._listener = self._create_listener()

    def lookup_pose(
        self, header: Header, parent_frame_id: str, timeout_s: float = LOOKUP_TIMEOUT_S
    ) -> Pose:
        """Return the pose of `header.frame_id` in `parent_frame_id` at `header.stamp`.

        Raises:
            NoTransformError: The transform did not become available within `timeout_s`.
        """
        parent = parent_frame_id.lstrip("/")
        child = header.frame_id.lstrip("/")
        if parent == child:
            return Pose()
        message = f"TF has no pose of {child[:80]!r} in {parent[:80]!r}"
        listener = self._listener
        if not listener:
            raise NoTransformError(message if HAS_TF else f"{message}: tf2_ros is not installed")
        try:
            transform = listener.buffer.lookup_transform(
                parent, child, Time.from_msg(header.stamp), Duration(seconds=timeout_s)
            ).transform
        except (tf2_ros.TransformException, ValueError) as error:
            raise NoTransformError(f"{message}: {str(error)[:200]}") from error
        return message_to_pose(transform.translation, transform.rotation)

    def lookup_neighbors(self, frame_id: str) -> list[Pose]:
        """Return the latest pose, in `frame_id`, of each frame that TF connects to it."""
        listener = self._listener
        if not listener:
            return []
        tree = yaml.load(listener.buffer.all_frames_as_yaml(), yaml.BaseLoader)
        neighbor_ids = {name for child in tree for name in (child, tree[child]["parent"])}
        poses = []
        for neighbor_id in neighbor_ids:
            with suppress(NoTransformError):
                poses.append(self.lookup_pose(Header(frame_id=neighbor_id), frame_id, timeout_s=0))
        return poses

    def broadcast_view_frame(self, optical_frame_id: str) -> None:
        """Attach the view frame to `optical_frame_id`, so that RViz works without any other TF."""
        if not HAS_TF or not optical_frame_id or optical_frame_id == self._view_parent_id:
            return
        if self._broadcaster:  # a broadcaster never replaces a child frame that it has sent
            self._node.destroy_publisher(self._broadcaster.pub_tf)
        self._broadcaster = tf2_ros.StaticTransformBroadcaster(self._node)
        header = Header(frame_id=optical_frame_id)
        transform = create_view_transform(create_message, header, self.view_frame_id)
        self._broadcaster.sendTransform(transform)
        self._view_parent_id = optical_frame_id

    def _create_listener(self) -> Any:
        buffer = tf2_ros.Buffer(Duration(seconds=TF_CACHE_TIME_S))
        return tf2_ros.TransformListener(buffer, self._node)
