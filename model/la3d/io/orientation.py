"""Reads and applies the EXIF orientation, in the same way for every image format."""

import os
import struct
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from la3d.utils.arrays import Array

UPRIGHT_ORIENTATION = 1
PNG_SIGNATURE_BYTES = 8
PNG_CHUNK_HEADER_BYTES = 8
PNG_CRC_BYTES = 4


def _find_png_exif(file: IO[bytes]) -> bytes:
    """The eXIf chunk may follow the pixels, which Pillow would decode to reach it."""
    file.seek(PNG_SIGNATURE_BYTES)
    while len(header := file.read(PNG_CHUNK_HEADER_BYTES)) == PNG_CHUNK_HEADER_BYTES:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"eXIf":
            return file.read(length)
        file.seek(length + PNG_CRC_BYTES, os.SEEK_CUR)
    return b""


def read_orientation(image: Image.Image, file: IO[bytes]) -> int | None:
    """Return the orientation (1 to 8) of `image`, opened from `file`; None without a valid tag."""
    try:
        if image.format == "PNG" and (exif := _find_png_exif(file)):
            image.info["exif"] = exif
        # The base class's method decodes no pixels, unlike PNG's override.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore corrupt EXIF data too
        return None
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else None


def swaps_axes(orientation: int | None) -> bool:
    """Return whether `orientation` exchanges the width and the height."""
    return orientation in (5, 6, 7, 8)


def apply_orientation(pixels: Array, orientation: int | None) -> Array:
    """Transform (height, width, ...) `pixels` from the stored raster to the upright one."""
    if swaps_axes(orientation):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
