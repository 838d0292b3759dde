"""Imports run in one direction, from the node and the command down to geometry."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A module may import from its own entry, and from the rows above its own.
RUNTIME_LAYERS = [
    "errors",
    "utils",
    "runtime geometry",
    "core",
    "io sequence visualization",
    "decoding ros_conversions",
    "models",
    "postprocessing",
    "detector",
    "pipeline",
    "rosbag examples",
]
OFFLINE_LAYERS = ["data", "evaluation training", "bench", "cli", "__init__ __main__"]
RANKS = {
    name: rank for rank, row in enumerate(RUNTIME_LAYERS + OFFLINE_LAYERS) for name in row.split()
}
ROS_PACKAGES = ("rclpy", "la3d_ros", "tf2_ros")
NODE_CLIENTS = ("examples", "tools", "soak", "overhead")


def list_imports(directory):
    """Yield the first path component of each module, with each dotted name that it imports."""
    for path in directory.rglob("*.py"):
        component = path.relative_to(directory).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((component, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((component, f"{node.module}.{alias.name}") for alias in node.names)


def test_library_imports_only_lower_layers_and_never_ros():
    violations = []
    for component, name in list_imports(ROOT / "model/la3d"):
        package, target = [*name.split("."), ""][:2]
        is_internal = package == "la3d" and target not in (component, "")
        is_ros = package in ROS_PACKAGES or package.endswith("_msgs")
        if is_ros or (is_internal and RANKS[target] >= RANKS[component]):
            violations.append(f"{component} imports {name}")
    assert not violations


def test_node_imports_no_client_dataset_or_benchmark_code():
    prefixes = [f"la3d_ros.{name}." for name in NODE_CLIENTS]
    prefixes += [f"la3d.{name}." for name in " ".join(OFFLINE_LAYERS).split()]
    violations = [
        f"{component} imports {name}"
        for component, name in list_imports(ROOT / "la3d_ros")
        if component not in NODE_CLIENTS and f"{name}.".startswith(tuple(prefixes))
    ]
    assert not violations


@pytest.mark.parametrize("path", ["la3d_ros", "model/la3d/rosbag", "model/la3d/evaluation"])
def test_every_front_end_uses_the_one_pipeline(path):
    assert "la3d.pipeline.Pipeline" in {name for _, name in list_imports(ROOT / path)}
