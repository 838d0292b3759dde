"""The commands on invalid files, crops, full disks and control characters."""

import json
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

from la3d.data.annotations import box_to_record
from la3d.utils.filesystem import WriteError, write_atomically
from support.builders import VGA, create_box, run_cli
from support.stub_detector import REJECTED_PIXEL_VALUE, install_stub_detector

CROPPED_CAMERA = replace(VGA, cx=150, cy=100)
BOX = create_box((0.5, 0.5, 4))
DETECT_COMMAND = ("detect", "--fov", 60, "--text", "chair")
PREDICT_COMMAND = ("predict", "--prompt", "text", "--out", "out.json")


@pytest.fixture(autouse=True)
def stub_detector(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("valid.png", np.zeros((480, 640, 3), np.uint8))
    cv2.imwrite("rejected.png", np.full((480, 640, 3), REJECTED_PIXEL_VALUE, np.uint8))
    Path("empty.png").touch()
    return install_stub_detector(monkeypatch)


def write_dataset(file_names, camera=VGA, boxes_2d=None):
    """Write a dataset with one label per image. Only the first label has `boxes_2d`."""
    image = {"width": 640, "height": 480, "K": camera.matrix.tolist()}
    images = [image | {"id": index, "file_path": name} for index, name in enumerate(file_names)]
    labels = [
        {"image_id": index, "category_id": 1} | box_to_record(BOX) for index in range(len(images))
    ]
    labels[0] |= {f"bbox2D_{key}": value.tolist() for key, value in (boxes_2d or {}).items()}
    dataset = {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "chair"}]}
    Path("labels.json").write_text(json.dumps(dataset))
    return "labels.json"


def test_detect_prints_one_json_line_for_each_image(capsys):
    names = ["empty.png", "valid.png", "missing.png", "rejected.png", ".", "valid.png"]
    assert run_cli(*DETECT_COMMAND, "--json", *names) == 1
    stdout, stderr = capsys.readouterr()
    results = [json.loads(line) for line in stdout.splitlines()]
    assert [type(result) for result in results] == [dict, list, dict, dict, dict, list]
    assert results[3]["image"] == "rejected.png" and "wrong unit" in results[3]["error"]
    assert stderr.count("error: ") == 4


def test_detect_accepts_a_crop_only_with_cropped(capsys):
    command = ("detect", "valid.png", "--text", "chair", "--intrinsics", 500, 500, 150, 100)
    assert run_cli(*command) == 1 and "cropped" in capsys.readouterr().err
    assert run_cli(*command, "--cropped") == 0


def test_predict_skips_only_invalid_images(capsys):
    names = ["empty.png", "valid.png", "missing.png", "rejected.png", "valid.png"]
    assert run_cli(*PREDICT_COMMAND, write_dataset(names)) == 1
    predictions = json.loads(Path("out.json").read_text())
    assert [prediction["image_id"] for prediction in predictions] == [1, 4]
    stdout, stderr = capsys.readouterr()
    assert "3  images skipped" in stdout and all(names[index] in stderr for index in (0, 2, 3))


def test_predict_writes_nothing_without_a_usable_image():
    assert (
        run_cli(*PREDICT_COMMAND, write_dataset(["empty.png"])) == 1
        and not Path("out.json").exists()
    )


@pytest.mark.parametrize(
    ("boxes_2d", "is_accepted"),
    [
        ({"proj": CROPPED_CAMERA.project_box(BOX)}, True),
        ({"tight": np.full(4, -1), "trunc": CROPPED_CAMERA.project_box(BOX).round()}, True),
        ({"tight": CROPPED_CAMERA.project_box(BOX) + np.array([15, 10, -15, -10])}, True),
        ({}, False),
        ({"proj": VGA.project_box(BOX)}, False),
        (
            {"tight": 2 * CROPPED_CAMERA.project_box(BOX), "proj": CROPPED_CAMERA.project_box(BOX)},
            False,
        ),
    ],
)
def test_predict_accepts_a_crop_that_its_labels_confirm(
    stub_detector, capsys, boxes_2d, is_accepted
):
    path = write_dataset(["valid.png"] * 2, CROPPED_CAMERA, boxes_2d)
    assert run_cli(*PREDICT_COMMAND, path) == (0 if is_accepted else 1)
    assert len(stub_detector.frames) == (2 if is_accepted else 0)
    stderr = capsys.readouterr().err
    assert is_accepted or ("valid.png" in stderr and "--cropped" in stderr)
    assert run_cli(*PREDICT_COMMAND, path, "--cropped") == 0


def test_boxes_that_a_reader_projected_confirm_no_crop(capsys):
    header = "image,fx,fy,cx,cy,category,x,y,z,width,height,length,yaw,scene\n"
    rows = [f"{name}.png,500,510,150,100,chair,.5,.5,4,1,1,1,20,{name}\n" for name in "ab"]
    for name in "ab":
        Path(f"{name}.png").symlink_to("valid.png")
    Path("labels.csv").write_text(header + "".join(rows))
    assert run_cli("data", "split", "labels.csv", "--out", "split", "--held-out", 0.5) == 0
    for path in ("labels.csv", "split/train.json"):
        assert run_cli(*PREDICT_COMMAND, path) == 1 and "--cropped" in capsys.readouterr().err


@pytest.fixture
def limit_file_size():
    """Call a function as if on a full disk. The limit must not outlast the call."""

    def call_with_limit(function, *arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            return function(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return call_with_limit


@pytest.mark.parametrize(
    "command",
    [
        (*PREDICT_COMMAND, "labels.json", "--prompt", "exhaustive"),
        (*DETECT_COMMAND, "valid.png", "--draw", "out.png"),
        ("data", "instructions", "turns.json", "--out", "out.jsonl"),
        ("data", "split", "labels.json", "--out", "out", "--held-out", 0.5),
    ],
)
def test_failed_write_names_the_output(capsys, limit_file_size, command):
    dataset = json.loads(Path(write_dataset(["valid.png"] * 30)).read_text())
    # The reader's temporary copy of the annotations must fit within the limit.
    Path("labels.json").write_text(
        json.dumps(dataset | {"annotations": dataset["annotations"][:1]})
    )
    turns = [{"from": "human", "value": "<image> What?"}, {"from": "gpt", "value": "Nothing."}]
    Path("turns.json").write_text(json.dumps([{"image": "valid.png", "conversations": turns}] * 30))
    assert limit_file_size(run_cli, *command) == 1
    stderr = capsys.readouterr().err
    assert stderr.startswith("error: cannot write out") and stderr.count("\n") == 1


def test_failed_write_of_tensors_names_the_file(limit_file_size):
    with (
        pytest.raises(WriteError, match="cannot write weights"),
        write_atomically(Path("weights")) as path,
    ):
        limit_file_size(save_file, {"values": np.zeros(1000)}, path)


def test_full_standard_output_prints_one_error_line():
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-m", "la3d", "--help"]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert process.stderr == "error: cannot write standard output: No space left on device\n"


@pytest.mark.parametrize("control", ["\x1b[2J", "\x9b2J", "\x07", "\r", "\n", "\u202e"])
def test_control_characters_are_not_printed(capsys, control):
    name = f"a{control}b.png"
    Path(name).symlink_to("valid.png")
    for command in (
        (*DETECT_COMMAND, name, f"missing_{name}", "--text", f"a{control}b"),
        (*PREDICT_COMMAND, write_dataset([name, f"missing_{name}"])),
        ("eval", name, name),
        ("train", f"missing_{name}"),
        ("fetch", name),
        ("fetch", f"--{name}"),
    ):
        assert run_cli(*command) != 0
        output = "".join(capsys.readouterr())
        assert f"a{control}b" not in output
        assert "".join(output.splitlines()).isprintable()  # a progress bar starts with \r
