"""Reads color and depth images from files."""

import warnings
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from la3d.core.frame import check_image_size
from la3d.errors import BadImageError
from la3d.io.orientation import UPRIGHT_ORIENTATION, apply_orientation, read_orientation, swaps_axes
from la3d.utils.arrays import Array

SATURATED_DEPTH_MM = 65535


@dataclass(frozen=True)
class _ImageHeader:
    stored_size: tuple[int, int]
    orientation: int | None
    is_tiff: bool = False

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.stored_size
        return (height, width) if swaps_axes(self.orientation) else (width, height)


def _read_header(file: IO[bytes], source: object) -> _ImageHeader:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(file)
            if not isinstance(image, TiffImagePlugin.TiffImageFile):
                return _ImageHeader(image.size, read_orientation(image, file))
            # Whether a TIFF's `size` is the stored or the upright one depends on Pillow's version.
            tags = image.tag_v2
            size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
            return _ImageHeader(size, tags.get(ExifTags.Base.Orientation), is_tiff=True)
    except Image.DecompressionBombError as error:
        raise BadImageError(f"{source}: {error}") from error


def _decode_pixels(data: bytes, flags: int, source: object, upright: bool = True) -> Array:
    """Check the header's size first, because a small file can decompress to a very large image."""
    decode_error = BadImageError(f"{source} is not a complete image in a known format")
    try:
        header = _read_header(BytesIO(data), source)
    except BadImageError:
        raise
    except (OSError, ValueError):
        raise decode_error from None
    try:
        check_image_size(*header.stored_size)
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except BadImageError as error:
        raise BadImageError(f"{source}: {error}") from error
    except cv2.error:
        image = None
    if image is None:
        raise decode_error
    # OpenCV's TIFF decoder applies the orientation whatever the flags.
    return apply_orientation(image, header.orientation) if upright and not header.is_tiff else image


def convert_to_uint8(samples: Array) -> Array:
    """Convert 8-bit or 16-bit `samples` to uint8.

    The shift follows the maximum value, because many sensors use only the low 10 or 12 bits.
    """
    if samples.itemsize == 1:
        return samples
    return (samples >> max(int(samples.max()).bit_length() - 8, 0)).astype(np.uint8)


def decode_image(data: bytes, source: object, upright: bool = True) -> Array:
    """Decode an image file's bytes to (height, width, 3) uint8 RGB.

    Args:
        data: The encoded image.
        source: Identifies `data` in error messages.
        upright: Whether to apply the EXIF orientation.

    Raises:
        BadImageError: The data is corrupt, or its size or sample type is unsupported.
    """
    # The formats whose EXIF data OpenCV reads depend on its version.
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    samples = _decode_pixels(data, flags, source, upright)
    if samples.dtype not in (np.uint8, np.uint16):
        raise BadImageError(f"{source} has {samples.dtype} samples; expected uint8 or uint16")
    return cv2.cvtColor(convert_to_uint8(samples), cv2.COLOR_BGR2RGB)


def read_image(path: Path) -> Array:
    """Read `path` as upright (height, width, 3) uint8 RGB. Raise BadImageError if it is invalid."""
    return decode_image(path.read_bytes(), path)


def _read_file_header(path: Path) -> _ImageHeader:
    with path.open("rb") as file:
        try:
            return _read_header(file, path)
        except UnidentifiedImageError:
            raise OSError(f"{path} is not an image in a known format") from None


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of `read_image(path)`, without decoding the pixels."""
    return _read_file_header(path).upright_size


def read_depth(path: Path) -> Array:
    """Read a 16-bit image of millimeters as upright (height, width) float32 meters.

    The values 0 and 65535 mean missing depth, and are returned as 0.

    Raises:
        BadImageError: The file is corrupt, or does not have one 16-bit channel.
    """
    depth = _decode_pixels(path.read_bytes(), cv2.IMREAD_UNCHANGED, path)
    if depth.dtype != np.uint16 or depth.ndim != 2:
        raise BadImageError(f"{path} is not a depth image: expected one 16-bit channel of mm")
    return np.where(depth == SATURATED_DEPTH_MM, 0, depth).astype(np.float32) / 1000


def read_aligned_depth(path: Path, image_path: Path) -> Array:
    """Like `read_depth`, but aligned with `read_image(image_path)`.

    An untagged depth image may match the stored or the upright raster of a rotated color image.

    Raises:
        BadImageError: As `read_depth`, or the two rasters have one size, so that the alignment of
            an untagged depth image is ambiguous.
    """
    depth = read_depth(path)
    image_header = _read_file_header(image_path)
    if (
        image_header.orientation in (None, UPRIGHT_ORIENTATION)
        or _read_file_header(path).orientation
    ):
        return depth
    if image_header.stored_size == image_header.upright_size:
        raise BadImageError(
            f"{image_path} has EXIF orientation {image_header.orientation} and {path} has none, so "
            "their alignment is ambiguous; tag the depth image, or store both images upright"
        )
    if depth.shape[::-1] == image_header.stored_size:
        return apply_orientation(depth, image_header.orientation)
    return depth
