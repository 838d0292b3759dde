"""Converts CameraInfo to the camera of the published image (REP 104)."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from la3d.errors import BadCameraError
from la3d.geometry.camera import Camera
from la3d.geometry.poses import Pose
from la3d.ros_conversions.geometry import Message
from la3d.utils.arrays import Array

CALIBRATION_HINT = "calibrate it, or set `intrinsics`"


@dataclass(frozen=True, eq=False)
class PosedCamera:
    """A camera, and its pose in the header's frame. A stereo pair shares the rectified left's."""

    camera: Camera
    pose: Pose = field(default_factory=Pose)

    def project_point(self, point: Array) -> tuple[float, float] | None:
        """Return the pixel of a (3,) `point` in the header's frame; None behind the camera."""
        local = self.pose.inverse().apply(point)
        if not local[2] > 0:
            return None
        u, v = self.camera.project(local[None])[0].tolist()
        return u, v


def get_camera_info_topic(image_topic: str) -> str:
    """Return the CameraInfo topic that image_transport pairs with `image_topic`."""
    namespace = image_topic.removesuffix("/compressed").rpartition("/")[0]
    return f"{namespace}/camera_info"


def infer_image_state(topic: str, image_state: str = "auto") -> str:
    """Return `raw` or `rectified` from `image_state` or the name of `topic`, or else `auto`."""
    if image_state != "auto":
        return image_state
    name = topic.removesuffix("/compressed").rpartition("/")[2]
    if re.search(r"(^|_)rect(ified)?(_|$)", name):
        return "rectified"
    return "raw" if re.search(r"(^|_)raw(_|$)", name) else "auto"


def _get_roi_size(info: Message) -> tuple[int, int]:
    return info.roi.width or info.width, info.roi.height or info.height


def _get_position(projection: Array) -> Array:
    if not projection.any():
        return np.zeros(3)
    if not (np.isfinite(projection).all() and projection.diagonal().min() > 0):
        raise BadCameraError(f"CameraInfo's P is not a projection: {projection.ravel().tolist()}")
    return np.append(-projection[:2, 3] / projection.diagonal()[:2], 0)


def _create_sensor_camera(matrix: Array, info: Message) -> Camera:
    """The whole sensor. Some drivers fill in only the region of interest."""
    width = max(info.width, info.roi.width)
    height = max(info.height, info.roi.height)
    return Camera.from_matrix(matrix, width, height)


def _parse_raw(info: Message) -> PosedCamera:
    if not np.any(info.k):
        raise BadCameraError(
            f"the camera is uncalibrated (CameraInfo's K is zero); {CALIBRATION_HINT}"
        )
    camera = replace(
        _create_sensor_camera(np.reshape(info.k, (3, 3)), info),
        distortion=info.d,
        distortion_model=info.distortion_model,
    )
    rotation = np.reshape(info.r, (3, 3)) if np.any(info.r) else np.eye(3)
    is_orthonormal = np.isfinite(rotation).all() and np.allclose(
        rotation @ rotation.T, np.eye(3), atol=1e-3
    )
    if not (is_orthonormal and np.trace(rotation) > 1):
        raise BadCameraError(f"CameraInfo's R is not a rectification: {rotation.ravel().tolist()}")
    return PosedCamera(camera, Pose(rotation, _get_position(np.reshape(info.p, (3, 4)))))


def _parse_rectified(info: Message) -> PosedCamera:
    projection = np.reshape(info.p, (3, 4))
    is_distorted = np.any(info.k) and _parse_raw(info).camera.is_distorted
    if is_distorted and not projection.any():
        raise BadCameraError("the image is rectified, but CameraInfo's P is zero")
    if not projection.any():
        return _parse_raw(info)
    if is_distorted and info.roi.do_rectify and _get_roi_size(info) != (info.width, info.height):
        raise BadCameraError(
            "a region of interest with do_rectify is not supported; use the raw image"
        )
    camera = _create_sensor_camera(projection, info)
    return PosedCamera(camera, Pose(position=_get_position(projection)))


def _is_equivalent(first: PosedCamera, second: PosedCamera) -> bool:
    has_same_matrix = np.allclose(first.camera.matrix, second.camera.matrix, atol=0.5)
    return has_same_matrix and np.allclose(first.pose.rotation, second.pose.rotation, atol=1e-3)


def parse_camera_info(info: Message, image_state: str, cropped: bool = False) -> PosedCamera:
    """Return the camera of the published image, with the region of interest and binning applied.

    Args:
        info: A CameraInfo.
        image_state: `raw`, `rectified`, or `auto` to require that the two are equivalent.
        cropped: Whether K is of a crop that the region of interest does not describe.

    Raises:
        BadCameraError: The calibration is missing, impossible, implausible or ambiguous.
    """
    sensor = _parse_rectified(info) if image_state == "rectified" else _parse_raw(info)
    if image_state == "auto" and (
        sensor.camera.is_distorted or not _is_equivalent(sensor, _parse_rectified(info))
    ):
        raise BadCameraError(
            "the image topic's name does not say whether it is raw or rectified, and the "
            "calibration differs; set `image_state`"
        )
    replace(sensor.camera, cropped=cropped).check_plausible()
    camera = sensor.camera.crop(info.roi.x_offset, info.roi.y_offset, *_get_roi_size(info))
    camera = camera.bin_pixels(info.binning_x or 1, info.binning_y or 1)
    return replace(sensor, camera=replace(camera, cropped=True))
