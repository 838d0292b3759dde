"""Message buffers and frame selection, without a model or an executor."""

from time import monotonic

import pytest
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image

from la3d.ros_conversions.synchronization import MessageTiming
from la3d_ros.camera import message_buffer
from la3d_ros.camera.message_buffer import MessageBuffer, SerializedMessage, parse_stamp_ns
from la3d_ros.camera.subscriber import CameraSubscriber
from la3d_ros.parameters import Parameters
from la3d_ros.tools.harness import open_local_harness


def create_serialized_image(stamp_s):
    image = Image()
    image.header.stamp.sec = stamp_s
    image.header.frame_id = "optical"
    data = serialize_message(image)
    return SerializedMessage(Image, data, MessageTiming(parse_stamp_ns(data), monotonic()))


def test_header_is_read_without_deserialization():
    image = create_serialized_image(3)
    assert (image.timing.stamp_ns, image.frame_id) == (3 * 10**9, "optical")


@pytest.mark.parametrize(("max_bytes", "expected_count"), [(2**20, 150), (1, 1)])
def test_buffer_drops_oldest_messages_at_its_limits(monkeypatch, max_bytes, expected_count):
    monkeypatch.setattr(message_buffer, "MAX_BUFFER_BYTES", max_bytes)
    buffer = MessageBuffer()
    images = [create_serialized_image(stamp_s) for stamp_s in range(200)]
    for image in images:
        buffer.append(image)
    assert list(buffer.messages) == images[-expected_count:]


def test_jump_back_is_handled_once_before_the_new_frame_is_selected():
    jumps = []
    with open_local_harness() as harness:
        camera = CameraSubscriber(
            harness.node, "auto", [], on_frame=lambda: None, on_jump_back=lambda: jumps.append(True)
        )
        camera.images.append(create_serialized_image(100))
        image = create_serialized_image(1)
        camera.images.append(image)
        assert camera.images.messages == (image,)
        assert camera.select_frame(Parameters(max_frame_age=0)).image is image
        assert len(jumps) == 1
        harness.spin_for(0.1)
        assert len(jumps) == 1
