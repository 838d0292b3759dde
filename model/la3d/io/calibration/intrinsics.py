"""Finds the one camera in a calibration document, and builds its `Camera`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from la3d.errors import BadCameraError
from la3d.geometry.camera import Camera
from la3d.io.calibration.distortion import parse_distortion
from la3d.io.calibration.documents import Fields, FormatError, convert_integer
from la3d.utils.arrays import Array

MATRIX_KEYS = ("camera_matrix", "K")
SIZE_KEYS = ("resolution", "camera_resolution", "image_size")
# The matrices of one camera among several: M1, K_02, cameraMatrix2, left_camera_matrix.
RIG_MATRIX_PATTERN = r"(cameramatrix|m|k)(\d+|l|r|left|right)|(left|right)(cameramatrix|m|k)"
MAX_SKEW_FRACTION = 0.01  # of fx
MAX_NESTING_DEPTH = 4


def parse_camera(document: Fields, width: int, height: int) -> Camera:
    """Parse the one camera of `document`. `width` and `height` are the default size in pixels.

    Raises:
        BadCameraError: The document has no camera, several cameras, or an invalid one.
    """
    sections = list(_find_camera_sections(document, [], ()))
    names = [name for name, _ in sections]
    rig_keys = [key for key in document.find_keys(RIG_MATRIX_PATTERN) if _is_matrix(document, key)]
    if len(names + rig_keys) > 1:
        key_hint = ", as camera_matrix and distortion_coefficients" if rig_keys else ""
        raise BadCameraError(
            f"it describes several cameras ({', '.join(names + rig_keys)}); copy the image's "
            f"camera to a separate file{key_hint}"
        )
    if sections:
        return _build_camera(sections[0][1], width, height)
    if document.get("P2") is not None:
        return Camera.from_matrix(parse_kitti_projection(document), width, height)
    raise FormatError("it has no 'camera_matrix', 'K', 'intrinsics' or 'P2'")


def parse_kitti_projection(document: Fields) -> Array:
    """Parse KITTI's (3, 4) matrix P2. Raise BadCameraError if it is missing or invalid."""
    projection = document.get_numbers("P2", count=12)
    if projection is None:
        raise FormatError("it has no 'P2'")
    # KITTI writes a row of numbers, whereas OpenCV writes a mapping.
    if not isinstance(document.get("P2"), str):
        raise BadCameraError(
            "its P2 is the rectified second camera of a stereo pair, which does not describe a raw "
            "image; give a file with that image's camera_matrix and distortion_coefficients"
        )
    _check_matrix(projection.reshape(3, 4)[:, :3], "P2")
    return projection.reshape(3, 4)


def _is_matrix(fields: Fields, key: str) -> bool:
    """Return False for a scalar, such as the distortion coefficient k1."""
    value = fields.get(key)
    return len(value.split()) > 1 if isinstance(value, str) else value is not None


def _find_camera_sections(
    fields: Fields, inherited: list[tuple[str, object]], parents: tuple[str, ...]
) -> Iterator[tuple[str, Fields]]:
    """Yield each camera's name and fields. Kalibr, parameter files and rosbridge nest them."""
    keys = [key for key in MATRIX_KEYS if _is_matrix(fields, key)]
    # Under `intrinsics`, Kalibr lists numbers, and some files nest a complete camera.
    if isinstance(fields.get("intrinsics"), list):
        keys.append("intrinsics")
    if keys:
        yield ".".join(parents) or keys[0], Fields(fields.items + inherited)
    if len(parents) < MAX_NESTING_DEPTH:
        for key, value in fields.items:
            for index, child in enumerate(value if isinstance(value, list) else [value]):
                if isinstance(child, Fields):
                    name = f"{key}[{index}]" if isinstance(value, list) else key
                    yield from _find_camera_sections(
                        child, fields.items + inherited, (*parents, name)
                    )


def _check_matrix(matrix: Array, key: str) -> None:
    if not matrix.any():
        raise BadCameraError(f"the camera is uncalibrated: {key} is zero")
    if not np.allclose([matrix[1, 0], *matrix[2]], [0, 0, 0, 1], atol=1e-6):
        raise BadCameraError(
            f"{key} must be [fx, 0, cx, 0, fy, cy, 0, 0, 1] in row-major order, "
            f"not {matrix.ravel().tolist()}"
        )
    if abs(matrix[0, 1]) > MAX_SKEW_FRACTION * abs(matrix[0, 0]):
        raise BadCameraError(f"{key} has a skew of {matrix[0, 1]:g}, which is not supported")


def _parse_matrix(fields: Fields) -> Array:
    key = next((key for key in MATRIX_KEYS if _is_matrix(fields, key)), None)
    numbers = fields.get_numbers(key or "intrinsics", count=9 if key else 4)
    assert numbers is not None
    if not key:
        fx, fy, cx, cy = numbers
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    _check_matrix(numbers.reshape(3, 3), key)
    return numbers.reshape(3, 3)


def _parse_size(fields: Fields) -> tuple[int, int]:
    """Return (width, height) in pixels, each 0 if the file omits it."""
    size = fields.get(*SIZE_KEYS)
    if isinstance(size, Fields) and size.get("data") is None:
        fields = size
    elif (numbers := fields.get_numbers(*SIZE_KEYS, count=2)) is not None:
        return convert_integer(numbers[0], "width"), convert_integer(numbers[1], "height")
    return fields.get_integer("image_width", "width"), fields.get_integer("image_height", "height")


def _build_camera(fields: Fields, width: int, height: int) -> Camera:
    # The distortion model is parsed first, because it explains a different number of intrinsics.
    model, coefficients = parse_distortion(fields)
    roi = fields.get("roi")
    if not isinstance(roi, Fields):  # OpenCV's scripts store the valid pixels under this key
        roi = Fields([])
    binning = fields.get_integer("binning_x") or 1, fields.get_integer("binning_y") or 1
    sensor_width, sensor_height = _parse_size(fields)
    sensor = Camera.from_matrix(
        _parse_matrix(fields),
        sensor_width or width * binning[0],
        sensor_height or height * binning[1],
    )
    return _apply_roi(
        replace(sensor, distortion=coefficients, distortion_model=model), roi, binning
    )


def _apply_roi(sensor: Camera, roi: Fields, binning: tuple[int, int]) -> Camera:
    """Return the camera of the binned region of interest (REP 104)."""
    width = roi.get_integer("width") or sensor.width
    height = roi.get_integer("height") or sensor.height
    camera = sensor.crop(roi.get_integer("x_offset"), roi.get_integer("y_offset"), width, height)
    is_cropped = (width, height) != (sensor.width, sensor.height) and _is_plausible(sensor)
    return replace(camera.bin_pixels(*binning), cropped=is_cropped)


def _is_plausible(camera: Camera) -> bool:
    try:
        camera.check_plausible()
    except BadCameraError:
        return False
    return True
