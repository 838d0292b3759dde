"""Single queries through the real node and model, over DDS."""

import signal
import subprocess
import sys

import cv2
import pytest
from geometry_msgs.msg import Point, PointStamped
from la3d_ros.msg import Query, Result
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import Header, String
from vision_msgs.msg import Detection2DArray, Detection3DArray, Point2D
from visualization_msgs.msg import MarkerArray

from la3d.ros_conversions.geometry import vector_to_array
from la3d.ros_conversions.images import message_to_rgb
from la3d_ros.tools.harness import create_camera_info, run_node_process
from support.ros_harness import (
    MOTORCYCLE_TEXT,
    QUERY_TOPIC,
    TEXT_TOPIC,
    create_header,
    create_rgb_message,
    get_labels,
    publish_frame,
    query_until_status,
    run_node_thread,
    set_parameters,
)

OUTPUT_TYPES = {
    "la3d/detections": Detection3DArray,
    "la3d/detections_2d": Detection2DArray,
    "la3d/markers": MarkerArray,
    "la3d/annotated": Image,
}


@pytest.fixture(scope="module")
def module_harness(detector):
    with run_node_thread(detector, max_frame_age=0) as harness:
        for topic, message_type in OUTPUT_TYPES.items():
            harness.subscribe(message_type, topic)
        yield harness


@pytest.fixture
def harness(module_harness, demo_scene):
    module_harness.publish_and_wait("camera_info", create_camera_info(demo_scene.camera))
    module_harness.header = publish_frame(
        module_harness, create_rgb_message(demo_scene.image, create_header())
    )
    query_until_status(module_harness, Result.INVALID_QUERY, Query())
    return module_harness


def wait_for_frame_outputs(harness, topic):
    """Return the messages on `topic` that belong to the test's frame, once there is one."""

    def get_header(message):
        return message.markers[0].header if isinstance(message, MarkerArray) else message.header

    def get_messages():
        messages = harness.received[topic]
        return [message for message in messages if get_header(message) == harness.header]

    harness.wait_until(get_messages)
    return get_messages()


def test_text_query_publishes_library_detections_on_every_topic(harness, detector, demo_scene):
    result = harness.send_query(TEXT_TOPIC, String(data="bench, motorcycle"))
    expected = detector.detect(demo_scene.image, demo_scene.camera, "bench, motorcycle")
    assert (result.status, result.header) == (Result.OK, harness.header)
    assert result.readings == ["any bench", "any motorcycle"] and result.run_time > 0
    assert get_labels(result) == [detection.label for detection in expected] != []
    assert list(result.prompts) == [detection.prompt for detection in expected]
    for message, detection in zip(result.detections, expected, strict=True):
        assert vector_to_array(message.bbox.center.position) == pytest.approx(
            detection.box.center, abs=1e-3
        )
    [message_3d] = wait_for_frame_outputs(harness, "la3d/detections")
    [message_2d] = wait_for_frame_outputs(harness, "la3d/detections_2d")
    [markers] = wait_for_frame_outputs(harness, "la3d/markers")
    [annotated] = wait_for_frame_outputs(harness, "la3d/annotated")
    assert (message_3d.detections, message_2d.detections) == (
        result.detections,
        result.detections_2d,
    )
    assert len(markers.markers) == 1 + 2 * len(expected)
    assert (message_to_rgb(annotated) != demo_scene.image).any()


def test_pixel_and_point_queries_detect_the_same_object(harness):
    by_pixel = harness.send_query("la3d/query/pixel", Point(x=400.0, y=220.0))
    click = PointStamped(header=Header(frame_id="optical"), point=Point(x=0.18, y=-0.07, z=2.0))
    by_point = harness.send_query("la3d/query/click", click)
    assert get_labels(by_pixel) == get_labels(by_point) == ["motorcycle"]
    assert by_point.query.pixels[0].x == pytest.approx(400, abs=2)


def test_box_query_uses_the_frame_with_its_stamp(harness, demo_scene):
    boxes = harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).detections_2d
    publish_frame(harness, create_rgb_message(0 * demo_scene.image, create_header()))
    result = harness.send_query(
        "la3d/query/boxes", Detection2DArray(header=harness.header, detections=boxes)
    )
    assert result.header == harness.header and get_labels(result) == ["motorcycle"] * len(boxes)
    unknown_stamp_result = harness.send_query(
        "la3d/query/boxes", Detection2DArray(header=create_header(), detections=boxes)
    )
    assert (
        unknown_stamp_result.status == Result.NO_FRAME and "stamp" in unknown_stamp_result.message
    )
    empty_result = harness.send_query("la3d/query/boxes", Detection2DArray(header=harness.header))
    assert (empty_result.status, empty_result.detections) == (Result.OK, [])


def test_lifted_boxes_keep_their_score_and_id(harness):
    [box] = harness.send_query(TEXT_TOPIC, String(data="nearest motorcycle")).detections_2d
    results = {}
    for score in (1.0, 0.02, 0.0, 85.0):
        box.id = "track 7"
        box.results[0].hypothesis.score = score
        boxes = Detection2DArray(header=harness.header, detections=[box])
        results[score] = harness.send_query("la3d/query/boxes", boxes)
    scores = {key: results[key].detections[0].results[0].hypothesis.score for key in (1, 0.02, 0)}
    assert scores[0.02] == pytest.approx(0.02 * scores[1])
    assert scores[0] == scores[1] > 0
    assert results[1].detections[0].id == results[1].detections_2d[0].id == "track 7"
    assert results[85].status == Result.INVALID_QUERY and "85" in results[85].message


def test_absent_object_gives_an_empty_array(harness):
    result = harness.send_query(QUERY_TOPIC, Query(id="42", phrases=["giraffe"]))
    assert (result.status, result.query.id) == (Result.OK, "42")
    assert wait_for_frame_outputs(harness, "la3d/detections")[0].detections == []


def test_invalid_query_reports_its_cause_and_publishes_no_boxes(harness):
    for topic, query, cause in (
        (TEXT_TOPIC, String(data="  "), "empty"),
        (TEXT_TOPIC, String(data="x" * 10**6), "limit"),
        (TEXT_TOPIC, String(data="cup between the benches"), "between"),
        (QUERY_TOPIC, Query(pixels=[Point2D(x=741.0, y=5.0)]), "outside the 741x500"),
        (QUERY_TOPIC, Query(box_names=["cup"]), "box_names"),
        ("la3d/query/click", PointStamped(header=Header(frame_id="map")), "'map'"),
        ("la3d/query/click", PointStamped(header=harness.header), "not in front"),
    ):
        result = harness.send_query(topic, query)
        assert result.status == Result.INVALID_QUERY and cause in result.message
    assert harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).detections
    assert len(wait_for_frame_outputs(harness, "la3d/detections")) == 1


def test_invalid_camera_reports_its_cause(harness, demo_scene):
    bad_encoding_image = create_rgb_message(demo_scene.image, create_header())
    bad_encoding_image.encoding = "xyz9"
    for image, cause in (
        (bad_encoding_image, "'xyz9'"),
        (create_rgb_message(demo_scene.image[:400], create_header()), "741x400"),
    ):
        publish_frame(harness, image)
        result = harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT)
        assert result.status == Result.BAD_CAMERA and cause in result.message
    publish_frame(harness, create_rgb_message(demo_scene.image, create_header()))
    harness.publish_and_wait("camera_info", CameraInfo())
    harness.wait_until(
        lambda: "uncalibrated" in harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).message
    )


def test_threshold_is_dynamic_and_validated(harness):
    assert (
        set_parameters(harness, threshold=1)
        and not harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).detections
    )
    assert not set_parameters(harness, threshold=2) and not set_parameters(
        harness, threshold="high"
    )
    assert not set_parameters(harness, model="other")
    assert (
        set_parameters(harness, threshold=0.3)
        and harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).detections
    )


def test_each_query_of_a_burst_gets_one_result(harness):
    results = harness.received["la3d/result"]
    results.clear()
    for index in range(1000):
        harness.get_publisher(Query, QUERY_TOPIC).publish(Query(id=str(index), phrases=["bench"]))
    harness.wait_until(lambda: len(results) >= 1000)
    assert sorted(int(result.query.id) for result in results) == list(range(1000))
    assert {result.status for result in results} == {Result.OK, Result.BUSY}


def test_process_handles_best_effort_compressed_camera_and_sigint(demo_scene):
    with run_node_process("-r", "image:=cam/image_raw") as harness:
        assert "cam/image_raw" in query_until_status(harness, Result.NO_FRAME).message
        jpeg = cv2.imencode(".jpg", demo_scene.image[..., ::-1])[1].tobytes()
        image_publisher = harness.get_publisher(
            CompressedImage, "cam/image_raw/compressed", qos_profile_sensor_data
        )
        image = CompressedImage(format="jpeg", data=jpeg)

        def publish_image():
            image.header = create_header()  # a repeated stamp would count as stale
            image_publisher.publish(image)

        camera_timer = harness.node.create_timer(0.1, publish_image)
        assert "cam/camera_info" in query_until_status(harness, Result.BAD_CAMERA).message
        harness.publish_and_wait("cam/camera_info", create_camera_info(demo_scene.camera))
        assert "motorcycle" in get_labels(query_until_status(harness, Result.OK))
        camera_timer.cancel()
        assert "max_frame_age" in query_until_status(harness, Result.NO_FRAME).message
        camera_timer.reset()
        query_until_status(harness, Result.OK)
        results = harness.received["la3d/result"]
        results.clear()
        for index in range(5):
            harness.get_publisher(Query, QUERY_TOPIC).publish(
                Query(id="slow", phrases=[f"odd thing {index}"])
            )
        assert (
            harness.send_query(QUERY_TOPIC, Query(stamp=create_header().stamp)).status
            == Result.NO_FRAME
        )
        harness.process.send_signal(signal.SIGINT)
        harness.wait_until(lambda: len(results) == 6)
        assert results[-1].status == Result.CANCELLED and harness.process.wait(60) == 0


def test_demo_prints_detections_and_writes_an_image(tmp_path):
    command = [sys.executable, "-m", "la3d_ros.examples.demo"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    assert "motorcycle" in output.stdout and "Click" in output.stdout
    assert (tmp_path / "demo.png").exists()


def test_trained_vlm_runs_in_the_node(smoke_model, demo_scene):
    with run_node_thread(None, model=str(smoke_model), max_frame_age=0) as harness:
        harness.publish_and_wait("camera_info", create_camera_info(demo_scene.camera))
        publish_frame(harness, create_rgb_message(demo_scene.image, create_header()))
        result = query_until_status(harness, Result.OK, Query(pixels=[Point2D(x=300.0, y=200.0)]))
    assert get_labels(result) == ["object"] and result.detections[0].bbox.center.position.z > 0
