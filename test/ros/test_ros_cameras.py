"""One scene through many encodings, calibrations and transports, over DDS."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from la3d_ros.msg import Query, Result
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, RegionOfInterest
from std_msgs.msg import Header
from vision_msgs.msg import BoundingBox2D, Point2D, Pose2D

from la3d.geometry.boxes_2d import get_bounding_box, get_box_centers, get_box_sizes
from la3d.ros_conversions.detections import result_to_detections
from la3d_ros.tools.harness import create_camera_info
from support.ros_harness import (
    QUERY_TOPIC,
    create_header,
    create_rgb_message,
    get_nearest_range,
    publish_frame,
    query_until_status,
    run_node_thread,
    set_parameters,
)

NEAREST_QUERY = Query(phrases=["nearest motorcycle"])
MOTORCYCLE_BOX = np.array([110.0, 25, 685, 400])
IMAGE_CENTER = Point2D(x=370.0, y=250.0)
DISTORTION_COEFFICIENTS = {
    "plumb_bob": (-0.3, 0.1, 0.002, -0.002, 0.0),
    "rational_polynomial": (0.2, 0.1, 0.0, 0.0, 0.0, 0.5, 0.1, 0.0),
    "equidistant": (-0.05, 0.02, 0.0, 0.0),
}


def encode_bayer(image, pattern):
    samples = np.empty(image.shape[:2], np.uint8)
    for index, color in enumerate(pattern):
        cells = np.s_[index // 2 :: 2, index % 2 :: 2]
        samples[cells] = image[..., "rgb".index(color)][cells]
    return samples


def encode_semi_planar(image, order):
    planes = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420)
    chroma = planes[len(image) :].reshape(2, -1)[::order].T
    return np.vstack([planes[: len(image)], chroma.reshape(-1, image.shape[1])])


ENCODERS = {
    "bgr8": lambda image: image[..., ::-1],
    "rgba8": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2RGBA),
    "bgra8": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2BGRA),
    "rgb16": lambda image: (image.astype(int) * 257).astype(">u2"),
    "yuv422": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2YUV_UYVY),
    "yuv422_yuy2": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2YUV_YUY2),
    "nv12": lambda image: encode_semi_planar(image, 1),
    "nv21": lambda image: encode_semi_planar(image, -1),
    "bayer_rggb8": lambda image: encode_bayer(image, "rggb"),
    "bayer_gbrg8": lambda image: encode_bayer(image, "gbrg"),
    "mono8": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY),
}


def create_padded_message(samples, encoding, size, header):
    rows = np.ascontiguousarray(samples).reshape(len(samples), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, 12)))
    shape = {"height": size[0], "width": size[1], "step": rows.shape[1]}
    is_bigendian = int(samples.dtype.byteorder == ">")
    return Image(
        header=header, encoding=encoding, is_bigendian=is_bigendian, data=rows.tobytes(), **shape
    )


@pytest.fixture(scope="module")
def scene(demo_scene):
    """The top is cropped, since the 2D detector sometimes merges its shelves into the box."""
    camera = replace(demo_scene.camera, width=740, height=450, cy=demo_scene.camera.cy - 50)
    return np.ascontiguousarray(demo_scene.image[50:, :740]), camera


@pytest.fixture(scope="module")
def harness(detector, scene):
    with run_node_thread(detector, max_frame_age=0, image_state="raw") as harness:
        publish_frame(harness, create_rgb_message(scene[0]), scene[1])
        harness.baseline = detect_by_phrase_and_box(harness, MOTORCYCLE_BOX)
        yield harness


def detect_by_phrase_and_box(harness, box):
    x, y = get_box_centers(box).tolist()
    width, height = get_box_sizes(box).tolist()
    prompt = BoundingBox2D(center=Pose2D(position=Point2D(x=x, y=y)), size_x=width, size_y=height)
    queries = NEAREST_QUERY, Query(boxes=[prompt], box_names=["motorcycle"])
    return [result_to_detections(harness.send_query(QUERY_TOPIC, query))[0] for query in queries]


def assert_same_box(harness, baseline, box=MOTORCYCLE_BOX):
    """The phrase's tolerance is larger, since the 2D detector's edges vary by about 12 pixels."""
    detections = detect_by_phrase_and_box(harness, box)
    for actual, expected, tolerance in zip(detections, baseline, (0.1, 0.03), strict=True):
        error_m = np.linalg.norm(actual.box.center - expected.box.center)
        assert error_m < tolerance * expected.box.center[2]
    return detections[0]


@pytest.mark.parametrize("encoding", ENCODERS)
def test_padded_encodings_give_the_same_box(harness, scene, encoding):
    image, camera = scene
    publish_frame(
        harness,
        create_padded_message(ENCODERS[encoding](image), encoding, image.shape, create_header()),
        camera,
    )
    assert_same_box(harness, harness.baseline)


def test_binning_and_roi_give_the_same_box(harness, scene):
    image, camera = scene
    binned = create_camera_info(camera)
    binned.binning_x = binned.binning_y = 2
    publish_frame(
        harness,
        create_rgb_message(cv2.resize(image, (370, 225), interpolation=cv2.INTER_AREA)),
        binned,
    )
    detection = assert_same_box(harness, harness.baseline, MOTORCYCLE_BOX / 2)
    assert detection.box_2d == pytest.approx(harness.baseline[0].box_2d / 2, abs=15)
    cropped = create_camera_info(camera)
    cropped.roi = RegionOfInterest(x_offset=50, y_offset=6, width=670, height=430)
    publish_frame(harness, create_rgb_message(image[6:436, 50:720]), cropped)
    assert_same_box(harness, harness.baseline, MOTORCYCLE_BOX - (50, 6, 50, 6))


@pytest.mark.parametrize("model", DISTORTION_COEFFICIENTS)
def test_distortion_models_give_the_same_box(harness, scene, model):
    image, camera = scene
    distorted_camera = replace(
        camera, distortion=DISTORTION_COEFFICIENTS[model], distortion_model=model
    )
    pixels = np.indices(image.shape[:2])[::-1].reshape(2, -1).T
    source_pixels = (
        camera.project(distorted_camera.unproject_pixels(pixels))
        .reshape(distorted_camera.height, -1, 2)
        .astype(np.float32)
    )
    publish_frame(
        harness,
        create_rgb_message(cv2.remap(image, source_pixels, None, cv2.INTER_LINEAR)),
        distorted_camera,
    )
    edge_midpoints = MOTORCYCLE_BOX[:2] + get_box_sizes(MOTORCYCLE_BOX) * np.array(
        [(0, 0.5), (0.5, 0), (1, 0.5), (0.5, 1)]
    )
    assert_same_box(
        harness,
        harness.baseline,
        get_bounding_box(distorted_camera.project(camera.unproject_pixels(edge_midpoints))),
    )


def test_resolution_change_and_time_jump_give_the_same_box(harness, scene):
    image, camera = scene
    earlier = create_header()
    publish_frame(harness, create_rgb_message(image), camera)
    tripled = {key: 3 * getattr(camera, key) for key in ("fx", "fy", "cx", "cy", "width", "height")}
    publish_frame(
        harness,
        create_rgb_message(cv2.resize(image, None, fx=3, fy=3), earlier),
        replace(camera, **tripled),
    )
    assert_same_box(harness, harness.baseline, 3 * MOTORCYCLE_BOX)
    assert harness.received["la3d/result"][-1].header == earlier


def test_compressed_image_with_latched_info_and_frame_override(harness, detector, scene):
    image, camera = scene
    with run_node_thread(detector, max_frame_age=0, frame_id="true_optical") as second_harness:
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        second_harness.node.create_publisher(CameraInfo, "camera_info", latched).publish(
            create_camera_info(camera)
        )
        jpeg = cv2.imencode(".jpg", image[..., ::-1])[1].tobytes()
        publish_frame(
            second_harness,
            CompressedImage(header=create_header("link"), format="jpeg", data=jpeg),
            topic="image/compressed",
        )
        assert query_until_status(second_harness, Result.OK).header.frame_id == "true_optical"
        assert_same_box(second_harness, harness.baseline)


def test_delayed_frame_is_rejected_as_stale(detector, scene):
    with run_node_thread(detector, intrinsics=[995, 995, 311, 255]) as harness:
        stamp = harness.node.get_clock().now().to_msg()
        stamp.sec -= 10
        publish_frame(harness, create_rgb_message(scene[0], Header(stamp=stamp)))
        assert "s old" in harness.send_query(QUERY_TOPIC, NEAREST_QUERY).message
        assert (
            set_parameters(harness, max_frame_age=60)
            and harness.send_query(QUERY_TOPIC, NEAREST_QUERY).detections
        )


def test_synchronized_depth_is_fused_and_invalid_depth_is_rejected(detector, demo_scene):
    depth_m = np.nan_to_num(demo_scene.ground_truth_depth, nan=np.inf).astype(np.float32)
    depth_mm = np.nan_to_num(1000 * demo_scene.ground_truth_depth).astype(np.uint16)
    with run_node_thread(detector, max_frame_age=0) as harness:

        def query_with_depth(samples, encoding, frame_id="optical"):
            header = create_header()
            depth_header = Header(stamp=header.stamp, frame_id=frame_id)
            harness.publish_and_wait(
                "depth", create_padded_message(samples, encoding, samples.shape, depth_header)
            )
            publish_frame(harness, create_rgb_message(demo_scene.image, header), demo_scene.camera)
            return harness.send_query(QUERY_TOPIC, NEAREST_QUERY)

        first = query_with_depth(depth_m, "32FC1")
        second = query_with_depth(depth_mm, "16UC1")
        assert list(first.measured) == [True] and get_nearest_range(first) == pytest.approx(
            2.6, rel=0.15
        )
        assert get_nearest_range(second) == pytest.approx(get_nearest_range(first), rel=0.01)
        unpaired_image = create_rgb_message(demo_scene.image)
        harness.publish_and_wait("image", unpaired_image)
        probe = Query(stamp=unpaired_image.header.stamp)
        harness.wait_until(lambda: "within 20 ms" in harness.send_query(QUERY_TOPIC, probe).message)
        assert harness.send_query(QUERY_TOPIC, NEAREST_QUERY).header == second.header
        assert "741x250" in query_with_depth(depth_mm[::2], "16UC1").message
        assert "not aligned" in query_with_depth(depth_mm, "16UC1", "depth_optical").message
        assert "16UC1 or 32FC1" in query_with_depth(depth_mm, "8UC2").message


@pytest.mark.parametrize(
    ("depth_frame", "status"),
    [("link", Result.OK), ("true_optical", Result.OK), ("depth_optical", Result.BAD_CAMERA)],
)
def test_frame_override_does_not_align_depth(detector, demo_scene, depth_frame, status):
    depth_m = demo_scene.ground_truth_depth.astype(np.float32)
    with run_node_thread(detector, max_frame_age=0, frame_id="true_optical") as harness:
        header = create_header("link")
        depth_header = Header(stamp=header.stamp, frame_id=depth_frame)
        harness.publish_and_wait(
            "depth", create_padded_message(depth_m, "32FC1", depth_m.shape, depth_header)
        )
        publish_frame(harness, create_rgb_message(demo_scene.image, header), demo_scene.camera)
        box = BoundingBox2D(center=Pose2D(position=IMAGE_CENTER), size_x=99.0, size_y=99.0)
        assert harness.send_query(QUERY_TOPIC, Query(boxes=[box])).status == status
