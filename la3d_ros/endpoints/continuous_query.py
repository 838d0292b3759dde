"""The continuous query, which `~/watch` sets."""

from dataclasses import replace
from time import monotonic

from la3d_ros.msg import Query

from la3d.errors import InputError
from la3d.postprocessing.tracking import Tracker
from la3d_ros.camera.subscriber import CameraSubscriber, NoFrameError
from la3d_ros.conversions import message_to_query
from la3d_ros.endpoints.query_topics import parse_text_or_reject
from la3d_ros.processing.dispatcher import QueryDispatcher
from la3d_ros.processing.publishers import DetectionPublishers
from la3d_ros.processing.request import SUCCESS_STATUSES, QueryHandle

# Below 1, so that jitter does not halve the rate when the camera runs at exactly `watch_rate`.
MIN_PERIOD_FRACTION = 0.9


class ContinuousQuery:
    """Repeats a query on each new frame, while no other request is pending.

    The executor thread owns it, except for the tracker, which only the worker thread uses.

    Attributes:
        query: None if stopped. Receiver threads read this one reference.
        last_error: Why the last run failed, or empty if it succeeded.
    """

    def __init__(
        self, dispatcher: QueryDispatcher, camera: CameraSubscriber, publishers: DetectionPublishers
    ) -> None:
        self.query: Query | None = None
        self.last_error = ""
        self._dispatcher = dispatcher
        self._camera = camera
        self._publishers = publishers
        self._tracker = Tracker()
        self._pending_handle: QueryHandle | None = None
        self._last_image: object = None
        self._next_run_time_s = 0.0

    def set_text(self, text: str) -> None:
        """Set the phrases. Empty text stops the query, as does invalid text, with a Result."""
        query = self._parse_text(text) if text.strip() else None
        if query == self.query:
            return
        self.query = query
        self.last_error = ""
        self._last_image = None
        if self._pending_handle:
            self._pending_handle.request_cancellation("the continuous query changed")
        self.clear_markers()
        self.poll()

    def clear_markers(self, notice: str = "") -> None:
        """Delete the query's markers, and display `notice` unless it is empty."""
        self._publishers.clear_markers(self._dispatcher.notice_frame_id, notice)

    def poll(self) -> None:
        """Handle the last run's Result, and submit the next run if it is due."""
        self._collect_result()
        dispatcher = self._dispatcher
        if not self.query or not dispatcher.detector:
            return
        if self._pending_handle or dispatcher.pending_count or monotonic() < self._next_run_time_s:
            return
        request = dispatcher.create_request(self.query)
        try:
            frame_messages = self._camera.select_frame(request.parameters)
        except NoFrameError as error:
            self._report_error(str(error))
            return
        if frame_messages.image is self._last_image:
            return
        self._last_image = frame_messages.image
        self._next_run_time_s = monotonic() + MIN_PERIOD_FRACTION / request.parameters.watch_rate
        self._pending_handle = dispatcher.submit_request(
            replace(request, frame_messages=frame_messages),
            publishers=self._publishers,
            tracker=self._tracker,
        )

    def _parse_text(self, text: str) -> Query | None:
        query = parse_text_or_reject(self._dispatcher, text)
        detector = self._dispatcher.detector
        if query and detector:
            try:
                for phrase in message_to_query(query).phrases:
                    detector.interpret_phrase(phrase)
            except InputError as error:
                self._dispatcher.reject_query(query, error)
                return None
        return query

    def _collect_result(self) -> None:
        handle = self._pending_handle
        if not handle or not handle.future.done():
            return
        self._pending_handle = None
        result = handle.future.result()
        if handle.is_cancelled:  # it may have published its markers before it noticed
            self.clear_markers()
        elif result.status in SUCCESS_STATUSES:
            self.last_error = ""
        else:
            self._report_error(result.message)

    def _report_error(self, message: str) -> None:
        if not self.last_error:  # stale boxes must not appear current
            self.clear_markers(f"Not watching: {message}")
        self.last_error = message
