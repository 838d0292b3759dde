"""Subscribes to a camera's image, depth and CameraInfo topics, and selects frames from them."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from la3d.errors import InputError
from la3d.ros_conversions.camera_info import get_camera_info_topic, infer_image_state
from la3d.ros_conversions.geometry import Message
from la3d.ros_conversions.synchronization import MAX_DEPTH_SKEW_S, find_matching_depth
from la3d_ros.camera.frame_messages import CameraInfoHistory, FrameMessages
from la3d_ros.camera.message_buffer import MIN_TIME_JUMP_NS, MessageBuffer, SerializedMessage
from la3d_ros.camera.subscription import QosMatchingSubscription
from la3d_ros.parameters import Parameters

MAX_STAMP_LAG_S = 600  # a stamp that lags by more comes from another clock, such as a bag's


class NoFrameError(InputError):
    """No buffered image fits the query."""


def _resolve_info_topic(node: Node, image_topic: str, arguments: Sequence[str]) -> str:
    """Use the topic beside the image, unless `camera_info` is remapped."""
    info_topic: str = node.resolve_topic_name("camera_info")
    if info_topic != node.resolve_topic_name("camera_info", only_expand=True):
        return info_topic
    # rclpy does not expose a remapping that resolves to the default name.
    if any(re.fullmatch(r"(\S+:)?/?camera_info:=/.+", argument) for argument in arguments):
        return info_topic
    return get_camera_info_topic(image_topic)


class CameraSubscriber:
    """The node's camera. The executor thread owns it, and receiver threads fill its buffers.

    Attributes:
        base_image_topic: The image topic, without the `/compressed` suffix.
        images: The buffered color images.
        camera_infos: The buffered CameraInfo messages.
    """

    def __init__(
        self,
        node: Node,
        transport: str,
        arguments: Sequence[str],
        *,
        on_frame: Callable[[], None],
        on_jump_back: Callable[[], None],
    ) -> None:
        """Resolve the topics. `update_subscriptions` subscribes to them.

        Args:
            node: The node whose `image`, `camera_info` and `depth` topics to use.
            transport: `auto`, `raw` or `compressed`.
            arguments: The node's command line.
            on_frame: Called on a receiver thread after each color or depth image.
            on_jump_back: Called on the executor thread when the image stamps jump back, before
                any image from after the jump is selected.
        """
        image_topic: str = node.resolve_topic_name("image")
        info_topic = _resolve_info_topic(node, image_topic, arguments)
        self.base_image_topic = image_topic.removesuffix("/compressed")
        compressed_topic = node.resolve_topic_name(f"{self.base_image_topic}/compressed")
        depth_topic = node.resolve_topic_name("depth")
        self._transport = transport if image_topic == self.base_image_topic else "compressed"
        self._node = node
        self._on_jump_back = on_jump_back
        self._handled_jump_time_s = -math.inf

        jump_guard = node.create_guard_condition(self._handle_jump_back)
        self.images = MessageBuffer(
            clear_on_jump_back=True, on_jump_back=jump_guard.trigger, on_message=on_frame
        )
        self.camera_infos = MessageBuffer()
        self._depth_images = MessageBuffer(clear_on_jump_back=True, on_message=on_frame)

        self._raw = QosMatchingSubscription(node, Image, self.base_image_topic, self.images)
        self._compressed = QosMatchingSubscription(
            node, CompressedImage, compressed_topic, self.images
        )
        self._compressed_on_base = QosMatchingSubscription(
            node, CompressedImage, self.base_image_topic, self.images
        )
        self._image_subscriptions = (self._raw, self._compressed, self._compressed_on_base)
        self._info = QosMatchingSubscription(node, CameraInfo, info_topic, self.camera_infos)
        self._depth = QosMatchingSubscription(node, Image, depth_topic, self._depth_images)

    @property
    def image_topic(self) -> str:
        """The topic on which images arrive, or are expected."""
        is_compressed = self._transport == "compressed" or self._compressed.is_subscribed
        if is_compressed and not self._compressed_on_base.is_subscribed:
            return self._compressed.topic
        return self.base_image_topic

    def update_subscriptions(self) -> None:
        """Match the transport and the QoS of the current publishers."""
        selected = self._select_image_subscription()
        # Unsubscribe first, since a topic can have only one type at a time.
        for subscription in self._image_subscriptions:
            if subscription is not selected:
                subscription.unsubscribe()
        for subscription in (selected, self._info, self._depth):
            subscription.match_publishers()

    def unsubscribe_all(self) -> None:
        """Unsubscribe and drop the images. The calibration stays, since it may be sent once."""
        for subscription in (*self._image_subscriptions, self._info, self._depth):
            subscription.unsubscribe()
        self.images.clear()
        self._depth_images.clear()

    def get_missing_topics(self, parameters: Parameters) -> list[str]:
        """Return the topics whose lack of recent messages would make a query fail."""
        max_age_s = parameters.max_frame_age or math.inf
        missing_topics = []
        images = self.images.messages
        if not images or self.compute_age_s(images[-1]) > max_age_s:
            missing_topics.append(self.image_topic)
        if not self.camera_infos.messages and not any(parameters.intrinsics):
            missing_topics.append(self._info.topic)
        depths = self._depth_images.messages
        has_recent_depth = bool(depths) and monotonic() - depths[-1].timing.arrival_s < max_age_s
        if self._depth.is_subscribed and not has_recent_depth:
            missing_topics.append(self._depth.topic)
        return list(dict.fromkeys(missing_topics))

    def get_frame_error(self, parameters: Parameters) -> str:
        """Return why `select_frame` would fail now, or an empty string."""
        try:
            self.select_frame(parameters)
        except NoFrameError as error:
            return str(error)
        return ""

    def is_stereo(self) -> bool:
        """Return whether the latest CameraInfo has a baseline."""
        infos = self.camera_infos.messages
        return bool(infos) and bool(infos[-1].deserialize().p[[3, 7]].any())

    def compute_age_s(self, image: SerializedMessage) -> float:
        """Return the time since the stamp of `image` first arrived, or its lag if that is more."""
        timing = image.timing
        since_arrival_s = monotonic() - timing.arrival_s + timing.frozen_s
        lag_s = (self._node.get_clock().now().nanoseconds - timing.stamp_ns) / 1e9
        is_same_clock = timing.stamp_ns != 0 and lag_s < MAX_STAMP_LAG_S
        return max(since_arrival_s, lag_s if is_same_clock else 0)

    def select_frame(self, parameters: Parameters, stamp_ns: int = 0) -> FrameMessages:
        """Select a buffered image, with its depth image if the depth topic has a publisher.

        Args:
            parameters: The node's parameters.
            stamp_ns: The image's stamp, or 0 for the newest image whose depth has arrived.

        Raises:
            NoFrameError: There is no such image, or the newest is older than `max_frame_age`.
        """
        images = self.images.messages
        self._handle_jump_back()  # its guard condition may not have run yet
        if not images:
            raise NoFrameError(f"no image has arrived on {self.image_topic}")
        candidates = [image for image in images if stamp_ns in (0, image.timing.stamp_ns)]
        if not candidates:
            raise NoFrameError(
                f"none of the last {len(images)} images on {self.image_topic} has the stamp "
                f"{stamp_ns // 10**9}.{stamp_ns % 10**9:09}"
            )
        for image in reversed(candidates):
            depth = self._find_depth(image)
            if depth or not self._depth.is_subscribed:
                if not stamp_ns:
                    self._check_age(image, parameters.max_frame_age, image is candidates[-1])
                return replace(self.attach_calibration(image, parameters), depth=depth)
        raise NoFrameError(
            f"no depth image on {self._depth.topic} is within {1000 * MAX_DEPTH_SKEW_S:g} ms "
            f"of a buffered image on {self.image_topic}"
        )

    def attach_calibration(
        self, image: SerializedMessage | Message, parameters: Parameters
    ) -> FrameMessages:
        """Pair `image`, which may be any image of this camera, with the camera's calibration."""
        image_state = infer_image_state(self.base_image_topic, parameters.image_state)
        options = replace(parameters.camera_options, image_state=image_state)
        if any(parameters.intrinsics):
            return FrameMessages(image, tuple(parameters.intrinsics), options)
        publisher_count = self._node.count_publishers(self._info.topic)
        history = CameraInfoHistory(self._info.topic, self.camera_infos.messages, publisher_count)
        return FrameMessages(image, history, options)

    def _select_image_subscription(self) -> QosMatchingSubscription:
        if self._compressed_on_base.has_publisher_of_type():
            return self._compressed_on_base
        if self._transport != "auto":
            return self._raw if self._transport == "raw" else self._compressed
        # DDS loses most large images that are sent best effort.
        raw_qos = self._raw.get_publisher_qos()
        if raw_qos and raw_qos.is_reliable:
            return self._raw
        return self._compressed if self._compressed.get_publisher_qos() else self._raw

    def _check_age(self, image: SerializedMessage, max_age_s: float, is_newest: bool) -> None:
        age_s = self.compute_age_s(image)
        if 0 < max_age_s < age_s:
            depth_note = "" if is_newest else f" with depth on {self._depth.topic}"
            frozen_note = ", and the camera repeats its stamp" if image.timing.frozen_s else ""
            raise NoFrameError(
                f"the last image on {self.image_topic}{depth_note} is {age_s:.1f} s old"
                f"{frozen_note}; `max_frame_age` is {max_age_s:g}"
            )

    def _find_depth(self, image: SerializedMessage) -> SerializedMessage | None:
        # Depth images from before a jump back have stamps that will occur again.
        min_arrival_s = self.images.jump_time_s - MIN_TIME_JUMP_NS / 1e9
        candidates = (
            (depth.timing, depth)
            for depth in self._depth_images.messages
            if depth.timing.arrival_s > min_arrival_s
        )
        return find_matching_depth(image.timing, candidates)

    def _handle_jump_back(self) -> None:
        jump_time_s = self.images.jump_time_s
        if jump_time_s != self._handled_jump_time_s:
            self._handled_jump_time_s = jump_time_s
            self._on_jump_back()
