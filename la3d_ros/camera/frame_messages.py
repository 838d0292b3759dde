"""The unconverted messages of one camera frame, and the choice of its calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

from la3d.errors import BadCameraError
from la3d.ros_conversions.camera_frame import (
    CameraFrame,
    CameraOptions,
    NeighborLookup,
    is_same_camera,
)
from la3d.ros_conversions.camera_info import CALIBRATION_HINT
from la3d.ros_conversions.geometry import Message, stamp_to_nanoseconds
from la3d_ros.camera.message_buffer import SerializedMessage

CALIBRATION_WINDOW_S = 2.0  # calibrations that differ within it belong to different cameras


@dataclass(frozen=True, eq=False)
class CameraInfoHistory:
    """A snapshot of the CameraInfo topic."""

    topic: str
    messages: tuple[SerializedMessage, ...]
    publisher_count: int

    def select_camera_info(self, image_header: Message, frame_override: str) -> Message:
        """Return the CameraInfo for an image. `frame_override` is the `frame_id` parameter.

        Raises:
            BadCameraError: There is none, or several publishers contradict each other.
        """
        if not self.messages:
            raise BadCameraError(f"no CameraInfo has arrived on {self.topic}; {CALIBRATION_HINT}")
        matches = [
            info
            for info in self.messages
            if is_same_camera(info.frame_id, image_header.frame_id, frame_override)
        ]
        if matches and self.publisher_count > 1:
            return self._select_by_stamp(matches, stamp_to_nanoseconds(image_header.stamp))
        return (matches or self.messages)[-1].deserialize()

    def _select_by_stamp(self, infos: Sequence[SerializedMessage], stamp_ns: int) -> Message:
        """Cameras that use one topic may use one frame id too, so that only stamps differ."""
        candidates = [info for info in infos if stamp_ns and info.timing.stamp_ns == stamp_ns]
        if not candidates:
            window_start_s = infos[-1].timing.arrival_s - CALIBRATION_WINDOW_S
            candidates = [info for info in infos if info.timing.arrival_s > window_start_s]
        messages = [info.deserialize() for info in candidates]
        if len({(info.width, info.height, *info.k) for info in messages}) > 1:
            raise BadCameraError(
                f"several publishers send different calibrations on {self.topic}; "
                "give each camera its own topics"
            )
        return messages[-1]


@dataclass(frozen=True, eq=False)
class FrameMessages:
    """The messages of one frame. Any thread may convert them."""

    image: SerializedMessage | Message
    calibration: CameraInfoHistory | Message | tuple[float, ...]
    """The topic's history, one CameraInfo, or fx, fy, cx, cy."""
    options: CameraOptions
    depth: SerializedMessage | None = None

    def convert_to_frame(self, lookup_neighbors: NeighborLookup) -> CameraFrame:
        """Deserialize and decode the messages. Raise InputError if they cannot be used."""
        depth = self.depth.deserialize() if self.depth else None
        image = self.image
        if isinstance(image, SerializedMessage):
            image = image.deserialize()
        calibration = self.calibration
        if isinstance(calibration, CameraInfoHistory):
            calibration = calibration.select_camera_info(image.header, self.options.frame_id)
        return CameraFrame.from_messages(image, calibration, self.options, depth, lookup_neighbors)
