"""Creates rclpy messages, and converts query messages."""

import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from la3d_ros.msg import Query as QueryMessage
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesis

from la3d.core.query import BoxPrompt, Query
from la3d.errors import InvalidQueryError
from la3d.ros_conversions.detections import bounding_box_to_corners
from la3d.ros_conversions.geometry import Message


@cache
def _import_message_class(message_type: str) -> Any:
    package, name = message_type.split("/")
    return getattr(import_module(f"{package}.msg"), name)


def create_message(message_type: str, /, **fields: Any) -> Message:
    """Create a message of a type such as `std_msgs/Header`. This is rclpy's MessageFactory."""
    if isinstance(fields.get("data"), bytes):
        fields["data"] = array.array("B", fields["data"])  # rclpy checks other types byte by byte
    return _import_message_class(message_type)(**fields)


def _get_best_hypothesis(detection: Detection2D) -> ObjectHypothesis:
    hypotheses = [result.hypothesis for result in detection.results]
    return max(hypotheses, key=lambda hypothesis: hypothesis.score, default=ObjectHypothesis())


def message_to_query(message: QueryMessage, source_boxes: Sequence[Detection2D] = ()) -> Query:
    """Convert a Query message to the library's Query.

    Args:
        message: The phrases, pixels and boxes.
        source_boxes: If given, the score and id of each of `message.boxes`.

    Raises:
        InvalidQueryError: The query is empty, or one of its prompts is invalid.
    """
    names = message.box_names or [""] * len(message.boxes)
    if len(names) != len(message.boxes):
        raise InvalidQueryError(f"there are {len(names)} box_names for {len(message.boxes)} boxes")
    boxes = [
        BoxPrompt(bounding_box_to_corners(box), name)
        for box, name in zip(message.boxes, names, strict=True)
    ]
    for index, source_box in enumerate(source_boxes):
        score = _get_best_hypothesis(source_box).score or 1.0  # zero means that it is unset
        boxes[index] = replace(boxes[index], score=score, id=source_box.id)
    clicks = [(pixel.x, pixel.y) for pixel in message.pixels]
    return Query(phrases=message.phrases, clicks=clicks, boxes=boxes)


def create_box_query_message(message: Detection2DArray) -> QueryMessage:
    """Create the query that lifts a 2D detector's boxes, on the image with their stamp."""
    return QueryMessage(
        boxes=[detection.bbox for detection in message.detections],
        box_names=[_get_best_hypothesis(detection).class_id for detection in message.detections],
        stamp=message.header.stamp,
    )
