"""Decoding of Image and CompressedImage messages."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sensor_msgs.msg import CompressedImage, Image

from la3d.errors import BadImageError
from la3d.ros_conversions.images import SIZED_ENCODINGS, YUV_ENCODINGS, message_to_rgb
from support.builders import rngs

ORANGE_IMAGE = np.full((16, 20, 3), (230, 120, 30), np.uint8)


def create_padded_message(samples, encoding, padding=0, height=16):
    rows = np.pad(samples.reshape(len(samples), -1).view(np.uint8), ((0, 0), (0, padding)))
    fields = {"height": height, "width": 20, "encoding": encoding, "step": rows.shape[1]}
    return Image(**fields, is_bigendian=int(samples.dtype.byteorder == ">"), data=rows.tobytes())


def encode_orange(channel_order):
    if channel_order.startswith("bayer"):
        pattern = np.array(["rgb".index(letter) for letter in channel_order[-4:]]).reshape(2, 2)
        return ORANGE_IMAGE[0, 0][np.tile(pattern, (8, 10))]
    channels = {"r": 230, "g": 120, "b": 30, "a": 255}
    return np.full(
        (16, 20, len(channel_order)), [channels[letter] for letter in channel_order], np.uint8
    )


@pytest.mark.parametrize("channel_order", sorted(set(SIZED_ENCODINGS) - {"mono"}))
@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("<u2", 257), (">u2", 257), ("<u2", 16)])
@pytest.mark.parametrize("padding", [0, 3])
def test_color_encodings_decode_exactly(channel_order, dtype, scale, padding):
    samples = (encode_orange(channel_order).astype(int) * scale).astype(dtype)
    image = create_padded_message(samples, f"{channel_order}{8 * samples.itemsize}", padding)
    assert (message_to_rgb(image) == ORANGE_IMAGE).all()


@pytest.mark.parametrize("encoding", YUV_ENCODINGS)
def test_yuv_encodings_decode_to_rgb(encoding):
    planar = cv2.cvtColor(ORANGE_IMAGE, cv2.COLOR_RGB2YUV_I420)
    y, u, v = planar[[0, 16, 23], 0]
    if encoding.startswith("nv"):
        samples = np.vstack(
            [planar[:16], np.tile((u, v) if encoding == "nv12" else (v, u), (8, 10))]
        )
    else:
        samples = np.tile(
            (u, y, v, y) if encoding in ("uyvy", "yuv422") else (y, u, y, v), (16, 10)
        )
    assert message_to_rgb(create_padded_message(samples, encoding, 4)).astype(int) == pytest.approx(
        ORANGE_IMAGE, abs=2
    )


@pytest.mark.parametrize(("encoding", "channels"), [("bgr8", 3), ("rgba8", 4), ("mono8", 1)])
@given(rng=rngs)
def test_decoding_matches_cv_bridge(encoding, channels, rng):
    bridge = pytest.importorskip("cv_bridge").CvBridge()
    image = create_padded_message(rng.integers(0, 256, (16, 20, channels), np.uint8), encoding)
    pixels = np.atleast_3d(bridge.imgmsg_to_cv2(image))
    expected = pixels[..., ::-1] if encoding == "bgr8" else pixels[..., :3]
    assert (message_to_rgb(image) == expected).all()


def test_compressed_image_decodes_unless_truncated():
    data = cv2.imencode(".png", ORANGE_IMAGE[..., ::-1])[1].tobytes()
    assert (message_to_rgb(CompressedImage(format="png", data=data)) == ORANGE_IMAGE).all()
    with pytest.raises(BadImageError, match="not a complete image"):
        message_to_rgb(CompressedImage(format="png", data=data[:30]))


@pytest.mark.parametrize("stored", ["", "bayer_grbg8"])
def test_compressed_bayer_is_demosaiced(stored):
    data = cv2.imencode(".png", encode_orange("bayer_grbg"))[1].tobytes()
    image = CompressedImage(format=f"bayer_grbg8; png compressed {stored}", data=data)
    assert (message_to_rgb(image) == ORANGE_IMAGE).all()


def test_converted_bayer_is_not_demosaiced_again():
    gray = encode_orange("bayer_grbg")
    data = cv2.imencode(".png", gray)[1].tobytes()
    image = CompressedImage(format="bayer_grbg8; png compressed mono8", data=data)
    assert (message_to_rgb(image) == gray[..., None]).all()


def test_buffer_longer_than_its_rows_is_rejected():
    image = create_padded_message(ORANGE_IMAGE, "rgb8", padding=6)
    image.step = 60
    with pytest.raises(BadImageError, match=r"1056 bytes.* 960"):
        message_to_rgb(image)


@given(
    st.sampled_from([*YUV_ENCODINGS, "rgb8", "mono16", "bayer_rggb8", "32FC1", ""]),
    st.tuples(st.integers(14, 19), st.integers(14, 19)),
    st.integers(0, 70),
    st.integers(0, 2500),
)
def test_arbitrary_layout_is_decoded_or_rejected(encoding, size, step, length):
    image = Image(encoding=encoding, height=size[0], width=size[1], step=step, data=bytes(length))
    try:
        assert message_to_rgb(image).shape == (*size, 3)
    except BadImageError as error:
        assert encoding in str(error) or min(size) < 16
