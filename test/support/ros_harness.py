"""Runs the real node on a thread of the test process, so that tests reuse one loaded model."""

from contextlib import contextmanager, nullcontext
from itertools import count
from threading import Event, Thread
from unittest.mock import patch

import numpy as np
import rclpy
from builtin_interfaces.msg import Time
from la3d_ros.action import Locate
from la3d_ros.msg import Query, Result
from rcl_interfaces.srv import SetParameters
from rclpy.action import ActionClient
from rclpy.parameter import Parameter
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header, String

from la3d import Detector
from la3d.ros_conversions.detections import result_to_detections
from la3d.ros_conversions.images import create_image_message
from la3d_ros.conversions import create_message
from la3d_ros.node import DetectorNode
from la3d_ros.tools.harness import RESULT_TOPIC, create_camera_info, open_local_harness

TEXT_TOPIC = "la3d/query/text"
QUERY_TOPIC = "la3d/query"
MOTORCYCLE_TEXT = String(data="motorcycle")
_stamp_seconds = count(1)


@contextmanager
def run_node_thread(detector, remappings=(), **parameters):
    """Yield a harness with a `detector_node`. If `detector` is None, the node loads its own."""
    load_patch = nullcontext()
    if detector:
        node_detector = Detector(detector.model)
        node_detector.warm_up = lambda: None
        load_patch = patch.object(Detector, "load", return_value=node_detector)
    with open_local_harness() as harness:
        context = rclpy.Context()
        rclpy.init(args=[], context=context)
        overrides = [Parameter(name, value=value) for name, value in parameters.items()]
        rules = [rule.format(namespace=harness.namespace) for rule in remappings]
        arguments = [argument for rule in rules for argument in ("-r", rule)]
        node = DetectorNode(
            context=context,
            namespace=harness.namespace,
            parameter_overrides=overrides,
            cli_args=["--ros-args", *arguments],
        )
        with load_patch:
            assert node.start()
        stop_event = Event()
        thread = Thread(target=node.run, args=[stop_event])
        thread.start()
        harness.detector_node = node
        try:
            harness.wait_for_node()
            yield harness
        finally:
            stop_event.set()
            thread.join()
            node.destroy_node()
            context.shutdown()


def create_header(frame_id="optical"):
    """Create a header whose stamp is one second after the previous call's."""
    return Header(stamp=Time(sec=next(_stamp_seconds), nanosec=7), frame_id=frame_id)


def create_rgb_message(image, header=None):
    return create_image_message(create_message, image, header or create_header())


def get_labels(result):
    return [detection.results[0].hypothesis.class_id for detection in result.detections]


def get_nearest_range(result):
    assert result.status == Result.OK, result.message
    return np.linalg.norm(result_to_detections(result)[0].box.center)


def get_buffered_camera_infos(harness):
    return harness.detector_node._camera.camera_infos.messages


def query_until_status(harness, status, query=MOTORCYCLE_TEXT):
    """Repeat `query` until its Result has `status`, since a query may arrive before its image."""
    topic = TEXT_TOPIC if isinstance(query, String) else QUERY_TOPIC
    harness.wait_until(lambda: harness.send_query(topic, query).status == status, 60)
    return harness.received[RESULT_TOPIC][-1]


def publish_frame(harness, image, camera=None, topic="image"):
    """Publish `image` and any Camera or CameraInfo, and return the header once the node has it."""
    if camera:
        info = camera if isinstance(camera, CameraInfo) else create_camera_info(camera)
        info.header = image.header

        def is_info_buffered():
            infos = get_buffered_camera_infos(harness)
            return infos and infos[-1].deserialize().header == info.header

        harness.publish_and_wait("camera_info", info)
        harness.wait_until(is_info_buffered)
    harness.publish_and_wait(topic, image)
    probe = Query(stamp=image.header.stamp)  # it is empty, so the model does not run
    harness.wait_until(lambda: harness.send_query(QUERY_TOPIC, probe).status != Result.NO_FRAME, 20)
    return image.header


def wait_for_future(harness, future):
    harness.wait_until(future.done)
    return future.result()


def call_service(harness, service_type, name, request):
    client = harness.node.create_client(service_type, name)
    harness.wait_until(client.service_is_ready)
    return wait_for_future(harness, client.call_async(request))


def set_parameters(harness, **values):
    """Return whether the node accepted all `values`."""
    parameters = [Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]
    request = SetParameters.Request(parameters=parameters)
    response = call_service(harness, SetParameters, "la3d/set_parameters", request)
    return all(result.successful for result in response.results)


def create_action_client(harness):
    client = ActionClient(harness.node, Locate, "la3d/locate")
    harness.wait_until(client.server_is_ready)
    return client
