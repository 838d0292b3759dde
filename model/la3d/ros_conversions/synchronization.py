"""Pairs an image with the depth image that was captured with it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

MAX_DEPTH_SKEW_S = 0.02  # a little over half a frame at 30 Hz
MAX_ARRIVAL_GAP_S = 1.0

Depth = TypeVar("Depth")


@dataclass(frozen=True)
class MessageTiming:
    """When a message was stamped and received. Arrival times share any one clock."""

    stamp_ns: int
    arrival_s: float
    interval_s: float = float("inf")
    """Since the arrival of the topic's previous message."""
    frozen_s: float = 0.0
    """For how long the topic has repeated this non-zero stamp."""

    @property
    def has_unique_stamp(self) -> bool:
        """Whether the stamp is neither zero nor a repeat."""
        return self.stamp_ns != 0 and self.frozen_s == 0

    def create_next(self, stamp_ns: int, arrival_s: float) -> "MessageTiming":
        """Return the timing of the topic's next message."""
        interval_s = arrival_s - self.arrival_s
        is_repeat = stamp_ns != 0 and stamp_ns == self.stamp_ns
        frozen_s = self.frozen_s + interval_s if is_repeat else 0.0
        return MessageTiming(stamp_ns, arrival_s, interval_s, frozen_s)


def find_matching_depth(
    image: MessageTiming, depths: Iterable[tuple[MessageTiming, Depth]]
) -> Depth | None:
    """Return the depth image nearest in stamp, then in arrival, or None if none is near.

    A zero or repeated stamp identifies no instant. Then the two must also have arrived within
    half a frame interval, so that a stopped depth topic is not paired with new images.
    """
    max_gap_s = float("inf")
    if not image.has_unique_stamp:
        max_gap_s = min(max(image.interval_s / 2, MAX_DEPTH_SKEW_S), MAX_ARRIVAL_GAP_S)
    candidates = []
    for timing, depth in depths:
        skew_s = abs(timing.stamp_ns - image.stamp_ns) / 1e9
        gap_s = abs(timing.arrival_s - image.arrival_s)
        if skew_s <= MAX_DEPTH_SKEW_S and gap_s <= max_gap_s:
            candidates.append((skew_s, gap_s, depth))
    return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else None
