"""Subscriptions that match their publishers' QoS, and receive on a thread of their own."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event, Thread
from time import monotonic
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from la3d.ros_conversions.synchronization import MessageTiming
from la3d_ros.camera.message_buffer import MessageBuffer, SerializedMessage, parse_stamp_ns

NO_TIMEOUT = -1
QUEUE_DEPTH = 2


class _UnscheduledCallbackGroup(ReentrantCallbackGroup):
    """Hides its entities from executors."""

    def can_execute(self, entity: Any) -> bool:
        return False


class ThreadedSubscription:
    """Passes each serialized message to a callback, on a receiver thread that it starts.

    The executor thread creates and closes it.

    It uses rclpy's private WaitSet because an executor costs about 0.5 ms more CPU time for each
    message. The public alternative that was measured is a second node with only the raw Image and
    CameraInfo subscriptions, without QoS event handlers, on its own SingleThreadedExecutor.
    The figures are the receiving process's CPU time as a percentage of one core, in alternating
    runs of 15 s, with a reliable 30 Hz publisher in another process (Kilted, 2 loaded cores):

        rgb8 image   Runs each   Images received   WaitSet mean (range)   Executor mean (range)
        1280x720     6           3 to 16 Hz        6.5 (4.1 to 8.7)       8.9 (6.1 to 11.2)
        64x48        3           30 Hz             1.5 (1.3 to 1.7)       4.6 (3.9 to 5.1)

    The load kept the large images below 30 Hz. The small ones isolate the cost of waiting.
    """

    def __init__(
        self,
        node: Node,
        message_type: type,
        topic: str,
        qos: QoSProfile,
        callback: Callable[[bytes], None],
    ) -> None:
        self._node = node
        self._message_type = message_type
        self._callback = callback
        self._closed = Event()
        group = _UnscheduledCallbackGroup()
        self._subscription = node.create_subscription(
            message_type, topic, callback, qos, callback_group=group, raw=True
        )
        self._close_guard = node.create_guard_condition(lambda: None, group)
        self._thread = Thread(target=self._receive_messages, name="la3d_receiver", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Unsubscribe. The callback is not called after this returns."""
        self._closed.set()
        self._close_guard.trigger()
        self._thread.join()
        self._node.destroy_subscription(self._subscription)
        self._node.destroy_guard_condition(self._close_guard)

    def _receive_messages(self) -> None:
        """Wait in the same way as `rclpy.wait_for_message`."""
        subscription = self._subscription.handle
        close_guard = self._close_guard.handle
        # The counts are of subscriptions, guard conditions, timers, clients, services and events.
        wait_set = rclpy_implementation.WaitSet(1, 1, 0, 0, 0, 0, self._node.context.handle)
        with subscription, close_guard:
            while not self._closed.is_set():
                wait_set.clear_entities()
                wait_set.add_subscription(subscription)
                wait_set.add_guard_condition(close_guard)
                wait_set.wait(NO_TIMEOUT)
                try:
                    if data_and_info := subscription.take_message(self._message_type, True):
                        self._callback(data_and_info[0])
                except Exception:  # one malformed message must not end the subscription
                    self._node.get_logger().error(traceback.format_exc(), throttle_duration_sec=1)


@dataclass(frozen=True)
class PublisherQos:
    """The strongest policies that all of a topic's publishers offer."""

    is_reliable: bool
    is_latched: bool

    def create_profile(self) -> QoSProfile:
        """Create the profile of a subscription with these policies."""
        return QoSProfile(
            depth=QUEUE_DEPTH,
            reliability=ReliabilityPolicy["RELIABLE" if self.is_reliable else "BEST_EFFORT"],
            durability=DurabilityPolicy["TRANSIENT_LOCAL" if self.is_latched else "VOLATILE"],
        )


class QosMatchingSubscription:
    """Fills a buffer from a topic. A fixed best-effort QoS would lose most large images.

    The executor thread owns it, except for the last message's timing, which belongs to the
    current receiver thread.
    """

    def __init__(self, node: Node, message_type: type, topic: str, buffer: MessageBuffer) -> None:
        self.topic = topic
        self._node = node
        self._message_type = message_type
        self._buffer = buffer
        self._subscription: ThreadedSubscription | None = None
        self._qos: PublisherQos | None = None
        self._last_timing: MessageTiming | None = None

    @property
    def is_subscribed(self) -> bool:
        """Whether the subscription exists, which it does only while there is a publisher."""
        return self._subscription is not None

    def has_publisher_of_type(self) -> bool:
        """Return whether a publisher of the topic uses this subscription's message type."""
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        suffix = f"/{self._message_type.__name__}"
        return any(publisher.topic_type.endswith(suffix) for publisher in publishers)

    def get_publisher_qos(self) -> PublisherQos | None:
        """Return the QoS that matches all publishers, or None if there is no publisher."""
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        profiles = [publisher.qos_profile for publisher in publishers]
        if not profiles:
            return None
        return PublisherQos(
            is_reliable=all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in profiles),
            is_latched=all(qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in profiles),
        )

    def match_publishers(self) -> None:
        """Subscribe, resubscribe or unsubscribe, if the publishers' QoS has changed."""
        qos = self.get_publisher_qos()
        if qos == self._qos:
            return
        self.unsubscribe()
        if qos:
            self._subscription = ThreadedSubscription(
                self._node, self._message_type, self.topic, qos.create_profile(), self._store_data
            )
            self._qos = qos

    def unsubscribe(self) -> None:
        """Close the subscription, if there is one."""
        if self._subscription:
            self._subscription.close()
        self._subscription = None
        self._qos = None

    def _store_data(self, data: bytes) -> None:
        create_timing = self._last_timing.create_next if self._last_timing else MessageTiming
        self._last_timing = create_timing(parse_stamp_ns(data), monotonic())
        self._buffer.append(SerializedMessage(self._message_type, data, self._last_timing))
