"""Resolves a clicked 3D point to a frame and a pixel."""

from contextlib import suppress
from dataclasses import dataclass

from geometry_msgs.msg import PointStamped
from vision_msgs.msg import Point2D

from la3d.errors import InvalidQueryError
from la3d.ros_conversions.camera_frame import CameraFrame
from la3d.ros_conversions.camera_info import PosedCamera
from la3d.ros_conversions.geometry import stamp_to_nanoseconds, vector_to_array
from la3d_ros.camera.frame_messages import FrameMessages
from la3d_ros.rviz.image_cloud import POINT_SPACING_M, DisplayedFrame
from la3d_ros.transforms import NoTransformError, TransformProvider

MAX_PLANE_DISTANCE_M = 4 * POINT_SPACING_M  # RViz reports a point slightly in front of the cloud


@dataclass(frozen=True, eq=False)
class Click:
    """A point from RViz's Publish Point tool, and the image clouds that it may lie on."""

    point: PointStamped
    displayed_frames: tuple[DisplayedFrame, ...]

    def find_clicked_frame(self, transforms: TransformProvider) -> FrameMessages | None:
        """Return the last frame before the click whose cloud contains the point, if any."""
        header = self.point.header
        click_time_ns = stamp_to_nanoseconds(header.stamp)
        earlier = [frame for frame in self.displayed_frames if frame.time_ns <= click_time_ns]
        for frame in reversed(earlier or self.displayed_frames):
            with suppress(NoTransformError):  # then RViz could not draw the cloud either
                header_pose = transforms.lookup_pose(frame.header, header.frame_id, timeout_s=0)
                camera_pose = header_pose @ frame.camera_pose
                depth_m = camera_pose.inverse().apply(vector_to_array(self.point.point))[2]
                if abs(depth_m - frame.distance_m) < MAX_PLANE_DISTANCE_M:
                    return frame.messages
        return None

    def project_to_pixel(self, frame: CameraFrame, transforms: TransformProvider) -> Point2D:
        """Return the pixel of `frame` that shows the point.

        Raises:
            InvalidQueryError: TF cannot transform the point, or it is behind the camera.
        """
        try:
            header_pose = transforms.lookup_pose(frame.header, self.point.header.frame_id)
        except NoTransformError as error:
            raise InvalidQueryError(f"cannot transform the clicked point: {error}") from error
        point = header_pose.inverse().apply(vector_to_array(self.point.point))
        camera = PosedCamera(frame.sensor_frame.camera, frame.sensor_frame.camera_pose)
        pixel = camera.project_point(point)
        if pixel is None:
            raise InvalidQueryError("the clicked point is not in front of the camera")
        return Point2D(x=pixel[0], y=pixel[1])
