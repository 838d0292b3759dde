"""`la3d bag` with the real detector."""

from collections import defaultdict
from dataclasses import replace

import cv2
import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin, Writer

from la3d import Detector
from la3d.geometry.poses import Pose
from la3d.geometry.rotations import rotation_about_axis
from la3d.postprocessing.tracking import Tracker
from la3d.ros_conversions.detections import messages_to_detection
from la3d.ros_conversions.geometry import create_view_transform
from la3d.ros_conversions.images import create_image_message
from la3d.rosbag.typestore import create_message, load_typestore
from support.builders import VGA, create_box, create_detection, run_cli

START_TIME_NS = 10**18
TRUNCATED_FRAME_INDEX = 1


def create_frame_messages(scene, frame_index, image_topics):
    """Return one frame's messages by topic."""
    camera = scene.camera
    size = {"width": camera.width, "height": camera.height}
    stamp = create_message("builtin_interfaces/Time", sec=frame_index + 1)
    header = create_message("std_msgs/Header", stamp=stamp, frame_id="optical")
    raw_image = create_image_message(create_message, scene.image, header)
    if frame_index == TRUNCATED_FRAME_INDEX:
        raw_image = replace(raw_image, data=raw_image.data[:99])
    jpeg = cv2.imencode(".jpg", scene.image[..., ::-1])[1].tobytes()
    compressed_image = create_message(
        "sensor_msgs/CompressedImage", header=header, format="jpeg", data=jpeg
    )
    depth_mm = np.nan_to_num(1000 * scene.ground_truth_depth).astype(np.uint16)
    images = {
        topic: compressed_image if "compressed" in topic else raw_image for topic in image_topics
    }
    return images | {
        "/cam/camera_info": create_message(
            "sensor_msgs/CameraInfo", k=camera.matrix.ravel(), **size
        ),
        "/cam/depth": create_message(
            "sensor_msgs/Image",
            header=header,
            encoding="16UC1",
            step=2 * camera.width,
            data=depth_mm.tobytes(),
            **size,
        ),
        "/tf": create_message(
            "tf2_msgs/TFMessage",
            transforms=[create_view_transform(create_message, header, "other")],
        ),
    }


def write_bag(path, scene, storage=StoragePlugin.MCAP, image_topics=("/cam/image_raw",)):
    """Write three frames, one second apart."""
    typestore = load_typestore()
    connections = {}
    with Writer(path, version=8, storage_plugin=storage) as writer:
        for frame_index in range(3):
            messages = create_frame_messages(scene, frame_index, image_topics)
            for offset_ns, (topic, message) in enumerate(messages.items()):
                message_type = message.__msgtype__
                if topic not in connections:
                    connections[topic] = writer.add_connection(
                        topic, message_type, typestore=typestore
                    )
                time_ns = START_TIME_NS + frame_index * 10**9 + offset_ns
                writer.write(
                    connections[topic], time_ns, typestore.serialize_cdr(message, message_type)
                )
    return path


def read_bag(path):
    """Return the messages by topic."""
    messages = defaultdict(list)
    with AnyReader([path]) as bag:
        for connection, _, data in bag.messages():
            messages[connection.topic].append(bag.deserialize(data, connection.msgtype))
    return dict(messages)


@pytest.fixture(autouse=True)
def reuse_detector(detector, monkeypatch):
    monkeypatch.setattr(Detector, "load", lambda *_: detector)


@pytest.mark.parametrize("storage", StoragePlugin)
def test_bag_detections_equal_library_detections(tmp_path, demo_scene, detector, storage, capsys):
    source = write_bag(tmp_path / "in", demo_scene, storage)
    options = ("--out", tmp_path / "out", "--storage", storage.name.lower())
    assert run_cli("bag", source, "--text", "nearest motorcycle", *options) == 1
    assert "1  images skipped" in capsys.readouterr().out
    messages = read_bag(tmp_path / "out")
    first_3d, second_3d = (array.detections[0] for array in messages["/la3d/detections"])
    first_2d = messages["/la3d/detections_2d"][0].detections[0]
    detection = messages_to_detection(first_3d, first_2d, False, 0)
    [expected] = detector.detect(demo_scene.image, demo_scene.camera, "nearest motorcycle")
    assert detection.box.corners() == pytest.approx(expected.box.corners())
    assert first_3d.id == second_3d.id != ""
    assert second_3d.header.stamp.sec == 3
    assert len(messages["/la3d/markers"][0].markers) == 3
    assert len(messages["/tf"]) == 2


def test_compressed_images_are_processed_with_depth_and_period(tmp_path, demo_scene):
    source = write_bag(tmp_path / "in", demo_scene, image_topics=["/cam/image_raw/compressed"])
    options = ("--depth", "cam/depth", "--every", 2, "--out", tmp_path / "out")
    assert run_cli("bag", source / "in.mcap", "--text", "nearest motorcycle", *options) == 0
    arrays = read_bag(tmp_path / "out")["/la3d/detections"]
    depths_m = [array.detections[0].bbox.center.position.z for array in arrays]
    assert depths_m == pytest.approx([2.6] * 2, rel=0.15)


def test_invalid_arguments_are_reported_and_leave_no_output(tmp_path, demo_scene, capsys):
    source = write_bag(
        tmp_path / "in", demo_scene, image_topics=["/cam/image_raw", "/rear/image_raw"]
    )
    (tmp_path / "invalid.mcap").write_text("text")
    output_option = ("--out", tmp_path / "out")
    for arguments, expected_error in (
        ((source, *output_option), "/rear/image_raw"),
        ((source, *output_option, "--image", "/rear/image_raw"), "/rear/camera_info"),
        ((source, "--out", source), "exists already"),
        ((tmp_path / "invalid.mcap", *output_option), "cannot read the bag"),
    ):
        assert run_cli("bag", "--text", "cup", *arguments) == 1
        assert expected_error in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "invalid.mcap"]


def test_track_ids_persist_through_camera_rotation_and_a_missed_detection():
    tracker = Tracker()
    image = np.zeros((480, 640, 3), np.uint8)
    track_ids = []
    for frame_index, yaw in enumerate([0, 0.25, -0.2, 0.1]):
        pose = Pose(rotation_about_axis(1, yaw))
        positions_x = [0.0, 0.6] if frame_index == 2 else [-0.6, 0.0, 0.6]
        centers = [pose.inverse().apply(np.array([x, 0, 4])) for x in positions_x]
        boxes = [create_box(center, (0.3, 0.3, 0.3)) for center in centers]
        detections = [create_detection(box, VGA.project_box(box)) for box in boxes]
        tracked = tracker.assign_track_ids(detections, image, VGA, frame_index / 2, pose)
        track_ids.append([detection.id for detection in tracked])
    assert track_ids == [["1", "2", "3"]] * 2 + [["2", "3"], ["1", "2", "3"]]
    # An earlier stamp discards the tracks.
    assert tracker.assign_track_ids(detections[:1], image, VGA, 0, pose)[0].id == "4"
