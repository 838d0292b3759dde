"""Accepts requests, and guarantees exactly one Result for each."""

import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from queue import SimpleQueue
from time import monotonic
from typing import Any

from la3d_ros.msg import Query, Result
from rclpy.node import Node

from la3d.detector import Detector
from la3d.errors import InputError
from la3d.pipeline import Pipeline
from la3d.postprocessing.tracking import Tracker
from la3d.ros_conversions.geometry import stamp_to_nanoseconds
from la3d.runtime.devices import release_memory
from la3d.utils.cancellation import cancellation_scope
from la3d_ros.camera.subscriber import CameraSubscriber
from la3d_ros.parameters import get_parameters
from la3d_ros.processing.handler import FeedbackCallback, create_error_result, process_request
from la3d_ros.processing.publishers import DetectionPublishers, SingleQueryPublishers
from la3d_ros.processing.request import SUCCESS_STATUSES, CancelledError, QueryHandle, QueryRequest
from la3d_ros.processing.work_queue import WorkQueue
from la3d_ros.transforms import TransformProvider

LATENCY_SAMPLE_COUNT = 100
DIAGNOSED_STATUSES = (Result.OK, Result.BAD_CAMERA, Result.FAILED)  # not caused by the client


@dataclass(frozen=True, eq=False)
class _Task:
    """What the executor thread hands to the worker thread."""

    request: QueryRequest
    handle: QueryHandle
    pipeline: Pipeline
    publishers: DetectionPublishers
    on_feedback: FeedbackCallback | None


@dataclass(frozen=True, eq=False)
class _Completion:
    """What the worker thread hands back."""

    result: Result
    latency_s: float


class QueryDispatcher:
    """Queues requests for the worker thread.

    The executor thread owns all state and calls all public methods. The worker thread runs
    `_run_task`, which publishes the Result itself to save an executor cycle, and then reports
    back through a queue and a guard condition.

    Attributes:
        detector: None unless the node is active.
        notice_frame_id: The frame of RViz's notices: the camera's, once that is known. The
            worker thread reads this one reference.
        latencies_s: From arrival to Result, for the latest successful requests.
        last_error: The last message that a client's query did not cause.
        last_error_time_s: When it occurred, on the monotonic clock.
    """

    def __init__(
        self,
        node: Node,
        camera: CameraSubscriber,
        transforms: TransformProvider,
        publishers: SingleQueryPublishers,
        *,
        on_success: Callable[[Result], None],
        on_queue_advance: Callable[[], None],
    ) -> None:
        """Both callbacks run on the executor thread, the second after requests leave the queue."""
        self.detector: Detector | None = None
        self.notice_frame_id = transforms.view_frame_id
        self.latencies_s: deque[float] = deque(maxlen=LATENCY_SAMPLE_COUNT)
        self.last_error = ""
        self.last_error_time_s = 0.0
        self._node = node
        self._camera = camera
        self._transforms = transforms
        self._publishers = publishers
        self._on_success = on_success
        self._on_queue_advance = on_queue_advance
        self._completions: SimpleQueue[_Completion] = SimpleQueue()
        completion_guard = node.create_guard_condition(self._process_completions)
        self._queue = WorkQueue(self._run_task, completion_guard.trigger)

    @property
    def pending_count(self) -> int:
        """The number of requests that are running or waiting."""
        return len(self._queue)

    def activate(self, detector: Detector) -> None:
        """Accept requests, and run them on `detector`."""
        self.detector = detector

    def deactivate(self, reason: str) -> None:
        """Cancel all requests with `reason`, and return once each has its Result."""
        self.detector = None
        for task in reversed(self._queue.get_tasks()):  # so that no waiting task starts uncancelled
            task.handle.request_cancellation(reason)
        self._queue.wait_until_empty()
        self._process_completions()

    def create_request(self, query: Query, **fields: Any) -> QueryRequest:
        """Create a request with the current parameters. `fields` are QueryRequest's others."""
        return QueryRequest(query=query, parameters=get_parameters(self._node), **fields)

    def submit_request(
        self,
        request: QueryRequest,
        *,
        publishers: DetectionPublishers | None = None,
        tracker: Tracker | None = None,
        on_feedback: FeedbackCallback | None = None,
    ) -> QueryHandle:
        """Queue `request`, or reject it with a Result at once.

        Args:
            request: The request to run.
            publishers: Where its output goes; by default, the topics of single queries.
            tracker: Assigns ids across requests. Only the worker thread may use it afterwards.
            on_feedback: Called with each detection as it is decoded.
        """
        handle = QueryHandle()
        publishers = publishers or self._publishers
        try:
            if not self.detector:
                raise InputError("the node is not active")
            if not request.frame_messages:
                stamp_ns = stamp_to_nanoseconds(request.query.stamp)
                frame_messages = self._camera.select_frame(request.parameters, stamp_ns)
                request = replace(request, frame_messages=frame_messages)
            pipeline = Pipeline(self.detector, tracker)
            self._queue.add_task(_Task(request, handle, pipeline, publishers, on_feedback))
        except InputError as error:
            handle.future.set_result(self._reject(request.query, error, publishers))
        return handle

    def submit_query(self, query: Query, **fields: Any) -> None:
        """Create and submit a single query's request. `fields` are as in `create_request`."""
        self.submit_request(self.create_request(query, **fields))

    def reject_query(self, query: Query, error: InputError) -> None:
        """Publish the Result of a query that is too invalid to submit."""
        self._reject(query, error, self._publishers)

    def cancel_request(self, handle: QueryHandle, reason: str) -> None:
        """Cancel a request: at once if it is waiting, else at its next cancellation point."""
        handle.request_cancellation(reason)
        for task in self._queue.get_tasks():
            if task.handle is handle and self._queue.remove_if_waiting(task):
                error = CancelledError(reason)
                handle.future.set_result(self._reject(task.request.query, error, task.publishers))

    def _reject(self, query: Query, error: InputError, publishers: DetectionPublishers) -> Result:
        result = create_error_result(error, query)
        self._publish_result(result, publishers)
        self._record_error(result)
        return result

    def _process_completions(self) -> None:
        while not self._completions.empty():
            completion = self._completions.get()
            result = completion.result
            if result.status in SUCCESS_STATUSES:
                self.notice_frame_id = result.header.frame_id
                self.latencies_s.append(completion.latency_s)
                self._on_success(result)
            self._record_error(result)
        self._on_queue_advance()

    def _record_error(self, result: Result) -> None:
        if result.message and result.status in DIAGNOSED_STATUSES:
            self.last_error = result.message
            self.last_error_time_s = monotonic()

    def _publish_result(self, result: Result, publishers: DetectionPublishers) -> None:
        """Runs on either thread."""
        if result.status not in (*SUCCESS_STATUSES, Result.CANCELLED):
            logger = self._node.get_logger()
            logger.warning(f"Query rejected: {result.message}", throttle_duration_sec=1)
            publishers.publish_failure(result.message, self.notice_frame_id)
        publishers.publish_result(result)

    def _run_task(self, task: _Task) -> None:
        """Runs on the worker thread."""
        with cancellation_scope(task.handle.raise_if_cancelled):
            result = self._compute_result(task)
        latency_s = monotonic() - task.request.arrival_s
        try:
            self._publish_result(result, task.publishers)
        finally:
            task.handle.future.set_result(result)
            self._completions.put(_Completion(result, latency_s))

    def _compute_result(self, task: _Task) -> Result:
        """Process the request and publish its detections. Runs on the worker thread."""
        start_time_s = monotonic()
        request = task.request
        click = request.click
        header = None
        try:
            task.handle.raise_if_cancelled()
            clicked_frame = click.find_clicked_frame(self._transforms) if click else None
            frame_messages = clicked_frame or request.frame_messages
            assert frame_messages
            frame = frame_messages.convert_to_frame(self._transforms.lookup_neighbors)
            header = frame.header
            if click:
                query = deepcopy(request.query)
                query.pixels = [click.project_to_pixel(frame, self._transforms)]
                request = replace(request, query=query)
            output = process_request(
                request, frame, task.pipeline, self._transforms, start_time_s, task.on_feedback
            )
            task.publishers.publish_detections(output, frame_messages)
            return output.result
        except Exception as error:  # the request gets its Result, whatever failed
            if not isinstance(error, InputError):
                self._node.get_logger().error(traceback.format_exc(), throttle_duration_sec=1)
                traceback.clear_frames(error.__traceback__)  # they refer to the tensors
                with suppress(RuntimeError):  # after a CUDA error, this call fails too
                    release_memory()
            queue_time_s = start_time_s - request.arrival_s
            return create_error_result(error, request.query, header, queue_time_s)
