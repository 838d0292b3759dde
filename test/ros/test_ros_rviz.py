"""The interfaces for RViz, rqt_image_view, the example clients and TF."""

import os
import subprocess
import sys

import numpy as np
import pytest
from geometry_msgs.msg import Point, PointStamped, Transform, TransformStamped
from la3d_ros.msg import Result
from sensor_msgs.msg import Image, PointCloud2
from std_msgs.msg import Header, String
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import InteractiveMarkerFeedback, MarkerArray
from visualization_msgs.srv import GetInteractiveMarkers

from la3d.geometry.poses import BODY_IN_OPTICAL, Pose
from la3d.geometry.rotations import rotation_about_axis
from la3d.ros_conversions.detections import messages_to_detection, result_to_detections
from la3d.ros_conversions.geometry import create_point_message, create_quaternion_message
from la3d_ros.conversions import create_message
from support.ros_harness import (
    MOTORCYCLE_TEXT,
    TEXT_TOPIC,
    call_service,
    create_header,
    create_rgb_message,
    get_labels,
    publish_frame,
    run_node_thread,
    set_parameters,
)

CLICK_TOPIC = "la3d/query/click"
FUEL_TANK_PIXEL = (400, 220)


@pytest.fixture(scope="module")
def module_harness(detector):
    with run_node_thread(detector, max_frame_age=0) as harness:
        harness.clouds = harness.subscribe(PointCloud2, "la3d/picture")
        harness.markers = harness.subscribe(MarkerArray, "la3d/markers")
        harness.domain = os.environ["ROS_DOMAIN_ID"]
        yield harness


@pytest.fixture
def harness(module_harness, demo_scene):
    module_harness.header = publish_displayed_frame(
        module_harness, demo_scene.image, demo_scene.camera
    )
    return module_harness


def publish_displayed_frame(harness, image, camera, header=None):
    header = publish_frame(harness, create_rgb_message(image, header), camera)
    harness.wait_until(lambda: harness.clouds and harness.clouds[-1].header == header)
    return header


def find_cloud_point(cloud, camera, pixel):
    """Return the position and the RGB color of the point that projects nearest to `pixel`."""
    rows = np.frombuffer(cloud.data, "<f4").reshape(-1, 4)
    index = np.abs(camera.project(rows[:, :3]) - pixel).sum(axis=1).argmin()
    return rows[index, :3].astype(float), rows[index, 3:].view(np.uint8)[2::-1]


def test_cloud_click_uses_the_displayed_frame(harness, demo_scene):
    point, color = find_cloud_point(harness.clouds[-1], demo_scene.camera, FUEL_TANK_PIXEL)
    assert color == pytest.approx(demo_scene.image[219:222, 399:402].mean(axis=(0, 1)), abs=40)
    header = Header(stamp=harness.node.get_clock().now().to_msg(), frame_id="optical")
    publish_displayed_frame(harness, 0 * demo_scene.image, demo_scene.camera)
    result = harness.send_query(
        CLICK_TOPIC, PointStamped(header=header, point=create_point_message(create_message, point))
    )
    assert result.header == harness.header and get_labels(result) == ["motorcycle"]


def test_rqt_click_uses_the_clicked_image(harness, demo_scene):
    annotated_images = harness.subscribe(Image, "la3d/annotated")
    click = Point(x=400.0, y=220.0)
    harness.wait_until(
        lambda: (
            get_labels(harness.send_query("image_mouse_left", click)) == ["motorcycle"]
            and annotated_images
        )
    )
    publish_displayed_frame(harness, 0 * demo_scene.image, demo_scene.camera)
    assert harness.send_query("la3d/annotated_mouse_left", click).header == harness.header


def test_failures_and_empty_results_publish_a_notice_marker(harness):
    for text, expected_text in (
        ("cup between the benches", "cannot use"),
        ("giraffe", "Nothing found"),
    ):
        harness.send_query(TEXT_TOPIC, String(data=text))
        harness.wait_until(
            lambda expected_text=expected_text: (
                harness.markers and expected_text in harness.markers[-1].markers[-1].text
            )
        )
        assert harness.markers[-1].markers[-1].header.frame_id == "optical"


def test_console_and_approach_examples_print_results(harness, tmp_path):
    def run_example(name, *arguments, input_text=None):
        command = [sys.executable, "-m", f"la3d_ros.examples.{name}", *arguments]
        command += ["--ros-args", "-r", f"__ns:={harness.namespace}"]
        environment = os.environ | {"HOME": str(tmp_path), "ROS_DOMAIN_ID": harness.domain}
        options = {"env": environment, "capture_output": True, "text": True, "timeout": 90}
        return subprocess.run(command, input=input_text, check=True, **options).stdout

    output = run_example("console", input_text="Motorcycle\n\nnot a dog\n/stop\n")
    assert all(
        expected_text in output
        for expected_text in ("any motorcycle", "z (m)", "cannot use", "Not watching")
    )
    assert "frame_id='optical'" in run_example("approach", "nearest", "motorcycle")
    harness.spin_for(0.2)


def test_menu_submits_preset_and_recent_phrases(harness):
    pytest.importorskip("interactive_markers", reason="needs ROS's interactive_markers")

    def get_menu_entries():
        name = "la3d/menu/get_interactive_markers"
        request = GetInteractiveMarkers.Request()
        [marker] = call_service(harness, GetInteractiveMarkers, name, request).markers
        assert all(entry.command_type == entry.FEEDBACK for entry in marker.menu_entries)
        return {entry.title: entry.id for entry in marker.menu_entries if not entry.parent_id}

    harness.send_query(TEXT_TOPIC, String(data="red motorcycle"))
    harness.wait_until(lambda: "red motorcycle" in get_menu_entries())
    for phrase in ("chair", "red motorcycle"):
        choice = InteractiveMarkerFeedback(
            marker_name="menu", menu_entry_id=get_menu_entries()[phrase]
        )
        choice.event_type = choice.MENU_SELECT
        assert harness.send_query("la3d/menu/feedback", choice).query.phrases == [phrase]


def test_tf_is_used_at_the_image_stamp_and_reset_after_a_time_jump(harness, demo_scene):
    tf2_ros = pytest.importorskip("tf2_ros", reason="needs ROS's tf2_ros")
    from tf2_msgs.msg import TFMessage

    def publish_robot_pose(header, x, yaw):
        rotation = rotation_about_axis(2, yaw) @ rotation_about_axis(1, 0.25)
        pose = Pose(rotation, np.array([x, 0, 1.1])) @ BODY_IN_OPTICAL.inverse()
        transform = Transform(
            translation=create_point_message(create_message, pose.position, "Vector3"),
            rotation=create_quaternion_message(create_message, pose.rotation),
        )
        stamped = TransformStamped(
            header=Header(stamp=header.stamp, frame_id="map"),
            child_frame_id="optical",
            transform=transform,
        )
        harness.publish_and_wait("/tf", TFMessage(transforms=[stamped]))
        return pose

    assert set_parameters(harness, ground_frame="map", target_frame="map")
    target_arrays = harness.subscribe(Detection3DArray, "la3d/detections_target")
    result_without_tf = harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT)
    assert (
        result_without_tf.detections
        and "target frame" in result_without_tf.message
        and not target_arrays
    )
    loop_header = create_header()
    first_header = create_header()
    second_header = create_header()
    pose = publish_robot_pose(first_header, 5.0, 1.0)
    publish_robot_pose(second_header, 6.0, 1.6)
    publish_displayed_frame(harness, demo_scene.image, demo_scene.camera, first_header)
    point = pose.apply(find_cloud_point(harness.clouds[-1], demo_scene.camera, FUEL_TANK_PIXEL)[0])
    publish_displayed_frame(harness, 0 * demo_scene.image, demo_scene.camera, second_header)
    header = Header(stamp=harness.node.get_clock().now().to_msg(), frame_id="map")
    result = harness.send_query(
        CLICK_TOPIC, PointStamped(header=header, point=create_point_message(create_message, point))
    )
    assert (result.status, result.message, result.header) == (Result.OK, "", first_header)
    assert get_labels(result) == ["motorcycle"]
    harness.wait_until(lambda: target_arrays)
    assert target_arrays[0].header == Header(stamp=first_header.stamp, frame_id="map")
    detection = result_to_detections(result)[0]
    target_detection = messages_to_detection(
        target_arrays[0].detections[0], result.detections_2d[0], False, 0
    )
    assert target_detection.box.corners() == pytest.approx(pose.apply(detection.box.corners()))
    assert target_detection.covariance[:3, :3] == pytest.approx(
        pose.rotation @ detection.covariance[:3, :3] @ pose.rotation.T
    )
    assert target_detection.box.rotation[:, 1] == pytest.approx([0, 0, -1], abs=1e-6)

    publish_displayed_frame(harness, demo_scene.image, demo_scene.camera, loop_header)
    harness.wait_until(
        lambda: (
            publish_robot_pose(loop_header, 0.0, 0.0)
            and not harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).message
        )
    )
    buffer = tf2_ros.Buffer()
    listener = tf2_ros.TransformListener(buffer, harness.node)
    view_frame_id = f"{harness.namespace[1:]}/la3d_view"
    harness.wait_until(lambda: buffer.can_transform(view_frame_id, "optical", tf2_ros.Time()))
    listener.unregister()
    assert set_parameters(harness, ground_frame="", target_frame="")
