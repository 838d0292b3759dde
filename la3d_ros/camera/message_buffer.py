"""Buffers a topic's latest messages in serialized form, so that unused ones cost no conversion."""

import math
import struct
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from rclpy.serialization import deserialize_message

from la3d.ros_conversions.geometry import Message
from la3d.ros_conversions.synchronization import MessageTiming

MAX_MESSAGE_COUNT = 150
MAX_BUFFER_BYTES = 256 * 2**20
MIN_TIME_JUMP_NS = 500_000_000  # a smaller step back is only reordering
# Byte offsets in a CDR-serialized message that begins with a Header.
STAMP_OFFSET = 4
FRAME_ID_LENGTH_OFFSET = 12
FRAME_ID_OFFSET = 16


def _unpack_cdr(struct_format: str, data: bytes, offset: int) -> tuple[int, ...]:
    byte_order = "<" if data[1] & 1 else ">"
    return struct.unpack_from(byte_order + struct_format, data, offset)


def parse_stamp_ns(data: bytes) -> int:
    """Return the header stamp of the serialized message `data`, in nanoseconds."""
    seconds, nanoseconds = _unpack_cdr("iI", data, STAMP_OFFSET)
    return seconds * 10**9 + nanoseconds


@dataclass(frozen=True, eq=False)
class SerializedMessage:
    """A message with a Header, as it was received."""

    message_type: type
    data: bytes
    timing: MessageTiming

    @cached_property
    def frame_id(self) -> str:
        """The header's frame id."""
        [length] = _unpack_cdr("I", self.data, FRAME_ID_LENGTH_OFFSET)  # includes the final NUL
        return self.data[FRAME_ID_OFFSET : FRAME_ID_OFFSET + length - 1].decode(errors="replace")

    def deserialize(self) -> Message:
        """Return a new message, which the caller may modify."""
        return deserialize_message(self.data, self.message_type)


class MessageBuffer:
    """A topic's latest messages, limited in count and in bytes.

    The receiver thread owns it while a subscription feeds it. Any thread may read the
    attributes, which are swapped references to immutable values.

    Attributes:
        messages: Oldest first.
        jump_time_s: The arrival time of the last message whose stamp jumped back. It is set
            before that message appears in `messages`.
    """

    def __init__(
        self,
        *,
        clear_on_jump_back: bool = False,
        on_jump_back: Callable[[], None] | None = None,
        on_message: Callable[[], None] | None = None,
    ) -> None:
        """Both callbacks run on the receiver thread."""
        self.messages: tuple[SerializedMessage, ...] = ()
        self.jump_time_s = -math.inf
        self._clear_on_jump_back = clear_on_jump_back
        self._on_jump_back = on_jump_back
        self._on_message = on_message

    def append(self, message: SerializedMessage) -> None:
        """Add `message`, and drop the oldest ones that exceed a limit."""
        previous = self.messages
        if previous and message.timing.stamp_ns < previous[-1].timing.stamp_ns - MIN_TIME_JUMP_NS:
            self.jump_time_s = message.timing.arrival_s
            if self._clear_on_jump_back:
                previous = ()
            if self._on_jump_back:
                self._on_jump_back()
        newest_first = (message, *reversed(previous))[:MAX_MESSAGE_COUNT]
        cumulative_bytes = list(accumulate(len(item.data) for item in newest_first))
        message_count = max(1, bisect_right(cumulative_bytes, MAX_BUFFER_BYTES))
        self.messages = newest_first[:message_count][::-1]
        if self._on_message:
            self._on_message()

    def clear(self) -> None:
        """Drop all messages. Call it only while no subscription feeds the buffer."""
        self.messages = ()

    def compute_rate_and_loss(self) -> tuple[float, float]:
        """Return the arrival rate in Hz, and the fraction lost according to gaps in the stamps."""
        messages = self.messages
        gaps_ns = np.diff([message.timing.stamp_ns for message in messages])
        if not len(gaps_ns) or gaps_ns.min() <= 0:
            return 0, 0
        sent_count = (gaps_ns / np.quantile(gaps_ns, 0.2)).round().clip(min=1).sum()
        duration_s = max(messages[-1].timing.arrival_s - messages[0].timing.arrival_s, 1e-3)
        return len(gaps_ns) / duration_s, float(1 - len(gaps_ns) / sent_count)
