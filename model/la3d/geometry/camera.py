"""The camera: intrinsics, lens distortion, and the direction of gravity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from la3d.errors import BadCameraError
from la3d.geometry.boxes_2d import get_bounding_box
from la3d.geometry.boxes_3d import NEAR_PLANE_M, Box3D
from la3d.utils.arrays import Array

COEFFICIENT_COUNTS = {"plumb_bob": (4, 5), "rational_polynomial": (8, 12, 14), "equidistant": (4,)}
MAX_HALF_FOV_RAD = math.radians(89)
MAX_PLAUSIBLE_HALF_FOV_RAD = math.radians(75)  # as a pinhole's; a 360 degree fisheye stays below it
MAX_PRINCIPAL_POINT_OFFSET = 0.08  # from the image center, as a fraction of the diagonal


@dataclass(frozen=True, kw_only=True)
class Camera:
    """Calibration of one image size, in pixels. The frame is x right, y down, z forward.

    Raises:
        BadCameraError: A field has an impossible value.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    distortion: Sequence[float] = ()
    """Coefficients in OpenCV's order, as any sequence or array; empty for a rectified image."""
    distortion_model: str = "plumb_bob"
    gravity: tuple[float, float, float] | None = None
    """The direction down, in the camera's frame."""
    height_above_ground: float | None = None
    """Metres. Used only together with `gravity`."""
    cropped: bool = field(default=False, compare=False)
    """Whether the image is a crop, whose principal point may lie anywhere."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "distortion", self._normalize_distortion())
        if self.gravity is not None:
            object.__setattr__(self, "gravity", tuple(np.ravel(self.gravity).tolist()))
        numbers = (self.fx, self.fy, self.cx, self.cy, *self.distortion)
        if not all(map(math.isfinite, numbers)):
            raise BadCameraError(f"the intrinsics are not all finite: {numbers}")
        if min(self.fx, self.fy) <= 0:
            raise BadCameraError(f"focal lengths must be positive, not {self.fx:g} and {self.fy:g}")
        if min(self.width, self.height) <= 0:
            raise BadCameraError(f"the calibration is for {self.width}x{self.height} pixels")
        if max(self.width / self.fx, self.height / self.fy) / 2 > math.tan(MAX_HALF_FOV_RAD):
            raise BadCameraError(
                f"focal lengths of {self.fx:g} and {self.fy:g} are too short to be in pixels"
            )
        self._check_distortion()
        if self.gravity is not None and not (
            len(self.gravity) == 3 and 0 < math.hypot(*self.gravity) < math.inf
        ):
            raise BadCameraError(f"gravity must be a finite direction, not {self.gravity}")
        if self.height_above_ground is not None and not 0 < self.height_above_ground < math.inf:
            raise BadCameraError(f"camera height must be positive, not {self.height_above_ground}")

    def _normalize_distortion(self) -> tuple[float, ...]:
        """Drivers pad the vector with zeros, or omit trailing zeros, whatever the model."""
        try:
            values = np.asarray(self.distortion, float).ravel().tolist()
        except (TypeError, ValueError) as error:
            raise BadCameraError(f"distortion must be numbers: {error}") from error
        counts = COEFFICIENT_COUNTS.get(self.distortion_model, ())
        if len(values) >= min(counts, default=0) and len(values) not in counts:
            used_count = len(np.trim_zeros(values, "b"))
            count = max(counts, default=0)
            if used_count <= count:
                values = (values + [0.0] * count)[:count]
        return tuple(values)

    def check_plausible(self) -> None:
        """Raise BadCameraError for intrinsics of another unit or another resolution."""
        image = f"{self.width}x{self.height} image"
        max_slope = max(self.width / self.fx, self.height / self.fy) / 2
        if max_slope > math.tan(MAX_PLAUSIBLE_HALF_FOV_RAD):
            raise BadCameraError(
                f"the focal lengths {self.fx:g} and {self.fy:g} are too short for a {image}: "
                "they must be in pixels, not in millimetres"
            )
        offset = math.hypot(self.cx - self.width / 2, self.cy - self.height / 2)
        max_offset = MAX_PRINCIPAL_POINT_OFFSET * math.hypot(self.width, self.height)
        if offset > max_offset and not self.cropped:
            raise BadCameraError(
                f"the principal point ({self.cx:g}, {self.cy:g}) is far from the center of the "
                f"{image}, as in a calibration for another resolution; if the image is a crop, "
                "set `cropped`"
            )

    def _check_distortion(self) -> None:
        if not self.is_distorted:
            return
        if self.distortion_model not in COEFFICIENT_COUNTS:
            raise BadCameraError(
                f"unknown distortion model {self.distortion_model!r}; "
                f"known: {', '.join(COEFFICIENT_COUNTS)}"
            )
        if len(self.distortion) not in COEFFICIENT_COUNTS[self.distortion_model]:
            raise BadCameraError(
                f"{self.distortion_model} cannot have {len(self.distortion)} coefficients"
            )

    @classmethod
    def from_matrix(cls, matrix: Array, width: int, height: int) -> "Camera":
        """Create a pinhole from a (3, 3) K or a (3, 4) P, for images of `width` by `height`."""
        (fx, _, cx), (_, fy, cy) = matrix[:2, :3].tolist()
        return cls(fx=fx, fy=fy, cx=cx, cy=cy, width=width, height=height)

    @classmethod
    def from_fov(cls, degrees: float, width: int, height: int) -> "Camera":
        """Create a centered pinhole whose horizontal field of view is `degrees`."""
        if not 0 < degrees < 180:
            raise BadCameraError(f"the field of view must be within 0 to 180, not {degrees:g}")
        if degrees < math.pi:
            raise BadCameraError(
                f"the field of view must be in degrees, and {degrees:g} looks like radians "
                f"({math.degrees(degrees):.0f} degrees); for so narrow a view, give its intrinsics"
            )
        focal = width / 2 / math.tan(math.radians(degrees) / 2)
        return cls(fx=focal, fy=focal, cx=width / 2, cy=height / 2, width=width, height=height)

    def crop(self, x_offset: int, y_offset: int, width: int, height: int) -> "Camera":
        """Return the camera of a region of the image, given in pixels."""
        cx = self.cx - x_offset
        cy = self.cy - y_offset
        return replace(self, cx=cx, cy=cy, width=width, height=height)

    def bin_pixels(self, binning_x: int, binning_y: int) -> "Camera":
        """Return the camera after each `binning_x` by `binning_y` pixels are combined (REP 104)."""
        return replace(
            self,
            fx=self.fx / binning_x,
            fy=self.fy / binning_y,
            cx=self.cx / binning_x,
            cy=self.cy / binning_y,
            width=self.width // binning_x,
            height=self.height // binning_y,
        )

    @property
    def matrix(self) -> Array:
        """The (3, 3) intrinsic matrix K."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    @property
    def is_fisheye(self) -> bool:
        """Whether the distortion model is equidistant."""
        return self.distortion_model == "equidistant" and bool(self.distortion)

    @property
    def is_distorted(self) -> bool:
        """Whether it differs from a pinhole, as a fisheye does even with zero coefficients."""
        return self.is_fisheye or any(self.distortion)

    def project(self, points: Array) -> Array:
        """Project (n, 3) `points` in front of the camera to (n, 2) pixels."""
        if not self.is_distorted:
            return points[:, :2] / points[:, 2:] * (self.fx, self.fy) + (self.cx, self.cy)
        project = cv2.fisheye.projectPoints if self.is_fisheye else cv2.projectPoints
        zero_vector = np.zeros(3)
        pixels, _ = project(
            points[:, None].astype(float),
            zero_vector,
            zero_vector,
            self.matrix,
            np.array(self.distortion),
        )
        return pixels.reshape(-1, 2)

    def unproject_pixels(self, pixels: Array) -> Array:
        """Return the (n, 3) rays through (n, 2) `pixels`, scaled to z = 1."""
        if self.is_distorted:
            plane = self._undistort(pixels[:, None].astype(float)).reshape(-1, 2)
        else:
            plane = (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        return np.concatenate([plane, np.ones((len(plane), 1))], axis=1)

    def _undistort(self, pixels: Array) -> Array:
        coefficients = np.array(self.distortion)
        if self.is_fisheye:
            return cv2.fisheye.undistortPoints(pixels, self.matrix, coefficients)
        # OpenCV's default of five iterations is pixels off in the corners of a wide-angle image.
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-6)
        identity = np.eye(3)
        return cv2.undistortPointsIter(
            pixels, self.matrix, coefficients, identity, identity, criteria
        )

    def project_box(self, box: Box3D) -> Array:
        """Return the unclipped 2D box of the part of `box` in front of the camera. Takes stacks."""
        corners = box.corners()
        if corners[..., 2].min(initial=np.inf) > NEAR_PLANE_M:
            return get_bounding_box(
                self.project(corners.reshape(-1, 3)).reshape(*corners.shape[:-1], 2)
            )
        if corners.ndim > 2:
            return np.array([self.project_box(box.take(index)) for index in range(len(corners))])
        end_points = box.clip_edges_to_near_plane().reshape(-1, 3)
        return get_bounding_box(self.project(end_points)) if len(end_points) else np.zeros(4)

    def clip_boxes(self, boxes: Array) -> Array:
        """Clip (..., 4) 2D `boxes` to the image."""
        return boxes.clip(0, (self.width, self.height, self.width, self.height))
