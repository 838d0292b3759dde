"""Conversions between ROS messages and library types, without a running node."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from ament_index_python import get_package_share_path
from hypothesis import given
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, RegionOfInterest
from std_msgs.msg import Header
from visualization_msgs.msg import Marker

from la3d.errors import BadCameraError
from la3d.ros_conversions.camera_info import infer_image_state, parse_camera_info
from la3d.ros_conversions.detections import create_detection_messages, messages_to_detection
from la3d.ros_conversions.geometry import vector_to_array
from la3d.ros_conversions.markers import create_markers
from la3d_ros.conversions import create_message
from la3d_ros.examples.approach import compute_approach_pose
from la3d_ros.parameters import Parameters
from la3d_ros.tools.harness import create_camera_info
from support.builders import VGA, create_box, create_detection, create_random_box, rngs

ROOT = Path(__file__).parents[2]
UPSTREAM_HASHES = {
    "Detection3DArray": "793f5eab9595ac1c0da07873cc859db42eae51f0ee76056db8562515d830e018",
    "Detection2DArray": "214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968",
}


@pytest.mark.parametrize("name", UPSTREAM_HASHES)
def test_vision_msgs_type_hashes_match_upstream(name):
    description = get_package_share_path("vision_msgs") / "msg" / f"{name}.json"
    if not description.exists():
        pytest.skip("ROS has type hashes from Iron on")
    type_hash = json.loads(description.read_text())["type_hashes"][0]
    assert type_hash["hash_string"] == f"RIHS01_{UPSTREAM_HASHES[name]}"


def test_box_message_has_x_forward_and_z_up():
    message_3d, message_2d = create_detection_messages(
        create_message, create_detection(create_box((0, 0, 5), dimensions=(2, 1.5, 4))), Header()
    )
    orientation = message_3d.bbox.center.orientation
    axes = (
        Rotation.from_quat([orientation.x, orientation.y, orientation.z, orientation.w])
        .as_matrix()
        .T
    )
    assert axes == pytest.approx(np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]))
    assert vector_to_array(message_3d.bbox.size).tolist() == [4, 2, 1.5]
    assert (message_2d.bbox.center.position.x, message_2d.bbox.size_y) == (60, 200)


@given(rngs)
def test_detection_round_trips_through_messages(rng):
    sent = create_detection(create_random_box(rng))
    received = messages_to_detection(
        *create_detection_messages(create_message, sent, Header()), False, 0
    )
    assert received.box.corners() == pytest.approx(sent.box.corners())
    assert (received.box_2d == sent.box_2d).all() and (received.covariance == sent.covariance).all()


def test_markers_delete_previous_ones_and_encode_range_as_color():
    markers = create_markers(
        create_message, [create_detection(create_box((0, 0, z))) for z in (2, 9)], Header()
    ).markers
    delete_marker, near, label, far, _ = markers
    assert (delete_marker.action, delete_marker.ns) == (
        Marker.DELETEALL,
        "",
    )  # else RViz 2 clears one namespace
    assert len({(marker.ns, marker.id) for marker in markers}) == 5
    assert near.color.r > near.color.b and far.color.b > far.color.r
    assert label.text == "1 chair 2.0 m" and label.scale.x > 0


@pytest.mark.parametrize(
    ("topic", "state"),
    [
        ("/camera/color/image_raw", "raw"),
        ("/camera/infra1/image_rect_raw", "rectified"),
        ("/raw/image_rect_color", "rectified"),
        ("/direct/drawn", "auto"),
    ],
)
def test_image_state_is_inferred_from_topic_name(topic, state):
    assert infer_image_state(topic) == state


def test_raw_state_uses_k_and_rectified_state_uses_p():
    info = create_camera_info(replace(VGA, distortion=(-0.2, 0.0, 0.0, 0.0, 0.0)))
    info.p[0] = 450
    raw = parse_camera_info(info, "raw").camera
    rectified = parse_camera_info(info, "rectified").camera
    assert (raw.fx, raw.is_distorted) == (500, True)
    assert (rectified.fx, rectified.is_distorted) == (450, False)
    with pytest.raises(BadCameraError, match="image_state"):
        parse_camera_info(info, "auto")


def test_binning_and_roi_adjust_intrinsics():
    info = create_camera_info(VGA)
    info.binning_x = info.binning_y = 2
    info.roi = RegionOfInterest(x_offset=100, y_offset=36, width=400, height=300)
    expected = {"fx": 250, "fy": 255, "cx": 111, "cy": 100, "width": 200, "height": 150}
    assert parse_camera_info(info, "auto").camera == replace(VGA, **expected)


def test_right_stereo_camera_is_offset_in_the_shared_frame():
    info = create_camera_info(VGA)
    info.p[3] = -500 * 0.12
    posed_camera = parse_camera_info(info, "rectified")
    center = create_detection(create_box((0, 0, 5))).transform(posed_camera.pose).box.center
    assert center == pytest.approx([0.12, 0, 5])
    assert posed_camera.project_point(center) == pytest.approx((VGA.cx, VGA.cy))


@pytest.mark.parametrize("state", ["auto", "raw", "rectified"])
def test_uncalibrated_camera_is_rejected(state):
    with pytest.raises(BadCameraError, match="`intrinsics`"):
        parse_camera_info(CameraInfo(width=640, height=480), state)


def test_parameter_file_matches_defaults():
    values = yaml.safe_load((ROOT / "config/detector.yaml").read_text())["/**"]["ros__parameters"]
    values |= {name: tuple(values[name]) for name in ("intrinsics", "presets")}
    assert Parameters(**values) == Parameters()


def test_approach_pose_faces_the_object_at_the_standoff_distance():
    pose = compute_approach_pose(create_box((0, 0.7, 3), dimensions=(1, 0.6, 2)))
    assert pose.position == pytest.approx([0, 1, 2])
    assert pytest.approx(np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])) == pose.rotation.T
