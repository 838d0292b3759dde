"""Publishes the node's status on `/diagnostics`."""

from time import monotonic

import numpy as np
import psutil
import torch
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node
from std_msgs.msg import Header

from la3d.utils.text import escape_control_characters
from la3d_ros.camera.subscriber import CameraSubscriber
from la3d_ros.endpoints.continuous_query import ContinuousQuery
from la3d_ros.parameters import get_parameters
from la3d_ros.processing.dispatcher import QueryDispatcher
from la3d_ros.processing.work_queue import MAX_WAITING_COUNT

MAX_LOSS_FRACTION = 0.5
ERROR_REPORT_DURATION_S = 10.0


class DiagnosticsPublisher:
    """Reads the state of the node's parts, on the executor thread. It has no state."""

    def __init__(
        self,
        node: Node,
        camera: CameraSubscriber,
        dispatcher: QueryDispatcher,
        continuous_query: ContinuousQuery,
    ) -> None:
        self._node = node
        self._camera = camera
        self._dispatcher = dispatcher
        self._continuous_query = continuous_query
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)

    def publish_status(self, state: str, missing_topics: list[str]) -> None:
        """Publish the status for the lifecycle `state` and the camera's `missing_topics`."""
        rate_hz, loss_fraction = self._camera.images.compute_rate_and_loss()
        warning = self._get_warning(state, missing_topics, loss_fraction)
        status = DiagnosticStatus(
            level=DiagnosticStatus.WARN if warning else DiagnosticStatus.OK,
            name=f"{self._node.get_fully_qualified_name().lstrip('/')}: detector",
            message=escape_control_characters(warning) or "ready",
            hardware_id=self._camera.image_topic,
            values=[
                KeyValue(key=key, value=escape_control_characters(value))
                for key, value in self._get_values(state, rate_hz, loss_fraction).items()
            ],
        )
        header = Header(stamp=self._node.get_clock().now().to_msg())
        self._publisher.publish(DiagnosticArray(header=header, status=[status]))

    def _get_warning(self, state: str, missing_topics: list[str], loss_fraction: float) -> str:
        """Return the most important problem, or an empty string."""
        dispatcher = self._dispatcher
        if state != "active":
            return f"the node is {state}"
        if missing_topics:
            return f"waiting for {' and '.join(missing_topics)}"
        if frame_error := self._camera.get_frame_error(get_parameters(self._node)):
            return frame_error
        error_age_s = monotonic() - dispatcher.last_error_time_s
        if dispatcher.last_error and error_age_s < ERROR_REPORT_DURATION_S:
            return dispatcher.last_error
        if self._continuous_query.last_error:
            return self._continuous_query.last_error
        if loss_fraction > MAX_LOSS_FRACTION:
            return f"most images on {self._camera.image_topic} are lost"
        if dispatcher.pending_count > MAX_WAITING_COUNT:
            return "the queue is full"
        return ""

    def _get_values(self, state: str, rate_hz: float, loss_fraction: float) -> dict[str, str]:
        detector = self._dispatcher.detector
        latencies_s = self._dispatcher.latencies_s
        images = self._camera.images.messages
        query = self._continuous_query.query
        return {
            "state": state,
            "device": detector.setup if detector else "",
            "frame age (s)": f"{self._camera.compute_age_s(images[-1]):.2f}" if images else "",
            "frame rate (Hz)": f"{rate_hz:.1f}",
            "frame loss (%)": f"{100 * loss_fraction:.0f}",
            "queue": str(self._dispatcher.pending_count),
            "latency (s)": f"{np.median(latencies_s):.3f}" if latencies_s else "",
            "memory (MB)": f"{psutil.Process().memory_info().rss / 1e6:.0f}",
            "GPU memory (MB)": f"{torch.cuda.memory_reserved() / 1e6:.0f}",
            "watching": ", ".join(query.phrases) if query else "",
        }
