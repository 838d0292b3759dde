"""The message types for `rosbags`, including vision_msgs."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from la3d.ros_conversions.geometry import Message


@cache
def load_typestore() -> Typestore:
    """Return the standard ROS 2 types and the packaged vision_msgs definitions."""
    typestore = get_typestore(Stores.ROS2_JAZZY)
    for file in files("la3d.ros_conversions").joinpath("vision_msgs/msg").iterdir():
        message_type = f"vision_msgs/msg/{file.name.removesuffix('.msg')}"
        typestore.register(get_types_from_msg(file.read_text("utf-8"), message_type))
    return typestore


def _create_default_value(node_type: Nodetype, description: Any) -> Any:
    if node_type == Nodetype.NAME:
        return create_message(description.replace("/msg/", "/"))
    if node_type == Nodetype.BASE:
        return "" if description[0] == "string" else 0
    (element_node_type, element_description), length = description
    if element_node_type == Nodetype.BASE:
        return np.zeros(length if node_type == Nodetype.ARRAY else 0, element_description[0])
    return []


def create_message(message_type: str, /, **fields: Any) -> Message:
    """Create a message such as `std_msgs/Header`. Omitted fields get ROS's default values."""
    qualified_type = message_type.replace("/", "/msg/")
    _, field_definitions = load_typestore().fielddefs[qualified_type]
    defaults = {
        name: _create_default_value(*definition)
        for name, definition in field_definitions
        if name not in fields
    }
    if qualified_type == "geometry_msgs/msg/Quaternion":
        defaults["w"] = 1.0
    if isinstance(fields.get("data"), bytes):
        fields["data"] = np.frombuffer(fields["data"], np.uint8)
    return load_typestore().types[qualified_type](**defaults | fields)
