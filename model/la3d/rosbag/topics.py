"""Selects a recording's image and CameraInfo topics."""

import re
from collections.abc import Sequence

from la3d.errors import InputError
from la3d.ros_conversions.camera_info import get_camera_info_topic
from la3d.ros_conversions.geometry import Message
from la3d.rosbag.recording import Recording, normalize_topic

RAW_IMAGE_TYPES = ("sensor_msgs/msg/Image",)
IMAGE_TYPES = (*RAW_IMAGE_TYPES, "sensor_msgs/msg/CompressedImage")
INFO_TYPES = ("sensor_msgs/msg/CameraInfo",)
DEPTH_ENCODING_PATTERN = re.compile(r"16uc1|32fc1|64fc1|compresseddepth")
# Drivers use these for depth, masks and confidence maps, as well as for cameras.
AMBIGUOUS_ENCODING_PATTERN = re.compile(r"mono16|\d+[usf]c\d*")


def require_topic(
    recording: Recording, topic: str, message_types: Sequence[str], option: str
) -> str:
    """Return the normalized name of `topic`.

    Raises:
        InputError: `topic` has no message of `message_types`. The error names the flag `option`.
    """
    topics = recording.list_topics(message_types)
    if normalize_topic(topic) not in topics:
        raise InputError(
            f"the bag has no {message_types[0]} on {topic!r}; its topics of that type, for "
            f"{option}: {', '.join(topics) or 'none'}"
        )
    return normalize_topic(topic)


def _is_compressed(image: Message) -> bool:
    return hasattr(image, "format")


def _get_encoding(image: Message) -> str:
    return (image.format if _is_compressed(image) else image.encoding).lower()


def _read_first_images(recording: Recording) -> dict[str, Message]:
    images = {}
    for topic in recording.list_topics(IMAGE_TYPES):
        for _, image in recording.read_messages(topic, IMAGE_TYPES):
            if not isinstance(image, InputError):
                images[topic] = image
                break
    return images


def select_image_topic(recording: Recording) -> str:
    """Return the only camera topic, which is identified by its encoding.

    A raw topic takes precedence over its compressed copy.

    Raises:
        InputError: The recording has no camera topic, or several.
    """
    first_images = _read_first_images(recording)
    encodings = {topic: _get_encoding(image) for topic, image in first_images.items()}
    topics = [topic for topic in encodings if not DEPTH_ENCODING_PATTERN.search(encodings[topic])]
    topics = [
        topic for topic in topics if not AMBIGUOUS_ENCODING_PATTERN.match(encodings[topic])
    ] or topics

    def is_compressed_copy(topic: str, raw_topic: str) -> bool:
        image = first_images[topic]
        raw_image = first_images[raw_topic]
        return (
            topic.startswith((f"{raw_topic}/", f"{raw_topic}_"))
            and _is_compressed(image)
            and not _is_compressed(raw_image)
            and image.header.frame_id == raw_image.header.frame_id
        )

    topics = [
        topic
        for topic in topics
        if not any(is_compressed_copy(topic, raw_topic) for raw_topic in topics)
    ]
    if len(topics) == 1:
        return topics[0]
    listing = ", ".join(f"{topic} ({encodings[topic][:40]})" for topic in topics or encodings)
    if topics:
        raise InputError(f"select a camera with --image; the bag's camera topics: {listing}")
    raise InputError(f"the bag has no readable camera image; its image topics: {listing or 'none'}")


def get_base_topic(recording: Recording, image_topic: str) -> str:
    """Return `image_topic` without a transport name, such as `jpeg` in `/image_raw/jpeg`."""
    parent = image_topic.rpartition("/")[0]
    raw_topics = recording.list_topics(RAW_IMAGE_TYPES)
    if image_topic in raw_topics or f"{parent}/camera_info" in recording.list_topics(INFO_TYPES):
        return image_topic
    # Any other parent may be a namespace, with another camera's CameraInfo above it.
    is_transport = parent in raw_topics or re.search(r"image[^/]*$", parent)
    return parent if is_transport else image_topic


def select_info_topic(recording: Recording, image_topic: str, requested_topic: str) -> str:
    """Return `requested_topic`, or else the camera's own. Raise InputError if it is absent."""
    topic = requested_topic or get_camera_info_topic(get_base_topic(recording, image_topic))
    return require_topic(recording, topic, INFO_TYPES, "--camera-info")
