"""Declares, validates and reads the node's parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np
from rcl_interfaces.msg import FloatingPointRange, ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from la3d.core.query import DEFAULT_THRESHOLD
from la3d.errors import InputError
from la3d.ros_conversions.camera_frame import CameraOptions
from la3d.ros_conversions.stereo import STEREO_FRAMES
from la3d.runtime.precision import PRECISION_HELP, PRECISIONS
from la3d_ros.transforms import HAS_TF


def _define_parameter(default: Any, description: str, **constraints: Any) -> Any:
    """Define a read-only parameter, unless `constraints` make it writable.

    The constraints are `choices`, `limits`, `dynamic` (writable at any time) and `load_time`
    (writable while no model is loaded).
    """
    return field(default=default, metadata={"description": description, **constraints})


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """A snapshot of the node's parameters. An invalid value raises InputError."""

    model: str = _define_parameter(
        "edge", "edge, a checkpoint directory, or its name on the hub", load_time=True
    )
    device: str = _define_parameter("auto", "auto, cpu, cuda or cuda:N", load_time=True)
    precision: str = _define_parameter("auto", PRECISION_HELP, choices=PRECISIONS, load_time=True)
    autostart: bool = _define_parameter(True, "Configure and activate at startup")
    threshold: float = _define_parameter(
        DEFAULT_THRESHOLD, "The minimum confidence of a text match", limits=(0.0, 1.0), dynamic=True
    )
    image_state: str = _define_parameter(
        "auto",
        "Whether the image is raw or rectified; auto infers it from the topic name",
        choices=("auto", "raw", "rectified"),
    )
    transport: str = _define_parameter(
        "auto",
        "auto selects the compressed topic if the raw one is absent or best effort",
        choices=("auto", "raw", "compressed"),
    )
    frame_id: str = _define_parameter("", "The optical frame, if the image header names another")
    cropped: bool = _define_parameter(
        False, "The image is a crop, so its principal point may be far from its center"
    )
    stereo_frame: str = _define_parameter(
        "auto",
        "Whether a stereo pair's second camera names the pair's shared frame, or its own",
        choices=STEREO_FRAMES,
    )
    max_frame_age: float = _define_parameter(
        2.0,
        "The age in seconds above which the newest image is rejected; 0 for no limit",
        limits=(0.0, 86400.0),
        dynamic=True,
    )
    intrinsics: tuple[float, ...] = _define_parameter(
        (0.0, 0.0, 0.0, 0.0), "fx, fy, cx, cy of an undistorted image, instead of CameraInfo"
    )
    ground_frame: str = _define_parameter(
        "", "A frame whose z is the height above the ground, for gravity and height", dynamic=True
    )
    target_frame: str = _define_parameter(
        "", "A frame to publish the boxes in as well", dynamic=True
    )
    watch_rate: float = _define_parameter(
        10.0, "The maximum rate of the continuous query, in Hz", limits=(0.01, 1000.0), dynamic=True
    )
    presets: tuple[str, ...] = _define_parameter(
        ("person", "chair", "table", "cup", "bottle"), "Phrases for the RViz menu", dynamic=True
    )

    def __post_init__(self) -> None:
        for definition in fields(self):
            name = definition.name
            value = getattr(self, name)
            limits = definition.metadata.get("limits")
            if limits and not (_is_number(value) and limits[0] <= value <= limits[1]):
                raise InputError(f"{name} must be from {limits[0]} to {limits[1]}, not {value!r}")
            choices = definition.metadata.get("choices")
            if choices and value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if np.shape(self.intrinsics) != (4,) or not all(map(_is_number, self.intrinsics)):
            raise InputError("intrinsics must be four numbers: fx, fy, cx, cy")
        if np.ndim(self.presets) != 1 or not all(isinstance(item, str) for item in self.presets):
            raise InputError("presets must be a list of phrases")
        if (self.ground_frame or self.target_frame) and not HAS_TF:
            raise InputError("ground_frame and target_frame need tf2_ros, which is not installed")

    @property
    def camera_options(self) -> CameraOptions:
        """The parameters that describe the camera."""
        names = [definition.name for definition in fields(CameraOptions)]
        return CameraOptions(**{name: getattr(self, name) for name in names})


_METADATA_BY_NAME = {definition.name: definition.metadata for definition in fields(Parameters)}


def declare_parameters(node: Node, is_model_loaded: Callable[[], bool]) -> None:
    """Declare each field of Parameters on `node`, and validate later changes."""
    for definition in fields(Parameters):
        metadata = definition.metadata
        descriptor = ParameterDescriptor(
            description=metadata["description"],
            read_only=not (metadata.get("dynamic") or metadata.get("load_time")),
            dynamic_typing=not isinstance(definition.default, str | bool),  # accept 0 for 0.0
        )
        if "limits" in metadata:
            minimum, maximum = metadata["limits"]
            value_range = FloatingPointRange(from_value=minimum, to_value=maximum)
            descriptor.floating_point_range = [value_range]
        node.declare_parameter(definition.name, definition.default, descriptor)
    node.add_on_set_parameters_callback(partial(_validate_changes, node, is_model_loaded))


def get_parameters(node: Node) -> Parameters:
    """Return the current values of the parameters of `node`."""
    return Parameters(**{name: node.get_parameter(name).value for name in _METADATA_BY_NAME})


def _validate_changes(
    node: Node, is_model_loaded: Callable[[], bool], changes: list[Parameter]
) -> SetParametersResult:
    values = {change.name: change.value for change in changes if change.name in _METADATA_BY_NAME}
    try:
        if is_model_loaded() and any(_METADATA_BY_NAME[name].get("load_time") for name in values):
            raise InputError("the model is loaded; deactivate and clean up first")
        replace(get_parameters(node), **values)
    except InputError as error:
        return SetParametersResult(successful=False, reason=str(error))
    return SetParametersResult(successful=True)
