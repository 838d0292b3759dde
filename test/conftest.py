import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import la3d
from la3d.examples.demo_scene import load_demo_scene
from support.builders import RECIPES, run_cli

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def detector():
    return la3d.Detector.load("edge")


@pytest.fixture(scope="session")
def demo_scene():
    return load_demo_scene()


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the evaluation frames in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def smoke_model(tmp_path_factory):
    """Trained once for all workers."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smoke"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "la3d.json").exists():
            assert run_cli("train", RECIPES / "smoke.yaml", f"output={directory}") == 0
    return directory
