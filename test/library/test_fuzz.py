"""Any input gives a result or an InputError."""

from contextlib import suppress
from io import BytesIO
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from la3d import BoxPrompt, Camera, InputError, Query
from la3d.core.frame import Frame
from la3d.io.calibration import read_calibration
from la3d.io.images import decode_image
from la3d.ros_conversions.camera_info import parse_camera_info
from la3d.ros_conversions.detections import create_detection_messages
from la3d.ros_conversions.images import (
    SIZED_ENCODINGS,
    YUV_ENCODINGS,
    message_to_depth,
    message_to_rgb,
)
from la3d.rosbag.typestore import create_message
from support.builders import rngs

RAMP = np.dstack([np.add.outer(np.arange(32), 4 * np.arange(48))] * 3).astype(np.uint8)
EXTREME_VALUES = [0, -1, 1e-30, 1e30, np.nan, np.inf]
ENCODINGS = [
    *YUV_ENCODINGS,
    "16UC1",
    "32FC1",
    "",
    *(f"{name}{bits}" for name in SIZED_ENCODINGS for bits in (8, 16)),
]
CALIBRATION = b"""image_width: 48
image_height: 32
camera_matrix: {data: [50, 0, 24, 0, 50, 16, 0, 0, 1]}
distortion_coefficients: {data: [-0.1, 0, 0, 0, 0]}
"""


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for index in rng.integers(len(data), size=rng.integers(1, 5)):
        data[index] = rng.choice([rng.integers(256), *b"-.:[]{}&*9 "])
    return bytes(data[: rng.choice([len(data), rng.integers(len(data))])])


@settings(max_examples=300)
@given(rngs)
def test_random_camera_info_is_parsed_or_rejected(rng):
    model, count = [("plumb_bob", 5), ("rational_polynomial", 8), ("equidistant", 4)][
        rng.integers(3)
    ]
    matrix = np.array([[50.0, 0, 24], [0, 50, 16], [0, 0, 1]])
    parts = {"k": matrix.ravel(), "p": (matrix @ np.eye(3, 4)).ravel(), "r": np.eye(3).ravel()}
    parts["d"] = rng.normal(0, rng.choice([0, 0.2, 5]), count)
    for values in parts.values():
        if rng.random() < 0.3:
            values[rng.integers(len(values))] = rng.choice(EXTREME_VALUES)
    info = create_message(
        "sensor_msgs/CameraInfo", width=48, height=32, distortion_model=model, **parts
    )
    with suppress(InputError):
        posed_camera = parse_camera_info(info, rng.choice(["raw", "rectified"]))
        frame = Frame.from_image(RAMP, posed_camera.camera, None)
        assert np.isfinite([*posed_camera.pose.position, *frame.camera.matrix.ravel()]).all()
        assert frame.image.shape == (frame.camera.height, frame.camera.width, 3)


@settings(max_examples=300)
@given(rngs, st.sampled_from(ENCODINGS))
def test_random_image_message_is_decoded_or_rejected(rng, encoding):
    width, height, step = rng.integers(14, 24), rng.integers(14, 24), rng.integers(200)
    data = rng.bytes(rng.integers(7000))
    message = SimpleNamespace(
        width=width,
        height=height,
        step=step,
        encoding=encoding,
        data=data,
        is_bigendian=rng.integers(2),
    )
    for read in (message_to_rgb, message_to_depth):
        with suppress(InputError):
            assert read(message).shape[:2] == (height, width)


@settings(max_examples=200)
@given(rngs, st.sampled_from([".png", ".jpg", ".tif"]))
def test_corrupt_image_is_decoded_or_rejected(rng, suffix):
    with suppress(InputError):
        assert (
            decode_image(corrupt_bytes(cv2.imencode(suffix, RAMP)[1], rng), "it").dtype == np.uint8
        )


@settings(max_examples=200)
@given(rngs)
def test_corrupt_calibration_is_parsed_or_rejected(tmp_path_factory, rng):
    path = tmp_path_factory.getbasetemp() / "corrupt_bytes.yaml"
    path.write_bytes(corrupt_bytes(CALIBRATION, rng))
    with suppress(InputError):
        assert read_calibration(path, 48, 32).fx > 0


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := BytesIO(), image_format, **options)
    return buffer.getvalue()


def test_gray_alpha_16_bit_and_rotated_images_are_decoded():
    image = Image.fromarray(RAMP)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    images_16_bit = [Image.fromarray(RAMP[..., 0].astype(np.uint16) << shift) for shift in (4, 8)]
    files = [
        encode_image(each) for each in (image.convert("L"), image.convert("RGBA"), *images_16_bit)
    ]
    files.append(encode_image(image.rotate(90, expand=True), "JPEG", exif=exif, quality=95))
    for data in files:
        assert decode_image(data, "it") == pytest.approx(RAMP.astype(int), abs=3)


def test_truncated_and_oversized_images_are_rejected():
    complete = encode_image(Image.fromarray(np.tile(RAMP, (9, 9, 1))), "JPEG")
    for data in (complete[: len(complete) // 2], encode_image(Image.new("1", (9000, 9000)))):
        with pytest.raises(InputError):
            decode_image(data, "it")


@settings(max_examples=25)
@given(rngs)
def test_extreme_boxes_cameras_and_depth_give_valid_messages(detector, rng):
    camera = Camera.from_fov(rng.choice([3.2, 60, 149]), 48, 32)
    corner = rng.uniform(-5, 30, 2)
    query = Query(boxes=[BoxPrompt((*corner, *corner + rng.choice([1.1, 20, 1e6], 2)), "mug")])
    depth = rng.choice([*EXTREME_VALUES, 2], (32, 48) if rng.random() < 0.5 else 1) * np.ones(
        (32, 48)
    )
    with suppress(InputError):
        [result] = detector.detect(RAMP, camera, query, depth=depth)
        message_3d, _ = create_detection_messages(
            create_message, result, create_message("std_msgs/Header")
        )
        orientation = message_3d.bbox.center.orientation
        size = message_3d.bbox.size
        assert np.linalg.norm(
            [orientation.x, orientation.y, orientation.z, orientation.w]
        ) == pytest.approx(1)
        assert (
            min(size.x, size.y, size.z, message_3d.bbox.center.position.z) > 0 <= result.score <= 1
        )
        assert np.isfinite(result.covariance).all() and result.covariance.diagonal().min() > 0


def test_other_scripts_and_control_characters_stay_text(detector, demo_scene):
    phrases = ["椅子", "стул", "</s><pad>", "bench\x1b[2J\x00"]
    result = detector.detect(
        demo_scene.image, demo_scene.camera, Query(phrases=phrases), threshold=0.2
    )
    assert all(each.label.isprintable() for each in result)
    assert "'椅子'" in detector.interpret_phrase("椅子")
