"""`make demo`: sends a real image and two queries through the node."""

import sys
from pathlib import Path
from typing import Any

from geometry_msgs.msg import Point
from la3d_ros.msg import Result
from std_msgs.msg import Header, String
from vision_msgs.msg import Detection3DArray

from la3d.core.detection import Detection
from la3d.examples.demo_scene import DEMO_CLICK, DEMO_TEXT, load_demo_scene, report_results
from la3d.ros_conversions.detections import messages_to_detection
from la3d.ros_conversions.images import create_image_message
from la3d_ros.conversions import create_message
from la3d_ros.tools.harness import NodeHarness, create_camera_info, run_node_process

DETECTIONS_TOPIC = "la3d/detections"


def _run_query(harness: NodeHarness, topic: str, query: Any) -> list[Detection]:
    result = harness.send_query(topic, query)
    if result.status == Result.NO_FRAME:  # the query arrived before the image
        result = harness.send_query(topic, query)
    if result.status != Result.OK:
        sys.exit(f"error: {result.message}")
    harness.wait_until(lambda: harness.received[DETECTIONS_TOPIC])
    detections_3d = harness.received[DETECTIONS_TOPIC].pop().detections
    rows = zip(detections_3d, result.detections_2d, result.measured, result.prompts, strict=True)
    print(f"The query on {topic} took {result.run_time:.2f} s", flush=True)
    return [messages_to_detection(*row) for row in rows]


def main() -> None:
    """Print the detections of a text query and of a click, and draw them in `demo.png`."""
    scene = load_demo_scene()
    print("Starting the node. Its first start downloads 1.1 GB of encoders.", flush=True)
    with run_node_process("-p", "max_frame_age:=0.0") as harness:  # the image is sent only once
        harness.subscribe(Detection3DArray, DETECTIONS_TOPIC)
        header = Header(stamp=harness.node.get_clock().now().to_msg(), frame_id="camera_optical")
        harness.publish_and_wait("camera_info", create_camera_info(scene.camera))
        harness.publish_and_wait("image", create_image_message(create_message, scene.image, header))
        text_detections = _run_query(harness, "la3d/query/text", String(data=DEMO_TEXT))
        pixel = Point(x=DEMO_CLICK[0], y=DEMO_CLICK[1])
        click_detections = _run_query(harness, "la3d/query/pixel", pixel)
    report_results(scene, text_detections, click_detections, Path("demo.png"))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
