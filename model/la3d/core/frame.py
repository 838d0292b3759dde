"""A validated, undistorted image: the input of every model."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from la3d.core.query import MIN_BOX_SIDE_PX, Query
from la3d.errors import BadCameraError, BadImageError, InvalidQueryError
from la3d.geometry.boxes_2d import get_bounding_box, get_box_sizes
from la3d.geometry.camera import Camera
from la3d.geometry.depth_sampling import check_depth_unit
from la3d.utils.arrays import Array

MIN_IMAGE_SIDE_PX = 16
MAX_IMAGE_SIDE_PX = 16384
MAX_PIXEL_COUNT = 64_000_000
MAX_ASPECT_RATIO = 20
MAX_RAY_SLOPE = math.tan(math.radians(65))  # a pinhole cannot cover a fisheye's field of view
EDGE_MIDPOINTS = np.array([(0, 0.5), (0.5, 0), (1, 0.5), (0.5, 1)])  # of the unit square


def check_image_size(width: int, height: int) -> None:
    """Raise BadImageError if `width` by `height` pixels is outside the supported limits."""
    short_side, long_side = sorted((width, height))
    if (
        short_side < MIN_IMAGE_SIDE_PX
        or long_side > min(MAX_IMAGE_SIDE_PX, MAX_ASPECT_RATIO * short_side)
        or width * height > MAX_PIXEL_COUNT
    ):
        raise BadImageError(
            f"the image is {width}x{height}; sides must be {MIN_IMAGE_SIDE_PX} to "
            f"{MAX_IMAGE_SIDE_PX} pixels and within {MAX_ASPECT_RATIO}:1, with at most "
            f"{MAX_PIXEL_COUNT // 10**6} megapixels"
        )


def _check_inputs(image: Array, camera: Camera, depth: Array | None) -> None:
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise BadImageError(
            f"expected RGB bytes (height, width, 3), not {image.dtype} {image.shape}"
        )
    height, width = image.shape[:2]
    check_image_size(width, height)
    if (camera.width, camera.height) != (width, height):
        raise BadCameraError(
            f"the calibration is for {camera.width}x{camera.height}, "
            f"but the image is {width}x{height}"
        )
    camera.check_plausible()
    if depth is not None and (depth.shape != (height, width) or depth.dtype.kind != "f"):
        raise BadImageError(
            f"depth must be floats of shape {(height, width)}, not {depth.dtype} {depth.shape}"
        )
    if depth is not None:
        check_depth_unit(depth)


@lru_cache(maxsize=2)
def _create_undistortion_maps(camera: Camera) -> tuple[Camera, Array, Array]:
    """The pinhole that spans the midpoints of the image's borders, and its x and y remap tables."""
    width = camera.width
    height = camera.height
    borders = np.array(
        [(0, camera.cy), (width, camera.cy), (camera.cx, 0), (camera.cx, height)], float
    )
    rays = camera.unproject_pixels(borders)
    has_converged = np.abs(camera.project(rays) - borders).max(axis=1) < 1
    default_slopes = np.array([-1, 1, -1, 1]) * MAX_RAY_SLOPE
    slopes = np.where(has_converged, rays[range(4), (0, 0, 1, 1)], default_slopes)
    x1, x2, y1, y2 = slopes.clip(-MAX_RAY_SLOPE, MAX_RAY_SLOPE).tolist()
    if x1 >= x2 or y1 >= y2:
        raise BadCameraError(f"the distortion {camera.distortion} is not invertible in the image")
    focal = min(math.sqrt(width * height / (x2 - x1) / (y2 - y1)), max(camera.fx, camera.fy))
    size = math.ceil(focal * (x2 - x1)), math.ceil(focal * (y2 - y1))
    if max(size) > 2 * MAX_IMAGE_SIDE_PX:
        raise BadCameraError(
            f"the focal lengths {camera.fx:g} and {camera.fy:g} give an undistorted image of "
            f"{size[0]:g}x{size[1]:g} pixels"
        )
    pinhole = Camera(
        fx=focal, fy=focal, cx=-focal * x1, cy=-focal * y1, width=size[0], height=size[1]
    )
    create_maps = (
        cv2.fisheye.initUndistortRectifyMap if camera.is_fisheye else cv2.initUndistortRectifyMap
    )
    map_x, map_y = create_maps(
        camera.matrix, np.array(camera.distortion), np.eye(3), pinhole.matrix, size, cv2.CV_32FC1
    )
    return pinhole, map_x, map_y


def _reproject_box(box: Array, source: Camera, target: Camera) -> Array:
    """Map the midpoints of the edges. Mapping the corners would enlarge the box each time."""
    pixels = box[:2] + get_box_sizes(box) * EDGE_MIDPOINTS
    return target.clip_boxes(get_bounding_box(target.project(source.unproject_pixels(pixels))))


@dataclass(frozen=True, eq=False)
class Frame:
    """An image and its depth, resampled to a pinhole camera if the original was distorted."""

    image: Array
    camera: Camera
    """Without distortion."""
    depth: Array | None
    original_camera: Camera

    @classmethod
    def from_image(cls, image: Array, camera: Camera, depth: Array | None) -> "Frame":
        """Validate and undistort (height, width, 3) uint8 RGB and (height, width) float metres.

        Raises:
            BadImageError: `image` or `depth` has the wrong type, size or unit.
            BadCameraError: `camera` is not a plausible calibration of `image`.
        """
        _check_inputs(image, camera, depth)
        if not camera.is_distorted:
            return cls(image, camera, depth, camera)
        intrinsics = replace(camera, gravity=None, height_above_ground=None)  # the cache's key
        pinhole, map_x, map_y = _create_undistortion_maps(intrinsics)
        image = cv2.remap(image, map_x, map_y, cv2.INTER_LINEAR)
        if depth is not None:
            depth = cv2.remap(depth.astype(np.float32), map_x, map_y, cv2.INTER_NEAREST)
        pinhole = replace(
            pinhole, gravity=camera.gravity, height_above_ground=camera.height_above_ground
        )
        return cls(image, pinhole, depth, camera)

    def undistort_query(self, query: Query) -> Query:
        """Map the clicks and boxes of `query` from the original image's pixels to this one's.

        Raises:
            InvalidQueryError: A click or a box is outside the image.
        """
        original = self.original_camera
        query.check_bounds(original)
        boxes = [original.clip_boxes(np.array(prompt.box, float)) for prompt in query.boxes]
        clicks = np.array(query.clicks, float).reshape(-1, 2)
        if original.is_distorted:
            boxes = [_reproject_box(box, original, self.camera) for box in boxes]
            if len(clicks):
                clicks = self.camera.project(original.unproject_pixels(clicks))
            is_outside = (clicks < 0) | (clicks >= (self.camera.width, self.camera.height))
            if is_outside.any() or any(get_box_sizes(box).min() < MIN_BOX_SIDE_PX for box in boxes):
                raise InvalidQueryError(
                    "a click or box is at the image's edge, outside the undistorted field of view"
                )
        return Query(
            phrases=query.phrases,
            clicks=[(u, v) for u, v in clicks.tolist()],
            boxes=[
                replace(prompt, box=tuple(box.tolist()))
                for box, prompt in zip(boxes, query.boxes, strict=True)
            ],
        )

    def distort_box(self, box: Array) -> Array:
        """Map a (4,) 2D `box` from this image's pixels to the original's."""
        if not self.original_camera.is_distorted:
            return box
        return _reproject_box(box, self.camera, self.original_camera)
