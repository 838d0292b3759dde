"""Converts detections and notices to RViz markers."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from la3d.core.detection import Detection
from la3d.ros_conversions.geometry import (
    Message,
    MessageFactory,
    create_point_message,
)
from la3d.utils.arrays import Array
from la3d.utils.text import escape_control_characters
from la3d.visualization.style import WIREFRAME, format_caption, get_range_colors

# Constants of visualization_msgs/Marker.
LINE_LIST = 5
TEXT_VIEW_FACING = 9
DELETEALL = 3
# Fractions of the range, so that near and far boxes have one apparent size from the camera.
LINE_WIDTH_FRACTION = 0.004
TEXT_HEIGHT_FRACTION = 0.035
NOTICE_POSITION_M = np.array([0, 0.5, 1.0])  # in the optical frame, below the image
NOTICE_HEIGHT_M = 0.07
NOTICE_RGB = (255, 190, 40)
MAX_NOTICE_LENGTH = 300
NOTICE_LINE_LENGTH = 60


def _create_marker(
    create_message: MessageFactory, rgb: Sequence[int], scale: Array, position: Array, **fields: Any
) -> Message:
    red, green, blue = (value / 255 for value in rgb)
    point = create_point_message(create_message, position)
    return create_message(
        "visualization_msgs/Marker",
        color=create_message("std_msgs/ColorRGBA", r=red, g=green, b=blue, a=1.0),
        scale=create_point_message(create_message, scale, "Vector3"),
        pose=create_message("geometry_msgs/Pose", position=point),
        **fields,
    )


def _create_text_marker(
    create_message: MessageFactory,
    rgb: Sequence[int],
    height: float,
    position: Array,
    **fields: Any,
) -> Message:
    scale = np.array([height / 3, 0, height])  # x is the width of a space
    return _create_marker(create_message, rgb, scale, position, type=TEXT_VIEW_FACING, **fields)


def _create_detection_markers(
    create_message: MessageFactory, rank: int, detection: Detection, rgb: list[int], header: Message
) -> list[Message]:
    box = detection.box
    line_scale = np.array([LINE_WIDTH_FRACTION * detection.range, 0, 0])
    points = [create_point_message(create_message, each) for each in box.map_unit_points(WIREFRAME)]
    line_fields = {"header": header, "ns": "boxes", "id": rank, "type": LINE_LIST, "points": points}
    text_height = TEXT_HEIGHT_FRACTION * detection.range
    text_position = box.center - (box.dimensions[1] / 2 + text_height) * box.rotation[:, 1]
    caption = format_caption(rank, detection)
    text_fields = {"header": header, "ns": "labels", "id": rank, "text": caption}
    return [
        _create_marker(create_message, rgb, line_scale, np.zeros(3), **line_fields),
        _create_text_marker(create_message, rgb, text_height, text_position, **text_fields),
    ]


def create_markers(
    create_message: MessageFactory, detections: Sequence[Detection], header: Message
) -> Message:
    """Return a MarkerArray that replaces all earlier markers with wireframes and captions."""
    # RViz 2 clears only the marker's own namespace, unless that is empty.
    markers = [create_message("visualization_msgs/Marker", header=header, ns="", action=DELETEALL)]
    for index, rgb in enumerate(get_range_colors(detections)):
        detection = detections[index]
        markers += _create_detection_markers(create_message, index + 1, detection, rgb, header)
    return create_message("visualization_msgs/MarkerArray", markers=markers)


def create_notice_marker(create_message: MessageFactory, text: str, frame_id: str) -> Message:
    """Return a text Marker for the operator. Its zero stamp makes RViz use the latest transform."""
    return _create_text_marker(
        create_message,
        NOTICE_RGB,
        NOTICE_HEIGHT_M,
        NOTICE_POSITION_M,
        header=create_message("std_msgs/Header", frame_id=frame_id),
        ns="notice",
        text=textwrap.fill(escape_control_characters(text[:MAX_NOTICE_LENGTH]), NOTICE_LINE_LENGTH),
    )
