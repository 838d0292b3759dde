"""The `la3d` commands with the real detector."""

import json
import subprocess
import sys

import cv2
import pytest

from la3d.io.images import read_image
from support.builders import MOTORCYCLE_BOX, run_cli

INTRINSICS_OPTION = "--intrinsics 994.978 994.978 311.193 254.877"


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch, demo_scene):
    """Run a command in a directory with image.png. Return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("image.png", demo_scene.image[..., ::-1])
    return lambda command: (run_cli(*command.split()), *capsys.readouterr())


def test_detect_prints_one_json_line_per_image(run_command, tmp_path):
    command = f"detect image.png image.png {INTRINSICS_OPTION} --text motorcycle --json"
    status, stdout, _ = run_command(command)
    first, second = map(json.loads, stdout.splitlines())
    assert status == 0 and first == second
    assert set(first[0]) == {"label", "score", "bbox", "center_cam", "dimensions", "R_cam"}
    assert not list(tmp_path.glob(".*"))


def test_demo_prints_detections_and_writes_a_figure(run_command, tmp_path, demo_scene):
    status, stdout, _ = run_command("demo")
    assert status == 0 and "motorcycle" in stdout and "ground-truth z" in stdout
    figure = read_image(tmp_path / "demo.png")
    assert figure.shape == (500, 741 + 500, 3)
    assert 0.005 < (figure[:, :741] != demo_scene.image).any(axis=2).mean() < 0.3


def test_predict_output_scores_100_against_detect_output(run_command, tmp_path, demo_scene):
    corners = " ".join(map(str, MOTORCYCLE_BOX))
    command = f"detect image.png {INTRINSICS_OPTION} --box {corners} --text motorcycle --json"
    [detection] = json.loads(run_command(command)[1])
    label = {"image_id": 3, "category_id": 9, "bbox2D_trunc": MOTORCYCLE_BOX} | detection
    image = {"id": 3, "width": 741, "height": 500, "K": demo_scene.camera.matrix.tolist()}
    dataset = {
        "images": [image | {"file_path": "image.png"}],
        "categories": [{"id": 9, "name": "motorcycle"}],
        "annotations": [label] * 5,
    }
    (tmp_path / "labels.json").write_text(json.dumps(dataset))
    predict = "predict labels.json --prompt box"
    assert run_command(f"{predict} --out predictions.json")[0] == 0
    assert json.loads(run_command("eval labels.json predictions.json --json")[1])["ap3d"] == 100
    assert "no image in the annotations" in run_command(f"{predict} --use depth --out x")[2]
    assert "overwrite" in run_command(f"{predict} --out labels.json")[2]


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("detect image.png --text cup", "--intrinsics"),
        ("detect image.png --fov 60 --camera c.yaml --text cup", "exactly one"),
        ("detect image.png --intrinsics 0 0 0 0 --text cup", "positive"),
        ("detect image.png --fov 60", "--text"),
        ("detect image.png --fov 60 --text ,", "empty"),
        ("detect image.png --fov 60 --click 900 5", "outside the 741x500"),
        ("detect image.png --fov 60 --text cup --depth image.png", "16-bit"),
        ("detect image.png --fov 60 --text cup --draw image.png", "overwrite"),
        ("detect image.png --fov 60 --text cup --device tpu9", "tpu9"),
        ("detect image.png --fov wide --text cup", "--fov"),
        ("detect missing.png --fov 60 --text cup", "missing.png"),
        ("eval image.png image.png", "not an Omni3D"),
        ("eval missing.json missing.json", "missing.json"),
        ("train image.png", "image.png"),
    ],
)
def test_invalid_input_prints_one_error_line(run_command, command, expected_error):
    status, stdout, stderr = run_command(command)
    assert status and not stdout
    assert stderr.startswith("error: ") and stderr.count("\n") == 1 and expected_error in stderr


def test_cli_imports_neither_torch_nor_ros():
    script = "import sys, la3d.cli.main; sys.exit('torch' in sys.modules or 'rclpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
