"""The launch files and the RViz layout, as data and on ROS's `launch` where that is installed."""

import re
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from la3d_ros.msg import Result

from la3d_ros.parameters import Parameters
from la3d_ros.rviz.image_cloud import POINT_SPACING_M
from la3d_ros.tools.harness import create_camera_info, open_local_harness
from support.ros_harness import create_rgb_message, get_labels, publish_frame, query_until_status

ROOT = Path(__file__).parents[2]
requires_launch = pytest.mark.skipif(
    not shutil.which("ros2"), reason="needs ROS's launch and ros2cli"
)
LAUNCH_FILES = sorted(path.name for path in (ROOT / "launch").iterdir())
PACKAGE_SHARE = "$(find-pkg-share la3d_ros)/"
USB_CAM_MAX_STAMP_LAG_S = 1.0


def parse_launch_file(name):
    return ElementTree.parse(ROOT / "launch" / name).getroot()


def get_argument_defaults(name):
    return {arg.get("name"): arg.get("default") for arg in parse_launch_file(name).findall("arg")}


def get_node_parameters(name, package):
    """Return the parameters of the node from `package`, with argument defaults substituted."""
    defaults = get_argument_defaults(name)
    return {
        param.get("name"): re.sub(
            r"\$\(var (\w+)\)", lambda match: defaults[match[1]] or "", param.get("value")
        )
        for param in parse_launch_file(name).findall(f"node[@pkg='{package}']/param")
    }


@pytest.mark.parametrize("name", LAUNCH_FILES)
def test_referenced_arguments_and_files_exist(name):
    text = (ROOT / "launch" / name).read_text()
    assert set(re.findall(r"\$\(var (\w+)\)", text)) <= set(get_argument_defaults(name))
    for path in re.findall(re.escape(PACKAGE_SHARE) + r"([\w./]+)", text):
        assert (ROOT / path).is_file()
    for include in parse_launch_file(name).findall("include"):
        declared_arguments = get_argument_defaults(Path(include.get("file")).name)
        assert {arg.get("name") for arg in include} <= set(declared_arguments)


def test_webcam_keeps_the_camera_brightness():
    assert get_node_parameters("webcam.launch.xml", "usb_cam")["brightness"] == "-1"


def test_webcam_max_frame_age_includes_the_stamp_lag():
    path = get_argument_defaults("webcam.launch.xml")["params_file"].removeprefix(PACKAGE_SHARE)
    values = yaml.safe_load((ROOT / path).read_text())["/**"]["ros__parameters"]
    expected = Parameters().max_frame_age + USB_CAM_MAX_STAMP_LAG_S
    assert Parameters(**values) == Parameters(max_frame_age=expected)


@pytest.mark.parametrize("stream", ["infra", "infra1", "infra2", "gyro", "accel", "motion"])
def test_realsense_disables_unused_stream(stream):
    parameters = get_node_parameters("realsense.launch.xml", "realsense2_camera")
    assert parameters[f"enable_{stream}"] == "false"


def test_rviz_layout_shows_both_docks():
    geometry = yaml.safe_load((ROOT / "config/la3d.rviz").read_text())["Window Geometry"]
    assert geometry["Hide Left Dock"] is False and geometry["Hide Right Dock"] is False


@requires_launch
@pytest.mark.parametrize("name", LAUNCH_FILES)
def test_launch_file_loads(name):
    command = ["ros2", "launch", "la3d_ros", name, "--show-args"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "'namespace'" in output


@requires_launch
def test_detector_launches_in_a_namespace(demo_scene):
    with open_local_harness() as harness:
        arguments = f"namespace:={harness.namespace[1:]}", "image:=cam/image_raw"
        harness.process = subprocess.Popen(
            ["ros2", "launch", "la3d_ros", "detector.launch.xml", *arguments]
        )
        try:
            harness.wait_for_node()
            harness.publish_and_wait("cam/camera_info", create_camera_info(demo_scene.camera))
            publish_frame(harness, create_rgb_message(demo_scene.image), topic="cam/image_raw")
            assert "motorcycle" in get_labels(query_until_status(harness, Result.OK))
        finally:
            harness.process.send_signal(signal.SIGINT)
            assert harness.process.wait(60) == 0


def test_rviz_layout_matches_topics_and_point_spacing():
    text = (ROOT / "config/la3d.rviz").read_text()
    reference = (ROOT / "docs/ros.md").read_text()
    assert all(f"`~/{topic}`" in reference for topic in re.findall(r": la3d/([\w/]+)", text))
    displays = yaml.safe_load(text)["Visualization Manager"]["Displays"]
    point_size_m = next(display["Size (m)"] for display in displays if "Size (m)" in display)
    assert POINT_SPACING_M <= point_size_m < 2 * POINT_SPACING_M
