"""The `la3d` lifecycle node, which constructs and connects all parts.

Threads:
    executor: Runs all ROS callbacks, and owns all state that is not listed below.
    worker: Runs one request at a time through the pipeline, and publishes its output.
    receivers: One for each camera subscription. Each fills a MessageBuffer.
"""

import signal
import sys
import traceback
from contextlib import suppress
from threading import Event
from time import monotonic
from typing import Any

import rclpy
from la3d_ros.msg import Query, Result
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import ParameterException
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rclpy.publisher import PublisherEventCallbacks
from rclpy.signals import SignalHandlerOptions
from std_msgs.msg import String

from la3d.detector import Detector
from la3d.errors import InputError
from la3d.runtime.devices import release_memory
from la3d_ros.camera.subscriber import CameraSubscriber
from la3d_ros.diagnostics import DiagnosticsPublisher
from la3d_ros.endpoints.action_server import LocateServer
from la3d_ros.endpoints.continuous_query import ContinuousQuery
from la3d_ros.endpoints.query_topics import CLICK_TOPIC, QueryTopics
from la3d_ros.parameters import Parameters, declare_parameters, get_parameters
from la3d_ros.processing.dispatcher import QueryDispatcher
from la3d_ros.processing.publishers import DetectionPublishers, SingleQueryPublishers
from la3d_ros.rviz.image_cloud import ImageCloudPublisher
from la3d_ros.rviz.menu import PhraseMenu
from la3d_ros.transforms import TransformProvider

UPDATE_PERIOD_S = 0.25
DIAGNOSTICS_PERIOD_S = 1.0
DISCOVERY_GRACE_PERIOD_S = 2.0  # no warning about missing topics is logged within it
SHUTDOWN_GRACE_PERIOD_S = 0.25
SHUTDOWN_REASON = "the node is shutting down"
SUCCESS = TransitionCallbackReturn.SUCCESS


class DetectorNode(LifecycleNode):
    """Locates objects in a camera's images. The executor thread, which calls `run`, owns it."""

    def __init__(self, **options: Any) -> None:
        """`options` are those of rclpy's Node. Raise InputError if a parameter is invalid."""
        super().__init__("la3d", **options)
        self._detector: Detector | None = None
        self._state = "unconfigured"
        self._start_time_s = monotonic()
        declare_parameters(self, is_model_loaded=lambda: self._detector is not None)

        self._transforms = TransformProvider(self)
        self._image_cloud = ImageCloudPublisher(self, self._transforms)
        self._single_publishers = SingleQueryPublishers(self)
        self._continuous_publishers = DetectionPublishers(self, "~/watch")
        self._camera = CameraSubscriber(
            self,
            get_parameters(self).transport,
            [*sys.argv, *(options.get("cli_args") or ())],
            on_frame=self._notify_new_frame,
            on_jump_back=self._reset_history,
        )
        self._dispatcher = QueryDispatcher(
            self,
            self._camera,
            self._transforms,
            self._single_publishers,
            on_success=self._add_menu_phrases,
            on_queue_advance=self._poll_continuous_query,
        )
        self._continuous_query = ContinuousQuery(
            self._dispatcher, self._camera, self._continuous_publishers
        )
        self._frame_guard = self.create_guard_condition(self._continuous_query.poll)
        self._menu = PhraseMenu(self, self._submit_phrase, self._continuous_query.set_text)
        self._diagnostics = DiagnosticsPublisher(
            self, self._camera, self._dispatcher, self._continuous_query
        )

        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)  # simulated time may be paused
        self.create_timer(UPDATE_PERIOD_S, self._update_parts, clock=steady_clock)
        self.create_timer(DIAGNOSTICS_PERIOD_S, self._report_status, clock=steady_clock)

    def create_publisher(self, *arguments: Any, **options: Any) -> Any:
        """Omit rclpy's default QoS event handlers, which the executor would poll in each cycle."""
        events = PublisherEventCallbacks(use_default_callbacks=False)
        return super().create_publisher(*arguments, **options | {"event_callbacks": events})

    def start(self) -> bool:
        """Activate if `autostart` is set, and return False if that fails.

        The query endpoints are created last, so that a client that discovers them can use them.
        """
        if get_parameters(self).autostart and not (
            self.trigger_configure() == SUCCESS and self.trigger_activate() == SUCCESS
        ):
            return False
        self._start_time_s = monotonic()
        self._action_server = LocateServer(self, self._dispatcher, self._camera)
        self.create_subscription(
            String, "~/watch", lambda text: self._continuous_query.set_text(text.data), 10
        )
        self._query_topics = QueryTopics(
            self,
            self._dispatcher,
            self._image_cloud,
            self._camera.base_image_topic,
            self._single_publishers,
            self._continuous_publishers,
        )
        return True

    def run(self, stop_event: Event) -> None:
        """Spin until `stop_event` is set, then give each remaining query its Result."""
        executor = SingleThreadedExecutor(context=self.context)
        executor.add_node(self)
        while not stop_event.is_set():
            try:
                executor.spin_once()
            except Exception:  # one malformed message must not terminate the node
                self.get_logger().error(traceback.format_exc(), throttle_duration_sec=1)
        self._stop_processing(SHUTDOWN_REASON)
        # Send the action's results, and reject the queries that arrived meanwhile.
        deadline_s = monotonic() + SHUTDOWN_GRACE_PERIOD_S
        while monotonic() < deadline_s:
            executor.spin_once(timeout_sec=0.02)
        self._single_publishers.flush_results()
        executor.remove_node(self)

    def on_configure(self, state: Any) -> Any:
        """Load and warm up the model."""
        parameters = get_parameters(self)
        self.get_logger().info(f"Loading the model {parameters.model}")
        try:
            detector = Detector.load(parameters.model, parameters.device, parameters.precision)
            detector.warm_up()
        except Exception as error:  # rclpy would discard it without logging
            cause = error if isinstance(error, InputError | OSError) else repr(error)
            self.get_logger().error(f"Cannot load the model: {cause}")
            return TransitionCallbackReturn.FAILURE
        self._detector = detector
        self._state = "inactive"
        return SUCCESS

    def on_activate(self, state: Any) -> Any:
        """Subscribe to the camera and accept queries."""
        assert self._detector
        self._dispatcher.activate(self._detector)
        self._state = "active"
        self._update_parts()
        self.get_logger().info(
            f"Ready on {self._detector.setup}, for images on {self._camera.image_topic}"
        )
        return SUCCESS

    def on_deactivate(self, state: Any) -> Any:
        """Cancel all requests and unsubscribe from the camera."""
        self._stop_processing("the node was deactivated")
        return SUCCESS

    def on_cleanup(self, state: Any) -> Any:
        """Unload the model."""
        self._detector = None
        self._state = "unconfigured"
        release_memory()
        return SUCCESS

    def on_shutdown(self, state: Any) -> Any:
        """Deactivate and clean up."""
        self._stop_processing(SHUTDOWN_REASON)
        self.on_cleanup(state)
        self._state = "finalized"
        return SUCCESS

    def _stop_processing(self, reason: str) -> None:
        self._dispatcher.deactivate(reason)
        self._state = "inactive"
        self._continuous_query.clear_markers()
        self._camera.unsubscribe_all()
        self._image_cloud.clear_frames()

    def _notify_new_frame(self) -> None:
        """Runs on a receiver thread. It wakes the executor only for a continuous query."""
        if self._continuous_query.query:
            self._frame_guard.trigger()

    def _reset_history(self) -> None:
        self._transforms.reset_buffer()
        self._image_cloud.clear_frames()

    def _submit_phrase(self, phrase: str) -> None:
        self._dispatcher.submit_query(Query(phrases=[phrase]))

    def _add_menu_phrases(self, result: Result) -> None:
        self._menu.add_recent_phrases(result.query.phrases)

    def _poll_continuous_query(self) -> None:
        self._continuous_query.poll()

    def _update_parts(self) -> None:
        if self._state != "active":
            return
        parameters = get_parameters(self)
        self._camera.update_subscriptions()
        if self._needs_transforms(parameters):
            self._transforms.start_listening()
        self._continuous_query.poll()
        self._menu.update_entries(parameters.presets, self._dispatcher.notice_frame_id)
        self._update_image_cloud(parameters)

    def _needs_transforms(self, parameters: Parameters) -> bool:
        return bool(
            parameters.ground_frame
            or parameters.target_frame
            or self._image_cloud.has_subscribers
            or self.count_publishers(self.resolve_topic_name(CLICK_TOPIC))
            or self._camera.is_stereo()
        )

    def _update_image_cloud(self, parameters: Parameters) -> None:
        if not self._image_cloud.has_subscribers:
            self._image_cloud.clear_frames()
            return
        with suppress(InputError):  # Results and diagnostics report camera errors
            frame_messages = self._camera.select_frame(parameters)
            if not self._image_cloud.is_displayed(frame_messages):
                self._dispatcher.notice_frame_id = self._image_cloud.publish_frame(frame_messages)

    def _report_status(self) -> None:
        missing_topics = []
        if self._state == "active":
            missing_topics = self._camera.get_missing_topics(get_parameters(self))
        if missing_topics and monotonic() - self._start_time_s > DISCOVERY_GRACE_PERIOD_S:
            message = f"Waiting for {' and '.join(missing_topics)}"
            self.get_logger().warning(message, throttle_duration_sec=5)
        self._diagnostics.publish_status(self._state, missing_topics)


def main() -> None:
    """Run the node until SIGINT or SIGTERM."""
    # rclpy's signal handler would destroy the publishers before pending queries get their Results.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    try:
        node = DetectorNode()
        if not node.start():
            sys.exit(1)
    except (InputError, ParameterException) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return
    stop_event = Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    node.run(stop_event)
    node.destroy_node()
    rclpy.shutdown()


if __name__ == "__main__":
    main()
