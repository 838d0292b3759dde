"""Starting `edge` offline: the hub's endpoint is a local port that is bound but not listening."""

import json
import os
import socket
import subprocess
import sys

import cv2
import pytest


@pytest.fixture
def run_detect(tmp_path, demo_scene):
    cv2.imwrite(str(tmp_path / "image.png"), demo_scene.image[..., ::-1])
    command = [sys.executable, "-m", "la3d", "detect", "image.png", "--fov", "40", "--json"]
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        offline_env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{bound_socket.getsockname()[1]}",
            "NO_PROXY": "*",
        }
        yield lambda **extra_env: subprocess.run(
            [*command, "--text", "red motorcycle"],
            cwd=tmp_path,
            env=os.environ | offline_env | extra_env,
            capture_output=True,
            text=True,
        )


def test_warm_cache_needs_no_network(detector, run_detect):
    process = run_detect()
    assert not process.stderr
    assert json.loads(process.stdout)[0]["label"] == "red motorcycle"


def test_cold_cache_error_names_the_model_and_the_fetch_command(run_detect, tmp_path):
    process = run_detect(HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert process.returncode == 1
    assert "facebook/detr" in process.stderr
    assert "la3d fetch" in process.stderr


def test_edge_on_a_cpu_imports_neither_transformers_models_nor_torchvision(detector):
    """Each of these imports adds seconds to the start."""
    if detector.setup != "cpu in int8":
        pytest.skip("needs ONNX Runtime, and no GPU")
    code = "import la3d, sys; la3d.Detector.load().warm_up(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "onnxruntime" in modules
    assert "transformers.modeling_utils" not in modules
    assert "torchvision" not in modules
