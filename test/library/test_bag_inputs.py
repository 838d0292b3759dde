"""`la3d bag` on damaged, unusual and contradictory recordings."""

import resource
import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest
from rosbags import rosbag1
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from la3d.ros_conversions.images import create_image_message
from la3d.rosbag.typestore import create_message, load_typestore
from support.builders import run_cli
from support.stub_detector import REJECTED_PIXEL_VALUE, install_stub_detector

WIDTH_PX = 320
HEIGHT_PX = 240
IMAGE_TOPIC = "/cam/image_raw"
INFO_TOPIC = "/cam/camera_info"
DEPTH_TOPIC = "/cam/depth"


def create_header(stamp_s, frame_id="optical"):
    sec, nanosec = divmod(round(stamp_s * 1e9), 10**9)
    stamp = create_message("builtin_interfaces/Time", sec=sec, nanosec=nanosec)
    return create_message("std_msgs/Header", stamp=stamp, frame_id=frame_id)


def create_image(stamp_s, frame_id="optical", value=None):
    pixels = np.random.default_rng(round(stamp_s)).integers(
        0, 256, (HEIGHT_PX, WIDTH_PX, 3), np.uint8
    )
    pixels = pixels if value is None else np.full_like(pixels, value)
    return create_image_message(create_message, pixels, create_header(stamp_s, frame_id))


def create_jpeg(stamp_s, image_format="jpeg"):
    data = cv2.imencode(".jpg", np.zeros((HEIGHT_PX, WIDTH_PX, 3), np.uint8))[1].tobytes()
    header = create_header(stamp_s)
    return create_message(
        "sensor_msgs/CompressedImage", header=header, format=image_format, data=data
    )


def create_depth(stamp_s, depth_mm=3000, encoding="16UC1"):
    data = np.full((HEIGHT_PX, WIDTH_PX), depth_mm, np.uint16).tobytes()
    layout = {"width": WIDTH_PX, "height": HEIGHT_PX, "step": 2 * WIDTH_PX, "encoding": encoding}
    return create_message("sensor_msgs/Image", header=create_header(stamp_s), data=data, **layout)


def create_info(stamp_s, frame_id="optical", focal_length=300.0, cx=WIDTH_PX / 2, baseline=0.0):
    matrix = np.array([[focal_length, 0, cx], [0, focal_length, HEIGHT_PX / 2], [0, 0, 1]])
    projection = np.column_stack([matrix, [-focal_length * baseline, 0, 0]])
    fields = {"width": WIDTH_PX, "height": HEIGHT_PX, "k": matrix.ravel(), "p": projection.ravel()}
    return create_message(
        "sensor_msgs/CameraInfo", header=create_header(stamp_s, frame_id), **fields
    )


def create_transform(parent, child, x):
    transform = create_message(
        "geometry_msgs/Transform", translation=create_message("geometry_msgs/Vector3", x=x)
    )
    fields = {"header": create_header(0, parent), "child_frame_id": child, "transform": transform}
    return create_message(
        "tf2_msgs/TFMessage",
        transforms=[create_message("geometry_msgs/TransformStamped", **fields)],
    )


def create_rows(times_s, frame_id="optical"):
    """Return (topic, record time in seconds, message) for a valid camera."""
    return [
        (topic, time_s, message_factory(time_s, frame_id))
        for time_s in times_s
        for topic, message_factory in ((INFO_TOPIC, create_info), (IMAGE_TOPIC, create_image))
    ]


def write_rows(writer, rows, typestore, convert_cdr, truncated_indices=()):
    connections = {}
    with writer:
        for index, (topic, time_s, message) in enumerate(rows):
            message_type = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=typestore)
            data = convert_cdr(load_typestore().serialize_cdr(message, message_type), message_type)
            data = data[:30] if index in truncated_indices else data
            writer.write(connections[topic], round(time_s * 1e9), data)


def write_bag(directory, rows, storage="mcap", compression="none", truncated_indices=()):
    """Write `rows` as a bag, and return the path of its storage file."""
    if storage == "ros1":
        directory.mkdir()
        typestore = get_typestore(Stores.ROS1_NOETIC)
        definition = "geometry_msgs/TransformStamped[] transforms"
        typestore.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))
        writer = rosbag1.Writer(directory / "recording.bag")
        if compression != "none":
            writer.set_compression(writer.CompressionFormat[compression.upper()])
        write_rows(writer, rows, typestore, load_typestore().cdr_to_ros1, truncated_indices)
    else:
        writer = Writer(directory, version=8, storage_plugin=StoragePlugin[storage.upper()])
        if compression != "none":
            writer.set_compression(CompressionMode[compression.upper()], CompressionFormat.ZSTD)
        write_rows(writer, rows, load_typestore(), lambda data, _: data, truncated_indices)
    return next(path for path in directory.iterdir() if path.name != "metadata.yaml")


def read_topic(path, topic):
    with AnyReader([path]) as bag:
        return [
            (time_ns / 1e9, bag.deserialize(data, connection.msgtype))
            for connection, time_ns, data in bag.messages()
            if connection.topic == topic
        ]


@pytest.fixture
def stub_detector(monkeypatch):
    return install_stub_detector(monkeypatch)


@pytest.fixture
def run_bag(tmp_path, stub_detector, capsys):
    """Return the exit status, the record times of the processed images, and stderr."""

    def run_bag(source, *options):
        if isinstance(source, list):
            source = write_bag(tmp_path / "in", sorted(source, key=lambda row: row[1])).parent
        output = tmp_path / "out"
        status = run_cli("bag", source, "--text", "chair", "--out", output, *options)
        rows = read_topic(output, "/la3d/detections") if output.exists() else []
        return status, [time_s for time_s, _ in rows], capsys.readouterr().err

    return run_bag


FORMATS = [
    *(("mcap", compression) for compression in ("none", "storage", "file", "message")),
    *(("sqlite3", compression) for compression in ("none", "file")),
    *(("ros1", compression) for compression in ("none", "lz4", "bz2")),
]


def test_ros1_bag_becomes_a_valid_ros2_bag(run_bag, stub_detector, tmp_path):
    rows = [("/tf", 1, create_transform("/base", "/optical", 0.5)), *create_rows([1], "/optical")]
    assert run_bag(write_bag(tmp_path / "in", rows, "ros1")) == (0, [1], "")
    [(_, message)] = read_topic(tmp_path / "out", "/tf")
    [stamped] = message.transforms
    assert (stamped.header.frame_id, stamped.child_frame_id) == ("base", "optical")
    assert stamped.transform.translation.x == 0.5 and stub_detector.frames[0].camera.fx == 300
    assert read_topic(tmp_path / "out", "/la3d/detections")[0][1].header.frame_id == "optical"


@pytest.mark.parametrize(("storage", "compression"), FORMATS)
def test_truncated_bag_is_processed_up_to_the_damage(run_bag, tmp_path, storage, compression):
    file = write_bag(tmp_path / "in", create_rows(range(1, 21)), storage, compression)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 52 // 100])
    (file.parent / "metadata.yaml").unlink(missing_ok=True)
    status, times_s, stderr = run_bag(file.parent)
    assert status == 1 and times_s in (list(range(1, 10)), list(range(1, 11)))
    assert stderr.count("\n") == 1 and "truncated" in stderr


@pytest.mark.parametrize(("storage", "compression"), [("mcap", "storage"), ("ros1", "bz2")])
def test_corrupt_chunk_loses_only_its_own_images(run_bag, tmp_path, storage, compression):
    file = write_bag(tmp_path / "in", create_rows(range(1, 21)), storage, compression)
    data = file.read_bytes()
    start = data.index(b"BZh9" if storage == "ros1" else b"\x28\xb5\x2f\xfd", len(data) // 5)
    file.write_bytes(data[:start] + bytes(4) + data[start + 4 :])
    status, times_s, stderr = run_bag(file)
    assert (status, times_s) == (1, [*range(1, 6), *range(11, 21)]) and "corrupt" in stderr


def test_messages_in_a_write_ahead_log_are_read(run_bag, tmp_path):
    file = write_bag(tmp_path / "in", create_rows([1]), "sqlite3")
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(
            "INSERT INTO messages SELECT id + 2, topic_id, 2000000000, data FROM messages"
        )
        assert run_bag(file.parent)[:2] == (1, [1, 2])


@pytest.mark.parametrize(("storage", "compression"), FORMATS)
def test_split_bag_without_metadata_is_read_in_time_order(run_bag, tmp_path, storage, compression):
    directory = tmp_path / "split"
    directory.mkdir()
    for index in (2, 10):
        file = write_bag(tmp_path / f"part_{index}", create_rows([index]), storage, compression)
        file.rename(directory / f"part_{index}{''.join(file.suffixes)}")
    assert run_bag(directory) == (0, [2, 10], "")


@pytest.mark.parametrize("name", ["empty.mcap", "empty.db3", "empty.bag", "notes.txt"])
def test_bag_without_messages_prints_one_error_line(run_bag, tmp_path, name):
    (tmp_path / name).touch()
    status, _, stderr = run_bag(tmp_path)
    assert status == 1 and stderr.count("\n") == 1 and "cannot read the bag" in stderr


@pytest.mark.parametrize(
    ("topic", "message_factory"),
    [
        ("/depth_camera/image_raw", create_image),
        ("/depth_camera/jpeg", create_jpeg),
        ("/depth_camera/image_raw/turbo", create_jpeg),
    ],
)
def test_camera_topic_is_selected_by_encoding(run_bag, topic, message_factory):
    rows = [
        ("/depth_camera/camera_info", 1, create_info(1)),
        (topic, 1, message_factory(1)),
        ("/range/image", 2, create_depth(2)),
        ("/confidence/image", 2, create_depth(2, encoding="mono16")),
        ("/range/packed", 2, create_jpeg(2, "16UC1; compressedDepth png")),
    ]
    assert run_bag(rows) == (0, [1], "")


def test_raw_topic_takes_precedence_over_its_compressed_copy(run_bag):
    assert run_bag([*create_rows([1]), (f"{IMAGE_TOPIC}/jpeg", 2, create_jpeg(2))]) == (0, [1], "")


@pytest.mark.parametrize("stamp_s", [0, 5])
def test_depth_without_unique_stamps_is_paired_by_record_time(run_bag, stub_detector, stamp_s):
    rows = [(INFO_TOPIC, 1, create_info(stamp_s))]
    rows += [(IMAGE_TOPIC, 1 + index / 10, create_image(stamp_s)) for index in range(11)]
    rows += [
        (DEPTH_TOPIC, 1.01 + index / 10, create_depth(stamp_s, 1000 * (index + 1)))
        for index in range(9)
    ]
    status, times_s, stderr = run_bag(rows, "--depth", DEPTH_TOPIC, "--every", 0.5)
    assert (status, times_s) == (1, [1, 1.5]) and "no depth image" in stderr
    assert [frame.depth[0, 0] for frame in stub_detector.frames] == pytest.approx([1, 6])


def test_frozen_camera_is_skipped_until_it_recovers(run_bag):
    rows = [(IMAGE_TOPIC, time_s, create_image(1)) for time_s in range(2, 7)]
    status, times_s, stderr = run_bag([*create_rows([1, 7]), *rows])
    assert (status, times_s) == (1, [1, 2, 3, 7])
    assert "3 images from 4.000 s to 6.000 s: the camera is frozen" in stderr


def test_camera_info_is_selected_by_frame_then_by_stamp(run_bag, stub_detector):
    rows = [(IMAGE_TOPIC, time_s, create_image(time_s)) for time_s in (2, 5, 9)]
    rows += [(INFO_TOPIC, time_s - 0.01, create_info(time_s, "rear", 200)) for time_s in (2, 5, 9)]
    rows += [(INFO_TOPIC, 1, create_info(1)), (INFO_TOPIC, 5.1, create_info(5, focal_length=400))]
    assert run_bag(rows) == (0, [2, 5, 9], "")
    assert [frame.camera.fx for frame in stub_detector.frames] == [300, 400, 400]


def test_camera_info_of_another_camera_prints_one_error_line(run_bag):
    rows = [(IMAGE_TOPIC, time_s, create_image(time_s)) for time_s in (1, 2)]
    status, times_s, stderr = run_bag([(INFO_TOPIC, 1, create_info(1, "rear")), *rows])
    assert (status, times_s, stderr.count("\n")) == (1, [], 1) and "different cameras" in stderr


@pytest.mark.parametrize(
    ("partner_x", "stereo_frame", "expected_x"),
    [(-0.1, "auto", 0), (0.1, "auto", 0.1), (-0.1, "shared", 0.1), (0.1, "own", 0)],
)
def test_stereo_frame_follows_tf_static(run_bag, tmp_path, partner_x, stereo_frame, expected_x):
    rows = [
        (INFO_TOPIC, 1, create_info(1, baseline=0.1)),
        (IMAGE_TOPIC, 1, create_image(1)),
        ("/tf_static", 2, create_transform("base", "optical", 1.0)),
        ("/tf_static", 2, create_transform("base", "partner", 1.0 + partner_x)),
    ]
    assert run_bag(rows, "--stereo-frame", stereo_frame)[0] == 0
    [(_, array)] = read_topic(tmp_path / "out", "/la3d/detections")
    assert array.detections[0].bbox.center.position.x == pytest.approx(expected_x)


def test_off_center_principal_point_requires_cropped(run_bag, tmp_path):
    status, _, stderr = run_bag(
        [(INFO_TOPIC, 1, create_info(1, cx=20)), (IMAGE_TOPIC, 1, create_image(1))]
    )
    assert status == 1 and "cropped" in stderr
    assert run_bag(tmp_path / "in", "--cropped") == (0, [1], "")


@pytest.mark.parametrize("storage", ["mcap", "sqlite3", "ros1"])
def test_invalid_frames_and_messages_are_skipped(run_bag, tmp_path, storage):
    rows = [*create_rows(range(1, 7)), ("/tf", 6, create_transform("base", "optical", 0.0))]
    rows[2] = (INFO_TOPIC, 2, create_info(2, focal_length=0))
    rows[5] = (IMAGE_TOPIC, 3, create_image(3, value=REJECTED_PIXEL_VALUE))
    source = write_bag(tmp_path / "in", rows, storage, truncated_indices=(7, 8, 12))
    status, times_s, stderr = run_bag(source)
    assert (status, times_s, stderr.count("skipped")) == (1, [1, 5, 6], 5)


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
@pytest.mark.parametrize(("max_size", "image_count"), [(2000, 1), (100_000, 1), (100_000, 20)])
def test_failed_write_prints_one_error_line(run_bag, tmp_path, storage, max_size, image_count):
    source = write_bag(tmp_path / "in", create_rows(range(1, image_count + 1)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))
    try:
        status, _, stderr = run_bag(source, "--storage", storage)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and stderr.count("\n") == 1
    assert stderr.startswith(f"error: cannot write {tmp_path / 'out'}: ")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_control_characters_in_topics_are_escaped(run_bag):
    stderr = run_bag([*create_rows([1]), ("/rear\x1b[2J", 1, create_image(1))])[2]
    assert "/rear\\x1b[2J" in stderr and "\x1b" not in stderr
