"""The dependency declarations and the pip constraints of an installation."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
DISTRIBUTION_NAMES = {
    "backports": "backports.zstd",
    "compression": "backports.zstd",  # in the standard library from Python 3.14
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
}


def read_requirements():
    """Return the requirements of pyproject.toml, extras included. Python 3.10 has no tomllib."""
    text = (ROOT / "pyproject.toml").read_text()
    section = text[text.index("\ndependencies = [") : text.index("[project.scripts]")]
    requirements = map(Requirement, re.findall(r'"([^"]+)"', section))
    return [requirement for requirement in requirements if requirement.name != "la3d"]


def find_imported_packages(directory):
    modules = set()
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


def test_every_dependency_has_a_lower_bound():
    for requirement in read_requirements():
        assert {spec.operator for spec in requirement.specifier} & {">=", "=="}, requirement


def test_every_library_import_is_declared():
    declared_names = {canonicalize_name(requirement.name) for requirement in read_requirements()}
    for package in find_imported_packages(ROOT / "model") - sys.stdlib_module_names - {"la3d"}:
        assert canonicalize_name(DISTRIBUTION_NAMES.get(package, package)) in declared_names


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ("", ""),
        ("numpy==1.21.5 numpydoc==1.2 Pillow==9.0.1", "numpy==1.*"),
        (
            "numpy==2.2.4 torch==2.8.0a0+nv25.6 torchaudio==2.8.0 torchvision==0.23.0",
            "numpy==2.* torch==2.8.0a0+nv25.6 torchvision==0.23.0",
        ),
    ],
)
def test_constraints_pin_torch_and_the_numpy_major_version(tmp_path, installed, expected):
    mock_python = tmp_path / "python3"
    mock_python.write_text(f"#!/bin/sh\nprintf '%s\\n' {installed}\n")
    mock_python.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output([ROOT / "scripts/constraints"], env=environment, text=True)
    assert output.split() == [*expected.split(), "setuptools<80"]
