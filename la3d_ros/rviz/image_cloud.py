"""Displays the camera image in RViz's 3D view, as a target for the Publish Point tool.

It is a point cloud because RViz leaks a texture each time that a textured marker changes.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import PointCloud2, PointField
from std_msgs.msg import Header

from la3d.core.frame import Frame
from la3d.geometry.poses import Pose
from la3d.ros_conversions.camera_frame import CameraFrame
from la3d_ros.camera.frame_messages import FrameMessages
from la3d_ros.conversions import create_message
from la3d_ros.transforms import TransformProvider

LONG_SIDE_POINT_COUNT = 320
POINT_SPACING_M = 0.004
MAX_DISPLAYED_FRAMES = 8
POINT_STEP_BYTES = 16
POINT_FIELDS = [
    PointField(name=name, offset=4 * index, datatype=PointField.FLOAT32, count=1)
    for index, name in enumerate(("x", "y", "z", "rgb"))
]


@dataclass(frozen=True, kw_only=True, eq=False)
class DisplayedFrame:
    """A frame that was published as a cloud."""

    messages: FrameMessages
    header: Header
    camera_pose: Pose
    """In the header's frame."""
    distance_m: float
    """From the camera to the cloud's plane."""
    time_ns: int
    """When it was published, on the node's clock."""


def create_image_cloud(camera_frame: CameraFrame) -> tuple[PointCloud2, float]:
    """Return the undistorted image as a planar cloud, and the plane's distance in meters."""
    sensor_frame = camera_frame.sensor_frame
    frame = Frame.from_image(sensor_frame.image, sensor_frame.camera, None)
    camera = frame.camera
    scale = LONG_SIDE_POINT_COUNT / max(frame.image.shape)
    resized = cv2.resize(frame.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    pixels = (np.indices(resized.shape[:2])[::-1].reshape(2, -1).T + 0.5) / scale
    distance_m = POINT_SPACING_M * scale * min(camera.fx, camera.fy)
    points = np.empty((len(pixels), 4), "<f4")
    points[:, :3] = sensor_frame.camera_pose.apply(camera.unproject_pixels(pixels) * distance_m)
    points.view(np.uint8)[:, 12:] = cv2.cvtColor(resized, cv2.COLOR_RGB2BGRA).reshape(-1, 4)
    cloud = create_message(
        "sensor_msgs/PointCloud2",
        header=camera_frame.header,
        height=1,
        width=len(points),
        fields=POINT_FIELDS,
        point_step=POINT_STEP_BYTES,
        row_step=points.nbytes,
        data=points.tobytes(),
        is_dense=True,
    )
    return cloud, distance_m


class ImageCloudPublisher:
    """Publishes `~/picture`. The executor thread owns it.

    Attributes:
        displayed_frames: The latest published frames, oldest first.
    """

    def __init__(self, node: Node, transforms: TransformProvider) -> None:
        self.displayed_frames: tuple[DisplayedFrame, ...] = ()
        self._publisher = node.create_publisher(PointCloud2, "~/picture", 1)
        self._clock = node.get_clock()
        self._transforms = transforms

    @property
    def has_subscribers(self) -> bool:
        """Whether anything subscribes to the cloud."""
        return bool(self._publisher.get_subscription_count())

    def is_displayed(self, messages: FrameMessages) -> bool:
        """Return whether the last published cloud shows the image of `messages`."""
        frames = self.displayed_frames
        return bool(frames) and frames[-1].messages.image is messages.image

    def publish_frame(self, messages: FrameMessages) -> str:
        """Publish the cloud of `messages` and return its frame id. Raise InputError if unusable."""
        frame = replace(messages, depth=None).convert_to_frame(self._transforms.lookup_neighbors)
        cloud, distance_m = create_image_cloud(frame)
        displayed_frame = DisplayedFrame(
            messages=messages,
            header=frame.header,
            camera_pose=frame.sensor_frame.camera_pose,
            distance_m=distance_m,
            time_ns=self._clock.now().nanoseconds,
        )
        self.displayed_frames = (*self.displayed_frames, displayed_frame)[-MAX_DISPLAYED_FRAMES:]
        self._publisher.publish(cloud)
        self._transforms.broadcast_view_frame(frame.header.frame_id)
        return str(frame.header.frame_id)

    def clear_frames(self) -> None:
        """Drop the displayed frames, so that later clicks do not refer to them."""
        self.displayed_frames = ()
