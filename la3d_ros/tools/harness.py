"""Runs the node as a process, and acts as its camera and its client over DDS."""

import math
import os
import secrets
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from time import monotonic
from typing import Any

import numpy as np
import rclpy
from la3d_ros.msg import Result
from rclpy.context import Context
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.publisher import Publisher
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from la3d.geometry.camera import Camera
from la3d.ros_conversions.images import create_image_message
from la3d.utils.arrays import Array
from la3d_ros.conversions import create_message

TIMEOUT_S = 120.0
QUEUE_DEPTH = 2000
RESULT_TOPIC = "la3d/result"
DOMAIN_IDS = range(60, 100)


def create_camera_info(camera: Camera) -> CameraInfo:
    """Create the CameraInfo of a monocular `camera`."""
    return CameraInfo(
        width=camera.width,
        height=camera.height,
        distortion_model=camera.distortion_model,
        d=list(camera.distortion),
        k=camera.matrix.ravel(),
        r=np.eye(3).ravel(),
        p=(camera.matrix @ np.eye(3, 4)).ravel(),
    )


class NodeHarness:
    """A client node in the detector's namespace, to which all topic names are relative.

    It is single-threaded: its callbacks run only while one of its methods waits.

    Attributes:
        process: The detector's process, if it has one. Waiting fails when it exits.
        received: The messages of each subscribed topic.
    """

    def __init__(self, namespace: str, context: Context) -> None:
        self.process: Any = None
        self.namespace = namespace
        self.node = rclpy.create_node("client", namespace=namespace, context=context)
        self.received: dict[str, list[Any]] = defaultdict(list)
        self._executor = SingleThreadedExecutor(context=context)
        self._executor.add_node(self.node)
        self._publishers: dict[str, Publisher] = {}

    def create_node(self, name: str) -> Node:
        """Create another node in the namespace, which spins with this one."""
        node = rclpy.create_node(name, namespace=self.namespace, context=self.node.context)
        self._executor.add_node(node)
        return node

    def start_camera(self, images: list[Array], camera: Camera, rate_hz: float) -> None:
        """Publish `images`, each (height, width, 3) uint8 RGB, in a loop at `rate_hz`."""
        image_publisher = self.get_publisher(Image, "image", 2)
        info_publisher = self.get_publisher(CameraInfo, "camera_info")
        messages = [
            create_image_message(create_message, image, Header(frame_id="optical"))
            for image in images
        ]
        message_cycle = cycle(messages)
        info = create_camera_info(camera)

        def publish_frame() -> None:
            message = next(message_cycle)
            message.header.stamp = self.node.get_clock().now().to_msg()
            image_publisher.publish(message)
            info_publisher.publish(info)

        self.node.create_timer(1 / rate_hz, publish_frame)

    def wait_until(self, predicate: Callable[[], object], timeout_s: float = TIMEOUT_S) -> None:
        """Spin until `predicate` is true.

        Raises:
            TimeoutError: `timeout_s` seconds have passed.
            ChildProcessError: The detector's process has exited.
        """
        deadline_s = monotonic() + timeout_s
        while not predicate():
            if self.process and self.process.poll() is not None:
                raise ChildProcessError(f"the node exited with status {self.process.returncode}")
            if monotonic() > deadline_s:
                raise TimeoutError(f"the node did not respond in {timeout_s:g} s")
            self._executor.spin_once(timeout_sec=0.02)

    def spin_for(self, duration_s: float) -> None:
        """Spin for `duration_s` seconds."""
        deadline_s = monotonic() + duration_s
        self.wait_until(lambda: monotonic() > deadline_s, math.inf)

    def subscribe(self, message_type: type, topic: str) -> list[Any]:
        """Subscribe, wait for a publisher, and return the list that receives the messages."""
        self.node.create_subscription(message_type, topic, self.received[topic].append, QUEUE_DEPTH)
        self.wait_until(lambda: self.node.count_publishers(self.node.resolve_topic_name(topic)))
        return self.received[topic]

    def wait_for_node(self) -> None:
        """Wait until the detector accepts queries, with no timeout, since it may be downloading."""
        self.subscribe(Result, RESULT_TOPIC)
        query_topic = f"{self.namespace}/la3d/query"
        self.wait_until(lambda: self.node.count_subscribers(query_topic), math.inf)

    def get_publisher(self, message_type: type, topic: str, qos: Any = QUEUE_DEPTH) -> Publisher:
        """Return the publisher of `topic`. The first call creates it and waits for a subscriber."""
        if topic not in self._publishers:
            self._publishers[topic] = self.node.create_publisher(message_type, topic, qos)
            self.wait_until(self._publishers[topic].get_subscription_count)
        return self._publishers[topic]

    def publish_and_wait(self, topic: str, message: Any) -> None:
        """Publish `message`, and wait until its subscribers acknowledge it."""
        publisher = self.get_publisher(type(message), topic)
        publisher.publish(message)
        publisher.wait_for_all_acked(Duration(seconds=TIMEOUT_S))

    def send_query(self, topic: str, message: Any) -> Result:
        """Publish `message` on a query topic, and return the next Result."""
        results = self.received[RESULT_TOPIC]
        index = len(results)
        self.get_publisher(type(message), topic).publish(message)
        self.wait_until(lambda: len(results) > index)
        return results[index]


@contextmanager
def open_local_harness() -> Iterator[NodeHarness]:
    """Yield a harness on localhost, in a random domain and namespace, isolated from any robot.

    It sets environment variables, so that processes that start afterwards join its domain.
    """
    domain_id = secrets.choice(DOMAIN_IDS)
    os.environ.pop("ROS_STATIC_PEERS", None)
    os.environ.pop("ROS_DISCOVERY_SERVER", None)
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ |= {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_DOMAIN_ID": str(domain_id)}
    context = Context()
    rclpy.init(args=[], context=context, domain_id=domain_id)
    try:
        harness = NodeHarness(f"/la3d_{secrets.token_hex(4)}", context)
        yield harness
        harness.node.destroy_node()
    finally:
        context.try_shutdown()


@contextmanager
def run_node_process(*ros_arguments: str) -> Iterator[NodeHarness]:
    """Start the detector with `ros_arguments`, and yield a harness once it accepts queries."""
    with open_local_harness() as harness:
        arguments = ["--ros-args", "-r", f"__ns:={harness.namespace}", *ros_arguments]
        harness.process = subprocess.Popen([sys.executable, "-m", "la3d_ros.node", *arguments])
        try:
            harness.wait_for_node()
            yield harness
        finally:
            harness.process.terminate()
            harness.process.wait()
