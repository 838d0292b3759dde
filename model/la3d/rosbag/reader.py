"""Reads a recorded camera: each image with its CameraInfo and its synchronized depth image."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from la3d.errors import BadCameraError, BadImageError, InputError
from la3d.ros_conversions.camera_frame import is_same_camera
from la3d.ros_conversions.geometry import Message, stamp_to_nanoseconds
from la3d.ros_conversions.synchronization import (
    MAX_ARRIVAL_GAP_S,
    MAX_DEPTH_SKEW_S,
    MessageTiming,
    find_matching_depth,
)
from la3d.rosbag.recording import Recording
from la3d.rosbag.topics import IMAGE_TYPES, INFO_TYPES, RAW_IMAGE_TYPES

MAX_FROZEN_S = 2.0  # for which a camera may repeat one stamp
WINDOW_NS = round(MAX_ARRIVAL_GAP_S * 1e9)


@dataclass(frozen=True, eq=False)
class RecordedFrame:
    """An image message, and the messages that are synchronized with it."""

    image: Message
    info: Message | None
    depth: Message | None


class _MessageWindow:
    """A topic's messages around a record time, since they may be recorded after their image."""

    def __init__(self, messages: Iterator[tuple[int, Message]]) -> None:
        self._unread_messages = messages
        self._window: deque[tuple[int, Message]] = deque()
        self._last_expired: dict[str, tuple[int, Message]] = {}

    def advance_to(self, time_ns: int) -> list[tuple[int, Message]]:
        """Return the messages within WINDOW_NS, the next, and each frame id's previous one."""
        while True:
            while self._window and self._window[0][0] < time_ns - WINDOW_NS:
                entry = self._window.popleft()
                self._last_expired[entry[1].header.frame_id] = entry
            is_full = self._window and self._window[-1][0] > time_ns + WINDOW_NS
            if is_full or (next_entry := next(self._unread_messages, None)) is None:
                return [*self._last_expired.values(), *self._window]
            self._window.append(next_entry)


@dataclass(frozen=True, kw_only=True)
class CameraTopics:
    """The normalized names of one camera's topics."""

    image: str
    info: str
    """Empty if the intrinsics are given."""
    depth: str
    """Empty if depth is not used."""


class CameraReader:
    """Synchronizes a camera's topics. A nonempty `frame_override` replaces the image's frame."""

    def __init__(self, recording: Recording, topics: CameraTopics, frame_override: str) -> None:
        self._recording = recording
        self._topics = topics
        self._frame_override = frame_override
        self._info_window = _MessageWindow(recording.read_valid_messages(topics.info, INFO_TYPES))
        self._depth_window = _MessageWindow(
            recording.read_valid_messages(topics.depth, RAW_IMAGE_TYPES)
        )

    def _select_info(self, image: Message, time_ns: int) -> Message:
        stamp_ns = stamp_to_nanoseconds(image.header.stamp)

        def rank_info(entry: tuple[int, Message]) -> tuple[bool, bool, bool, int]:
            info_time_ns, info = entry
            header = info.header
            return (
                is_same_camera(header.frame_id, image.header.frame_id, self._frame_override),
                stamp_ns != 0 and stamp_to_nanoseconds(header.stamp) == stamp_ns,
                info_time_ns <= time_ns,
                -abs(info_time_ns - time_ns),
            )

        if not (infos := self._info_window.advance_to(time_ns)):
            raise BadCameraError(f"no CameraInfo on {self._topics.info} is readable")
        return max(infos, key=rank_info)[1]

    def _select_depth(self, timing: MessageTiming, time_ns: int) -> Message:
        depths = (
            (MessageTiming(stamp_to_nanoseconds(depth.header.stamp), depth_time_ns / 1e9), depth)
            for depth_time_ns, depth in self._depth_window.advance_to(time_ns)
        )
        if (depth := find_matching_depth(timing, depths)) is None:
            criterion = (
                f"has a stamp within {MAX_DEPTH_SKEW_S * 1e3:g} ms of the image's"
                if timing.has_unique_stamp
                else "was recorded with the image, whose stamp is zero or repeated"
            )
            raise BadImageError(f"no depth image on {self._topics.depth} {criterion}")
        return depth

    def _assemble_frame(self, image: Message, timing: MessageTiming, time_ns: int) -> RecordedFrame:
        if isinstance(image, InputError):
            raise image
        if timing.frozen_s > MAX_FROZEN_S:
            raise BadImageError(
                f"the camera is frozen: it has repeated the stamp {timing.stamp_ns / 1e9:.3f} "
                f"for more than {MAX_FROZEN_S:g} s"
            )
        info = self._select_info(image, time_ns) if self._topics.info else None
        depth = self._select_depth(timing, time_ns) if self._topics.depth else None
        return RecordedFrame(image, info, depth)

    def read_frames(self, period_s: float) -> Iterator[tuple[int, RecordedFrame | InputError]]:
        """Yield record times in ns, at least `period_s` apart, each with its frame or error."""
        timing = MessageTiming(0, -float("inf"))
        due_time_ns = 0
        for time_ns, image in self._recording.read_messages(self._topics.image, IMAGE_TYPES):
            # Update for every image, so that the interval is the camera's and not `period_s`.
            stamp_ns = timing.stamp_ns
            if not isinstance(image, InputError):
                stamp_ns = stamp_to_nanoseconds(image.header.stamp)
            timing = timing.create_next(stamp_ns, time_ns / 1e9)
            if period_s and time_ns < due_time_ns:
                continue
            # 1% short of the period, to allow for jitter in the record times.
            due_time_ns = time_ns + round(0.99e9 * min(period_s, 1e12))
            try:
                yield time_ns, self._assemble_frame(image, timing, time_ns)
            except InputError as error:
                yield time_ns, error
