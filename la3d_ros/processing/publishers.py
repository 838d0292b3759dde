"""Publishes detections, markers, annotated images and Results."""

from typing import Any

from la3d_ros.msg import Result
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.qos_overriding_options import QoSOverridingOptions
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import MarkerArray

from la3d.ros_conversions.detections import create_detection_arrays
from la3d.ros_conversions.geometry import Message
from la3d.ros_conversions.images import create_image_message
from la3d.ros_conversions.markers import create_markers, create_notice_marker
from la3d.visualization.drawing import draw_detections
from la3d_ros.camera.frame_messages import FrameMessages
from la3d_ros.conversions import create_message
from la3d_ros.processing.handler import QueryOutput

# Deep enough that each query of a burst gets a Result, instead of being dropped by the middleware.
BURST_QOS = QoSProfile(depth=2000)
LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
FLUSH_TIMEOUT_S = 1


def _create_publisher(node: Node, message_type: type, topic: str, qos: Any = 10) -> Any:
    overrides = QoSOverridingOptions.with_default_policies()
    return node.create_publisher(message_type, topic, qos, qos_overriding_options=overrides)


class DetectionPublishers:
    """The output topics under one prefix. Any thread may publish.

    Attributes:
        annotated_frame: The frame of the last annotated image. The worker thread swaps this
            reference before it publishes that image, and the executor thread reads it.
    """

    def __init__(self, node: Node, prefix: str) -> None:
        self.annotated_frame: FrameMessages | None = None
        self._detections_3d = _create_publisher(node, Detection3DArray, f"{prefix}/detections")
        self._detections_2d = _create_publisher(node, Detection2DArray, f"{prefix}/detections_2d")
        self._target = _create_publisher(node, Detection3DArray, f"{prefix}/detections_target")
        self._markers = _create_publisher(node, MarkerArray, f"{prefix}/markers", LATCHED_QOS)
        self._annotated = _create_publisher(node, Image, f"{prefix}/annotated", 1)

    def publish_detections(self, output: QueryOutput, frame_messages: FrameMessages) -> None:
        """Publish `output`, which is of `frame_messages`. If a conversion fails, publish none."""
        result = output.result
        header = result.header
        pipeline_output = output.pipeline_output
        markers = create_markers(create_message, pipeline_output.detections, header)
        if notice := self._get_notice(result):
            markers.markers.append(create_notice_marker(create_message, notice, header.frame_id))
        messages: list[tuple[Any, Message]] = [
            (self._detections_3d, Detection3DArray(header=header, detections=result.detections)),
            (self._detections_2d, Detection2DArray(header=header, detections=result.detections_2d)),
            (self._markers, markers),
        ]
        if pipeline_output.target_detections is not None:
            target_header = Header(stamp=header.stamp, frame_id=output.target_frame_id)
            target_array, _ = create_detection_arrays(
                create_message, pipeline_output.target_detections, target_header
            )
            messages.append((self._target, target_array))
        if self._annotated.get_subscription_count():
            frame = output.sensor_frame
            image = draw_detections(frame.image, frame.camera, pipeline_output.camera_detections)
            messages.append((self._annotated, create_image_message(create_message, image, header)))
            self.annotated_frame = frame_messages
        for publisher, message in messages:
            publisher.publish(message)

    def publish_result(self, result: Result) -> None:
        """Do nothing, since only single queries have a Result topic."""

    def publish_failure(self, message: str, frame_id: str) -> None:
        """Do nothing, since the continuous query reports only the first of repeated failures."""

    def clear_markers(self, frame_id: str, notice: str = "") -> None:
        """Delete all markers, and display `notice` in `frame_id` unless it is empty."""
        markers = create_markers(create_message, [], Header(frame_id=frame_id))
        if notice:
            markers.markers.append(create_notice_marker(create_message, notice, frame_id))
        self._markers.publish(markers)

    def _get_notice(self, result: Result) -> str:
        return result.message


class SingleQueryPublishers(DetectionPublishers):
    """The output topics of single queries, which also report each Result and failure."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, "~")
        self._results = node.create_publisher(Result, "~/result", BURST_QOS)

    def publish_result(self, result: Result) -> None:
        """Publish `result` on `~/result`."""
        self._results.publish(result)

    def publish_failure(self, message: str, frame_id: str) -> None:
        """Display `message` in `frame_id`, beside the previous query's markers."""
        marker = create_notice_marker(create_message, message, frame_id)
        self._markers.publish(MarkerArray(markers=[marker]))

    def flush_results(self) -> None:
        """Wait for subscribers to acknowledge all Results, for at most FLUSH_TIMEOUT_S."""
        self._results.wait_for_all_acked(Duration(seconds=FLUSH_TIMEOUT_S))

    def _get_notice(self, result: Result) -> str:
        return result.message or ("" if result.detections else "Nothing found")
