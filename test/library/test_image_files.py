"""EXIF orientation and depth values in image files."""

import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, features

from la3d.errors import BadImageError
from la3d.io.images import decode_image, read_aligned_depth, read_depth, read_image, read_image_size

UPRIGHT_IMAGE = np.dstack([np.add.outer(2 * np.arange(32), 3 * np.arange(48))] * 3).astype(np.uint8)
DEPTH_MM = UPRIGHT_IMAGE[..., 0].astype(np.uint16) * 10 + 500
# From the upright raster to the stored one.
STORAGE_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
FORMATS = [
    ("JPEG", {"quality": 95}),
    ("MPO", {"quality": 95, "save_all": True, "append_images": [Image.new("RGB", (16, 16))]}),
    ("PNG", {}),
    ("WEBP", {"lossless": True}),
    ("TIFF", {}),
    ("TIFF", {"compression": "tiff_lzw", "strip_size": 600}),
    ("AVIF", {"quality": 100}),
]


def save_image(path, upright, orientation, image_format="PNG", tagged=True, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.ascontiguousarray(STORAGE_TRANSFORMS[orientation](upright)))
    stored.save(path, image_format, **options, **({"exif": exif} if tagged else {}))
    return path


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
@pytest.mark.parametrize(("image_format", "options"), FORMATS)
def test_every_format_is_read_upright(tmp_path, image_format, options, orientation):
    if image_format == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow cannot write AVIF")
    path = save_image(tmp_path / "image", UPRIGHT_IMAGE, orientation, image_format, **options)
    assert read_image_size(path) == (48, 32)
    assert np.abs(read_image(path).astype(int) - UPRIGHT_IMAGE).max() <= 3


def test_png_exif_chunk_after_pixel_data_is_applied(tmp_path):
    path = save_image(tmp_path / "image.png", UPRIGHT_IMAGE, 6)
    data = path.read_bytes()
    start = data.index(b"eXIf") - 4
    end = start + 12 + struct.unpack_from(">I", data, start)[0]
    path.write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    assert read_image_size(path) == (48, 32)
    assert (read_image(path) == UPRIGHT_IMAGE).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_invalid_exif_is_ignored(tmp_path, image_format):
    out_of_range = Image.Exif()
    out_of_range[ExifTags.Base.Orientation] = 9
    for exif in (out_of_range, b"Exif\0\0garbage!!", b"Exif\0\0II*\0"):
        Image.fromarray(UPRIGHT_IMAGE).save(tmp_path / "image", image_format, exif=exif)
        assert read_image_size(tmp_path / "image") == read_image(tmp_path / "image").shape[1::-1]
        assert read_image_size(tmp_path / "image") == (48, 32)


def test_orientation_is_ignored_unless_upright():
    data = save_image(BytesIO(), UPRIGHT_IMAGE, 6).getvalue()
    assert (decode_image(data, "stream", upright=False) == np.rot90(UPRIGHT_IMAGE)).all()


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_tagged_depth_uses_its_orientation_tag(tmp_path, image_format, orientation):
    path = save_image(tmp_path / "depth", DEPTH_MM, orientation, image_format)
    image_path = save_image(tmp_path / "image.png", UPRIGHT_IMAGE, 3)
    assert read_depth(path) == pytest.approx(DEPTH_MM / 1000)
    assert read_aligned_depth(path, image_path) == pytest.approx(DEPTH_MM / 1000)


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_untagged_depth_is_aligned_or_rejected(tmp_path, orientation):
    image_path = save_image(tmp_path / "image.png", UPRIGHT_IMAGE, orientation)
    for depth_orientation in (1, orientation):
        path = save_image(tmp_path / "depth.png", DEPTH_MM, depth_orientation, tagged=False)
        if orientation in (2, 3, 4):
            with pytest.raises(BadImageError, match="ambiguous"):
                read_aligned_depth(path, image_path)
        else:
            assert read_aligned_depth(path, image_path) == pytest.approx(DEPTH_MM / 1000)


def test_saturated_depth_is_missing(tmp_path):
    depth_mm = np.tile(np.array([0, 1500, 65534, 65535], np.uint16), (32, 12))
    depth = read_depth(save_image(tmp_path / "depth.png", depth_mm, 1))
    assert depth[0, :4] == pytest.approx([0, 1.5, 65.534, 0])
