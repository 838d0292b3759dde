"""Converts Image and CompressedImage messages to and from arrays."""

import re

import cv2
import numpy as np

from la3d.core.frame import check_image_size
from la3d.errors import BadImageError
from la3d.io.images import convert_to_uint8, decode_image
from la3d.ros_conversions.geometry import Message, MessageFactory
from la3d.utils.arrays import Array

# The channel count and OpenCV's conversion to RGB. These names are followed by 8 or 16.
SIZED_ENCODINGS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGRBG2RGB),
}
YUV_ENCODINGS = {
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "nv12": (1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (1, cv2.COLOR_YUV2RGB_NV21),
}


def _parse_encoding(name: str) -> tuple[int, int | None, int]:
    """The channel count, the conversion to RGB, and the bytes in a sample."""
    encoding = name.lower()
    if encoding in YUV_ENCODINGS:
        return *YUV_ENCODINGS[encoding], 1
    match = re.fullmatch(r"(\D+)(8|16)", encoding)
    if not match or match[1] not in SIZED_ENCODINGS:
        raise BadImageError(
            f"unknown image encoding {name[:40]!r}; known: {', '.join(SIZED_ENCODINGS)} "
            f"(each with 8 or 16), {', '.join(YUV_ENCODINGS)}"
        )
    return *SIZED_ENCODINGS[match[1]], int(match[2]) // 8


def _view_samples(
    message: Message, row_count: int, channel_count: int, sample_size: int, dtype_code: str = "u"
) -> Array:
    row_size = message.width * channel_count * sample_size
    if message.step < row_size or len(message.data) < row_count * message.step:
        raise BadImageError(
            f"{len(message.data)} bytes with a step of {message.step} are too few for a "
            f"{message.width}x{message.height} {message.encoding} image"
        )
    if (
        len(message.data) > row_count * message.step
    ):  # its rows are probably longer than `step` says
        raise BadImageError(
            f"the {message.width}x{message.height} {message.encoding} image has "
            f"{len(message.data)} bytes, but {row_count} rows with a step of {message.step} have "
            f"{row_count * message.step}"
        )
    dtype = f"{'>' if message.is_bigendian else '<'}{dtype_code}{sample_size}"
    strides = (message.step, channel_count * sample_size, sample_size)
    return np.ndarray(
        (row_count, message.width, channel_count), dtype, message.data, strides=strides
    )


def _decode_compressed(message: Message) -> Array:
    """image_transport's format is `SOURCE_ENCODING; CODEC compressed [STORED_ENCODING]`."""
    image_format = message.format.lower()
    if "compresseddepth" in image_format:
        raise BadImageError(f"cannot use a compressed image of format {message.format[:60]!r}")
    # The calibration is of the pixels as they are stored.
    image = decode_image(message.data, "the compressed image", upright=False)
    bayer = re.search("bayer_(rggb|bggr|gbrg|grbg)", image_format)
    if bayer is None or re.search("compressed (mono|bgr|rgb)", image_format):
        return image
    _, conversion = SIZED_ENCODINGS[bayer[0]]
    assert conversion is not None
    return cv2.cvtColor(image[..., 0], conversion)


def message_to_rgb(message: Message) -> Array:
    """Decode an Image or a CompressedImage to (height, width, 3) uint8 RGB.

    Raises:
        BadImageError: The encoding is unknown, or the buffer does not match the image's size.
    """
    if hasattr(message, "format"):
        return _decode_compressed(message)
    check_image_size(message.width, message.height)
    encoding = message.encoding.lower()
    channel_count, conversion, sample_size = _parse_encoding(message.encoding)
    row_count = message.height * 3 // 2 if encoding.startswith("nv") else message.height
    if encoding in YUV_ENCODINGS and (
        message.width % 2 or (row_count > message.height and message.height % 2)
    ):
        raise BadImageError(f"a {encoding} image cannot be {message.width}x{message.height}")
    samples = convert_to_uint8(_view_samples(message, row_count, channel_count, sample_size))
    return samples if conversion is None else cv2.cvtColor(samples, conversion)


def message_to_depth(message: Message) -> Array:
    """Decode a REP 118 depth Image to (height, width) metres; 0, NaN or infinite if missing.

    Raises:
        BadImageError: The encoding is not 16UC1 or 32FC1, or the buffer has the wrong size.
    """
    check_image_size(message.width, message.height)
    encoding = message.encoding.upper()
    if encoding == "32FC1":
        return _view_samples(message, message.height, 1, 4, "f")[..., 0].astype(
            np.float32, copy=False
        )
    if encoding in ("16UC1", "MONO16"):
        return _view_samples(message, message.height, 1, 2)[..., 0] * np.float32(0.001)
    raise BadImageError(f"a depth image must be 16UC1 or 32FC1, not {message.encoding[:40]!r}")


def create_image_message(create_message: MessageFactory, image: Array, header: Message) -> Message:
    """Convert (height, width, 3) uint8 RGB to an rgb8 Image."""
    height, width = image.shape[:2]
    shape = {"height": height, "width": width, "step": 3 * width}
    return create_message(
        "sensor_msgs/Image", header=header, encoding="rgb8", data=image.tobytes(), **shape
    )
