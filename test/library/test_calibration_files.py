"""The calibration reader, on valid and invalid files of each format."""

import json
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from la3d.errors import BadCameraError
from la3d.io.calibration import read_calibration
from la3d.ros_conversions.camera_info import parse_camera_info
from la3d.rosbag.typestore import create_message
from support.builders import VGA, rngs

ROS_YAML = """\
image_width: 640
image_height: 480
camera_matrix:
  rows: 3
  cols: 3
  data: [500, 0, 322, 0, 510, 236, 0, 0, 1]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.1, 1e-2, 0, 0, 0]
"""
KITTI_CALIB = "P0: 1 0 0 0 0 1 0 0 0 0 1 0\nP2: 5.0e+02 0 322 45 0 510 236 0.2 0 0 1 0.003\n\n"
COEFFICIENTS = (-0.1, 0.01, 0.002, 0.003)
RADTAN_CAMERA = replace(VGA, distortion=COEFFICIENTS)
FISHEYE_CAMERA = replace(RADTAN_CAMERA, distortion_model="equidistant")
MATRIX_YAML = "camera_matrix: {data: [500, 0, 322, 0, 510, 236, 0, 0, 1]}\n"
NO_MODEL_YAML = f"{MATRIX_YAML}distortion_coefficients: {list(COEFFICIENTS)}\n"
KALIBR_YAML = f"""\
cam0:
  cam_overlaps: []
  camera_model: pinhole
  distortion_coeffs: {list(COEFFICIENTS)}
  distortion_model: radtan
  intrinsics: [500, 510, 322, 236]
  resolution: [640, 480]
  rostopic: /cam0/image_raw
"""
EUROC_YAML = f"""\
%YAML:1.0
sensor_type: camera
T_BS: {{cols: 4, rows: 4, data: {np.eye(4).ravel().tolist()}}}
resolution: [640, 480]
camera_model: pinhole
intrinsics: [500, 510, 322, 236] #fu, fv, cu, cv
distortion_model: radial-tangential
distortion_coefficients: {list(COEFFICIENTS)}
"""
CAMERA_INFO = {
    "header": {"stamp": {"sec": 1, "nanosec": 0}, "frame_id": "camera"},
    "height": 480,
    "width": 640,
    "distortion_model": "plumb_bob",
    "d": list(COEFFICIENTS),
    "k": VGA.matrix.ravel().tolist(),
    "r": np.eye(3).ravel().tolist(),
    "p": [450, 0, 320, 0, 0, 450, 240, 0, 0, 0, 1, 0],
    "binning_x": 0,
    "binning_y": 0,
    "roi": {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False},
}
ROS2_ECHO = yaml.dump(CAMERA_INFO, sort_keys=False) + "---\n"
ROS1_INFO = {key.upper() if len(key) == 1 else key: value for key, value in CAMERA_INFO.items()}
ROS1_ECHO = yaml.dump(ROS1_INFO, default_flow_style=None) + "---\n"
LOST_MESSAGE = "A message was lost!!!\n\ttotal count change:1\n\ttotal count: 1---\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "camera.yaml"


@pytest.mark.parametrize(
    "text", [ROS_YAML, "\ufeff" + ROS_YAML.replace("\n", "\r\n\r\n"), ROS_YAML.upper()]
)
def test_ros_yaml_is_parsed(path, text):
    path.write_bytes(text.encode())
    camera = read_calibration(path, 1, 1)
    assert (camera.matrix == VGA.matrix).all() and (camera.width, camera.height) == (640, 480)
    assert camera.distortion == (-0.1, 0.01, 0, 0, 0)


def test_opencv_yaml_with_eight_coefficients_is_rational_polynomial(path):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    storage.write("image_width", 640)
    storage.write("image_height", 480)
    storage.write("camera_matrix", VGA.matrix)
    storage.write("distortion_coefficients", np.full((8, 1), 0.01))
    storage.release()
    camera = read_calibration(path, 1, 1)
    assert (camera.fy, camera.distortion_model) == (510, "rational_polynomial")


def test_kitti_calibration_uses_p2(path):
    path.write_text(KITTI_CALIB)
    assert read_calibration(path, 640, 480) == VGA


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a calibration"),
        ("a: [", "not a calibration"),
        (
            ROS_YAML.replace("camera_matrix", "other_key"),
            "no 'camera_matrix'.*Kalibr.*EuRoC.*KITTI",
        ),
        ("<opencv_storage><camera_matrix>", "Accepted formats"),
        (NO_MODEL_YAML, "fit two distortion models"),
        (ROS_YAML + "camera_model: fisheye", "contradicts"),
        (ROS_YAML + "fisheye_model: 1", "contradicts"),
        (ROS_YAML + "xi: 1.2", "omnidirectional"),
        (MATRIX_YAML + "dist: [-0.1, 0, 0, 0, 0]", "cannot interpret 'dist'"),
        (MATRIX_YAML + "k1: -0.1", "cannot interpret 'k1'"),
        (ROS_YAML.replace("0, 322, 0, 510, 236, 0, 0", "0, 0, 0, 510, 0, 322, 236"), "row-major"),
        (ROS_YAML.replace("500, 0", "500, 40"), "skew"),
        (ROS_YAML.replace("-0.1", "-0,1"), "6 numbers instead of 5"),
        (ROS_YAML.replace("640", "640.5"), "integer"),
        (ROS_YAML + ROS_YAML.replace("500", "600"), "several values"),
        (KALIBR_YAML + KALIBR_YAML.replace("cam0", "cam1"), r"several cameras \(cam0, cam1\)"),
        (
            KALIBR_YAML.replace("pinhole", "omni").replace("[500", "[1, 500"),
            "'omni' is not supported",
        ),
        (KALIBR_YAML.replace("pinhole", "ds"), "'ds' is not supported"),
        (KALIBR_YAML.replace("radtan", "fov"), "'fov' is not supported"),
        (KALIBR_YAML.replace("radtan", "none"), "none, with coefficients"),
        (ROS2_ECHO + ROS2_ECHO.replace("500", "600"), "2 different cameras"),
        (json.dumps(CAMERA_INFO | {"k": [0] * 9}), "uncalibrated"),
        (ROS_YAML.replace("500", "0"), "positive"),
    ],
)
def test_invalid_file_error_names_cause(path, text, cause):
    path.write_text(text)
    with pytest.raises(BadCameraError, match=cause):
        read_calibration(path, 640, 480)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (NO_MODEL_YAML + "camera_model: fisheye", FISHEYE_CAMERA),
        (NO_MODEL_YAML + "camera_model: plumb_bob", RADTAN_CAMERA),
        (NO_MODEL_YAML + "distortion_model: fisheye", FISHEYE_CAMERA),
        (NO_MODEL_YAML + "fisheye_model: 0", RADTAN_CAMERA),
        (MATRIX_YAML, VGA),
        (MATRIX_YAML + "distortion_model: ''\ndistortion_coefficients: {rows: 1, data: []}", VGA),
        (
            MATRIX_YAML + "distortion_model: equidistant",
            replace(FISHEYE_CAMERA, distortion=(0,) * 4),
        ),
        (KITTI_CALIB + "R_rect 1 0 0 0 1 0 0 0 1", VGA),
    ],
)
def test_optional_keys_may_be_omitted(path, text, expected):
    path.write_text(text)
    assert read_calibration(path, 640, 480) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (KALIBR_YAML, RADTAN_CAMERA),
        (KALIBR_YAML.replace("radtan", "equidistant"), FISHEYE_CAMERA),
        (KALIBR_YAML.replace("radtan", "none").replace(str(list(COEFFICIENTS)), "[]"), VGA),
        (EUROC_YAML, RADTAN_CAMERA),
        (ROS1_ECHO, RADTAN_CAMERA),
        (ROS2_ECHO, RADTAN_CAMERA),
        (LOST_MESSAGE + ROS2_ECHO + ROS2_ECHO.replace("sec: 1", "sec: 2"), RADTAN_CAMERA),
        (json.dumps(CAMERA_INFO, indent="\t"), RADTAN_CAMERA),
        (json.dumps({"op": "publish", "msg": ROS1_INFO}, separators=(",", ":")), RADTAN_CAMERA),
    ],
)
def test_image_size_in_file_overrides_default(path, text, expected):
    path.write_text(text)
    assert read_calibration(path, 1, 1) == expected


def write_opencv(path, **fields):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for key, value in fields.items():
        storage.write(key, value)
        storage.writeComment("flags: +fix_k3")
    storage.release()
    return path


@pytest.mark.parametrize("suffix", [".yml", ".xml", ".json"])
def test_opencv_formats_are_parsed_and_stereo_files_rejected(path, suffix):
    path = path.with_suffix(suffix)
    coefficients = np.array([COEFFICIENTS])
    camera = {"cameraMatrix": VGA.matrix, "dist_coeffs": coefficients, "fisheye_model": 1}
    size = {"image_width": 640, "image_height": 480}
    rectification = {"R1": np.eye(3), "P1": np.eye(3, 4), "P2": VGA.matrix @ np.eye(3, 4)}
    assert read_calibration(write_opencv(path, **camera, **size), 1, 1) == FISHEYE_CAMERA
    assert (
        read_calibration(write_opencv(path, **camera, **rectification), 640, 480) == FISHEYE_CAMERA
    )
    with pytest.raises(BadCameraError, match="stereo pair"):
        read_calibration(write_opencv(path, **rectification), 640, 480)
    with pytest.raises(BadCameraError, match=r"several cameras \(M1, M2\)"):
        read_calibration(write_opencv(path, M1=VGA.matrix, M2=VGA.matrix), 640, 480)


@settings(max_examples=30)
@given(rngs)
def test_roi_and_binning_match_camera_info_conversion(tmp_path_factory, rng):
    x_offset, y_offset, width, height = rng.integers(50, 240, 4).tolist()
    roi = {"x_offset": x_offset, "y_offset": y_offset, "width": width, "height": height}
    binning = {"binning_x": int(rng.integers(4)), "binning_y": int(rng.integers(4))}
    fields = CAMERA_INFO | binning | {"roi": roi}
    path = tmp_path_factory.getbasetemp() / "roi.json"
    path.write_text(json.dumps(fields))
    fields |= {
        "header": create_message("std_msgs/Header"),
        "roi": create_message("sensor_msgs/RegionOfInterest", **roi),
    }
    camera = read_calibration(path, 1, 1)
    message = create_message("sensor_msgs/CameraInfo", **fields)
    assert camera == parse_camera_info(message, "raw").camera
    camera.check_plausible()


@settings(max_examples=200)
@given(
    rngs,
    st.sampled_from(
        [ROS_YAML, KITTI_CALIB, KALIBR_YAML, EUROC_YAML, ROS2_ECHO, json.dumps(CAMERA_INFO)]
    ),
)
def test_mutated_files_are_parsed_or_rejected(tmp_path_factory, rng, text):
    tokens = text.split(" ")
    for index in rng.integers(len(tokens), size=rng.integers(1, 4)):
        tokens[index] = rng.choice(
            ["", "{}", "[]", "[[1], 2]", "{a: 1}", "nan", "-1", "1e99", "k:"]
        )
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(" ".join(tokens))
    with suppress(BadCameraError):
        assert read_calibration(path, 640, 480).fx > 0
