"""A blocking client of the node's `~/locate` action."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rclpy
from la3d_ros.action import Locate
from la3d_ros.msg import Query, Result
from rclpy.action import ActionClient
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions
from rclpy.task import Future

ACTION_NAME = "la3d/locate"
DISCOVERY_TIMEOUT_S = 10.0
SERVER_LOSS_TIMEOUT_S = 1.0


class LocateClient:
    """Sends one goal at a time, and spins `node` until its Result arrives."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._client = ActionClient(node, Locate, ACTION_NAME)

    def locate_phrases(self, phrases: list[str]) -> Result:
        """Return the Result for `phrases`. Ctrl-C cancels the goal.

        Raises:
            ConnectionError: The action server is absent, or disappears.
        """
        self._wait_for_server(DISCOVERY_TIMEOUT_S)
        goal = Locate.Goal(query=Query(phrases=phrases))
        goal_handle = self._wait_for_future(self._client.send_goal_async(goal))
        result_future = goal_handle.get_result_async()
        try:
            return self._wait_for_future(result_future).result.result
        except KeyboardInterrupt:
            goal_handle.cancel_goal_async()
            return self._wait_for_future(result_future).result.result

    def _wait_for_server(self, timeout_s: float) -> None:
        if not self._client.wait_for_server(timeout_s):
            name = self.node.resolve_topic_name(ACTION_NAME)
            raise ConnectionError(f"no action server is available on {name}")

    def _wait_for_future(self, future: Future) -> Any:
        while not future.done():
            self._wait_for_server(SERVER_LOSS_TIMEOUT_S)
            rclpy.spin_once(self.node, timeout_sec=0.1)
        return future.result()


@contextmanager
def open_locate_client(node_name: str) -> Iterator[LocateClient]:
    """Initialize rclpy, and yield a client on a new node called `node_name`."""
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    try:
        yield LocateClient(rclpy.create_node(node_name))
    finally:
        rclpy.shutdown()
