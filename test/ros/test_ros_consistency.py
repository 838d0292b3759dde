"""Camera messages that contradict each other are corrected or rejected."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import Transform, TransformStamped, Vector3
from la3d_ros.msg import Query, Result
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, RegionOfInterest
from std_msgs.msg import Header, String

from la3d.errors import BadCameraError
from la3d.geometry.poses import Pose
from la3d.ros_conversions.camera_frame import CameraFrame, CameraOptions
from la3d.ros_conversions.camera_info import parse_camera_info
from la3d.ros_conversions.detections import result_to_detections
from la3d_ros.examples.approach import compute_approach_pose
from la3d_ros.tools.harness import create_camera_info
from support.builders import VGA, create_box
from support.ros_harness import (
    QUERY_TOPIC,
    create_header,
    create_rgb_message,
    get_buffered_camera_infos,
    publish_frame,
    query_until_status,
    run_node_thread,
)

NEAREST_QUERY = Query(phrases=["nearest motorcycle"])
BASELINE_M = 0.12


def create_info(camera, frame_id="", baseline_m=0.0):
    info = create_camera_info(camera)
    info.header.frame_id = frame_id
    info.p[3] = -camera.fx * baseline_m
    return info


def create_camera_frame(image_frame, info, neighbor_x=None, **options):
    image = create_rgb_message(np.zeros((480, 640, 3), np.uint8), create_header(image_frame))
    neighbors = [] if neighbor_x is None else [Pose(position=np.array([neighbor_x, 0, 0]))]
    return CameraFrame.from_messages(
        image, info, CameraOptions(**options), None, lambda _: neighbors
    )


def create_depth_message(depth, message_header):
    height, width = depth.shape
    data = depth.astype(np.float32).tobytes()
    shape = {"height": height, "width": width, "step": 4 * width}
    return Image(header=message_header, encoding="32FC1", data=data, **shape)


def wait_for_diagnostic(harness, reports, text):
    harness.wait_until(lambda: reports and text in reports[-1].status[0].message, 30)
    return reports[-1].status[0]


def test_off_center_principal_point_requires_roi_or_cropped():
    info = create_camera_info(replace(VGA, cx=160, cy=120))
    with pytest.raises(BadCameraError, match="principal point"):
        parse_camera_info(info, "raw")
    assert parse_camera_info(info, "raw", cropped=True).camera.cx == 160
    info.roi = RegionOfInterest(width=320, height=240)
    with pytest.raises(BadCameraError, match="principal point"):
        parse_camera_info(info, "raw")
    info = create_camera_info(VGA)
    info.roi = RegionOfInterest(x_offset=400, width=240, height=100)
    parse_camera_info(info, "raw").camera.check_plausible()


@pytest.mark.parametrize(
    ("image_frame", "info_frame", "neighbor_x", "stereo_frame", "expected_x"),
    [
        ("left_optical", "left_optical", None, "auto", BASELINE_M),
        ("infra2_optical", "infra1_optical", None, "auto", 0),
        ("zed_right_camera_optical_frame", "zed_right_camera_optical_frame", None, "auto", 0),
        ("right_wrist_stereo_optical", "right_wrist_stereo_optical", None, "auto", BASELINE_M),
        ("cam_c", "cam_c", -BASELINE_M, "auto", 0),
        ("right_optical", "right_optical", BASELINE_M, "auto", BASELINE_M),
        ("cam_c", "cam_b", None, "own", 0),
        ("right_optical", "right_optical", None, "shared", BASELINE_M),
    ],
)
def test_second_stereo_camera_reports_in_its_header_frame(
    image_frame, info_frame, neighbor_x, stereo_frame, expected_x
):
    info = create_info(VGA, info_frame, BASELINE_M)
    frame = create_camera_frame(image_frame, info, neighbor_x, stereo_frame=stereo_frame)
    assert frame.header.frame_id == image_frame
    assert frame.sensor_frame.camera_pose.position == pytest.approx([expected_x, 0, 0])


def test_tf_identifies_the_stereo_camera_frame(detector, demo_scene):
    tf2_ros = pytest.importorskip("tf2_ros", reason="needs ROS's tf2_ros")
    with run_node_thread(detector, max_frame_age=0) as harness:

        def query_center_x():
            return result_to_detections(harness.send_query(QUERY_TOPIC, NEAREST_QUERY))[
                0
            ].box.center[0]

        publish_frame(
            harness,
            create_rgb_message(demo_scene.image),
            create_info(demo_scene.camera, "", BASELINE_M),
        )
        shared_x = query_center_x()
        offset = Transform(translation=Vector3(x=BASELINE_M))
        broadcaster = tf2_ros.StaticTransformBroadcaster(harness.node)
        broadcaster.sendTransform(
            TransformStamped(
                header=create_header("first"), child_frame_id="optical", transform=offset
            )
        )
        harness.wait_until(lambda: query_center_x() == pytest.approx(shared_x - BASELINE_M), 30)


@pytest.mark.parametrize("baseline_m", [0, BASELINE_M])
def test_camera_info_of_another_frame_is_rejected(baseline_m):
    info = create_info(VGA, "rear", baseline_m)
    with pytest.raises(BadCameraError, match="different cameras"):
        create_camera_frame("front", info)
    assert create_camera_frame("front", info, frame_id="rear").header.frame_id == "rear"


def test_two_cameras_on_one_topic_use_their_own_calibration(detector, demo_scene):
    with run_node_thread(detector, max_frame_age=0) as harness:
        publish_frame(harness, create_rgb_message(demo_scene.image), demo_scene.camera)
        expected = harness.send_query(QUERY_TOPIC, NEAREST_QUERY).detections
        second_publisher = harness.node.create_publisher(CameraInfo, "camera_info", 1)
        harness.wait_until(second_publisher.get_subscription_count)
        zoomed = replace(demo_scene.camera, fx=2000, fy=2000)
        for count, frame_id in enumerate(("rear", "optical"), 2):
            second_publisher.publish(create_info(zoomed, frame_id))
            harness.wait_until(lambda count=count: len(get_buffered_camera_infos(harness)) == count)
            assert harness.send_query(QUERY_TOPIC, NEAREST_QUERY).detections == expected
        harness.publish_and_wait("camera_info", create_info(demo_scene.camera, "optical"))
        publish_frame(harness, create_rgb_message(demo_scene.image))
        second_publisher.publish(create_info(zoomed, "optical"))
        assert (
            "different calibrations"
            in query_until_status(harness, Result.BAD_CAMERA, NEAREST_QUERY).message
        )


def test_stopped_depth_topic_fails_queries_and_warns_in_diagnostics(detector, demo_scene):
    unstamped = Header(frame_id="optical")
    image = create_rgb_message(demo_scene.image, unstamped)
    messages = {
        "image": image,
        "depth": create_depth_message(demo_scene.ground_truth_depth, unstamped),
    }
    with run_node_thread(detector, max_frame_age=1, intrinsics=[995, 995, 311, 255]) as harness:
        reports = harness.subscribe(DiagnosticArray, "/diagnostics")
        publishers = {topic: harness.get_publisher(Image, topic) for topic in messages}

        def publish_messages():
            for topic, message in messages.items():
                publishers[topic].publish(message)

        harness.node.create_timer(0.2, publish_messages)
        assert list(query_until_status(harness, Result.OK, NEAREST_QUERY).measured) == [True]
        wait_for_diagnostic(harness, reports, "ready")
        del messages["depth"]
        assert wait_for_diagnostic(harness, reports, "/depth").level == DiagnosticStatus.WARN
        assert "/depth" in query_until_status(harness, Result.NO_FRAME, NEAREST_QUERY).message


def test_repeated_stamp_makes_frames_stale(detector, demo_scene):
    image = create_rgb_message(demo_scene.image)
    with run_node_thread(detector, max_frame_age=1, intrinsics=[995, 995, 311, 255]) as harness:
        publisher = harness.get_publisher(Image, "image")
        harness.node.create_timer(0.1, lambda: publisher.publish(image))
        harness.wait_until(
            lambda: "repeats its stamp" in harness.send_query(QUERY_TOPIC, Query()).message, 30
        )


def test_compressed_topic_of_any_name_works_with_explicit_camera_info(detector, demo_scene):
    remappings = "image:=camera/jpeg", "camera_info:={namespace}/camera_info"
    data = cv2.imencode(".jpg", demo_scene.image[..., ::-1])[1].tobytes()
    with run_node_thread(detector, remappings, max_frame_age=0) as harness:
        image = CompressedImage(header=create_header(), format="jpeg", data=data)
        publish_frame(harness, image, demo_scene.camera, "camera/jpeg")
        assert len(harness.send_query(QUERY_TOPIC, NEAREST_QUERY).detections) == 1


def test_diagnostics_escape_control_characters(detector):
    with run_node_thread(detector) as harness:
        reports = harness.subscribe(DiagnosticArray, "/diagnostics")
        harness.publish_and_wait("la3d/watch", String(data="cup\x1b[2J"))
        harness.wait_until(lambda: reports and reports[-1].status[0].values[-1].value)
        assert reports[-1].status[0].values[-1].value == "cup\\x1b[2J"


@pytest.mark.parametrize("center", [(0, 0.7, 0.6), (0.2, 0.7, 0.3), (0, 0.7, 0)])
def test_approach_pose_is_never_behind_the_camera(center):
    pose = compute_approach_pose(create_box(center, dimensions=(0.4, 0.6, 0.4)))
    assert pose.position == pytest.approx([0, 1, 0]) and pose.rotation[2, 0] > 0.8
