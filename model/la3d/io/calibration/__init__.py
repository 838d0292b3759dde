"""Reads one camera's calibration from a file of ROS, OpenCV, Kalibr, EuRoC or KITTI."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from la3d.errors import BadCameraError
from la3d.geometry.camera import Camera
from la3d.io.calibration.documents import FormatError, read_documents
from la3d.io.calibration.intrinsics import parse_camera, parse_kitti_projection
from la3d.utils.arrays import Array

ACCEPTED_FORMATS = (
    "ROS camera YAML; CameraInfo as JSON or as `ros2 topic echo` or `rostopic echo` prints it; "
    "OpenCV YAML, XML or JSON; Kalibr camchain; EuRoC sensor.yaml; KITTI calib"
)


def read_calibration(path: Path, width: int, height: int) -> Camera:
    """Read the calibration of a camera's raw images.

    Args:
        path: A file in one of `ACCEPTED_FORMATS`.
        width: The image width in pixels, used if the file specifies none.
        height: The image height in pixels, used if the file specifies none.

    Raises:
        BadCameraError: The file is invalid, or does not describe exactly one supported camera.
    """
    with _add_path_to_errors(path):
        cameras = {parse_camera(document, width, height) for document in read_documents(path)}
        if len(cameras) > 1:
            raise BadCameraError(
                f"its documents describe {len(cameras)} different cameras; keep only the image's"
            )
        return cameras.pop()


def read_kitti_projection(path: Path) -> Array:
    """Read P2, the left color camera's (3, 4) matrix. Raise BadCameraError if it is invalid."""
    with _add_path_to_errors(path):
        return parse_kitti_projection(read_documents(path)[0])


@contextmanager
def _add_path_to_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        cause = " ".join(str(error).split())
        raise BadCameraError(
            f"{path} is not a calibration file: {cause}. Accepted formats: {ACCEPTED_FORMATS}"
        ) from error
    except BadCameraError as error:
        raise BadCameraError(f"{path}: {error}") from error
