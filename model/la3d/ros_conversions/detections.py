"""Converts detections to and from vision_msgs."""

import math

import numpy as np

from la3d.core.detection import Detection
from la3d.errors import InvalidQueryError
from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.boxes_3d import REP_103_AXES, Box3D
from la3d.geometry.poses import Pose
from la3d.ros_conversions.geometry import (
    Message,
    MessageFactory,
    create_point_message,
    create_pose_message,
    message_to_pose,
    vector_to_array,
)


def bounding_box_to_corners(box: Message) -> tuple[float, float, float, float]:
    """Return x1, y1, x2, y2 of the axis-aligned box around a BoundingBox2D.

    Raises:
        InvalidQueryError: A size is not positive, or the angle is not finite.
    """
    center = box.center.position
    theta = box.center.theta
    if not (box.size_x > 0 and box.size_y > 0 and math.isfinite(theta)):
        raise InvalidQueryError(
            f"a box has size_x {box.size_x:g}, size_y {box.size_y:g} and theta {theta:g}; "
            "the sizes must be positive and theta finite"
        )
    cosine = abs(math.cos(theta))
    sine = abs(math.sin(theta))
    x = (box.size_x * cosine + box.size_y * sine) / 2
    y = (box.size_x * sine + box.size_y * cosine) / 2
    return center.x - x, center.y - y, center.x + x, center.y + y


def create_detection_messages(
    create_message: MessageFactory, detection: Detection, header: Message
) -> tuple[Message, Message]:
    """Return a Detection3D, whose box has REP 103's axes, and a Detection2D."""
    box = detection.box
    pose = create_pose_message(create_message, Pose(box.rotation @ REP_103_AXES, box.center))
    result = create_message(
        "vision_msgs/ObjectHypothesisWithPose",
        hypothesis=create_message(
            "vision_msgs/ObjectHypothesis", class_id=detection.label, score=detection.score
        ),
        pose=create_message(
            "geometry_msgs/PoseWithCovariance", pose=pose, covariance=detection.covariance.ravel()
        ),
    )
    size = create_point_message(create_message, box.extents @ np.abs(REP_103_AXES), "Vector3")
    box_3d = create_message("vision_msgs/BoundingBox3D", center=pose, size=size)

    u, v = get_box_centers(detection.box_2d).tolist()
    width, height = get_box_sizes(detection.box_2d).tolist()
    position = create_message("vision_msgs/Point2D", x=u, y=v)
    center = create_message("vision_msgs/Pose2D", position=position)
    box_2d = create_message("vision_msgs/BoundingBox2D", center=center, size_x=width, size_y=height)

    fields = {"header": header, "results": [result], "id": detection.id}
    return (
        create_message("vision_msgs/Detection3D", bbox=box_3d, **fields),
        create_message("vision_msgs/Detection2D", bbox=box_2d, **fields),
    )


def create_detection_arrays(
    create_message: MessageFactory, detections: list[Detection], header: Message
) -> tuple[Message, Message]:
    """Return a Detection3DArray and a Detection2DArray, index for index."""
    pairs = [create_detection_messages(create_message, each, header) for each in detections]
    messages_3d = [message_3d for message_3d, _ in pairs]
    messages_2d = [message_2d for _, message_2d in pairs]
    return (
        create_message("vision_msgs/Detection3DArray", header=header, detections=messages_3d),
        create_message("vision_msgs/Detection2DArray", header=header, detections=messages_2d),
    )


def messages_to_detection(
    message_3d: Message, message_2d: Message, measured: bool, prompt: int
) -> Detection:
    """Invert `create_detection_messages`. The messages do not hold `measured` and `prompt`."""
    box = message_3d.bbox
    pose = message_to_pose(box.center.position, box.center.orientation)
    extents = np.abs(REP_103_AXES) @ vector_to_array(box.size)
    result = message_3d.results[0]
    return Detection(
        label=result.hypothesis.class_id,
        score=result.hypothesis.score,
        box_2d=np.array(bounding_box_to_corners(message_2d.bbox)),
        box=Box3D(pose.position, extents[::-1], pose.rotation @ REP_103_AXES.T),
        covariance=np.reshape(result.pose.covariance, (6, 6)),
        measured=measured,
        prompt=prompt,
        id=message_3d.id,
    )


def result_to_detections(result: Message) -> list[Detection]:
    """Return the detections in a la3d_ros/Result."""
    columns = result.detections, result.detections_2d, result.measured, result.prompts
    return [messages_to_detection(*row) for row in zip(*columns, strict=True)]
