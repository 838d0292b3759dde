"""An immutable request, and the handle through which its sender follows it."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic

from la3d_ros.msg import Query, Result
from vision_msgs.msg import Detection2D

from la3d.errors import InputError
from la3d_ros.camera.frame_messages import FrameMessages
from la3d_ros.parameters import Parameters
from la3d_ros.processing.clicks import Click

SUCCESS_STATUSES = (Result.OK, Result.TRUNCATED)


class BusyError(InputError):
    """The queue is full."""


class CancelledError(InputError):
    """The request was cancelled."""


@dataclass(frozen=True, kw_only=True, eq=False)
class QueryRequest:
    """A query, with the parameters and the frame at its arrival. No thread modifies it."""

    query: Query
    parameters: Parameters
    frame_messages: FrameMessages | None = None
    """None lets the dispatcher select the camera's frame by `query.stamp`."""
    click: Click | None = None
    source_boxes: tuple[Detection2D, ...] | None = None
    """A 2D detector's output, whose scores and ids the Query message cannot hold."""
    arrival_s: float = field(default_factory=monotonic)


class QueryHandle:
    """The progress of one submitted request.

    The executor thread cancels by swapping one reference, which the worker thread polls.

    Attributes:
        future: Receives the request's only Result, after that has been published.
    """

    def __init__(self) -> None:
        self.future: Future[Result] = Future()
        self._cancellation_reason = ""

    @property
    def is_cancelled(self) -> bool:
        """Whether `request_cancellation` was called."""
        return bool(self._cancellation_reason)

    def request_cancellation(self, reason: str) -> None:
        """Stop the request at its next cancellation point, with `reason` as its message."""
        self._cancellation_reason = reason

    def raise_if_cancelled(self) -> None:
        """Raise CancelledError if cancellation was requested."""
        if self._cancellation_reason:
            raise CancelledError(self._cancellation_reason)
