"""Draws 3D boxes on an image and in a bird's-eye view."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from la3d.core.detection import Detection
from la3d.errors import InputError
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import rotation_to_ray
from la3d.utils.arrays import Array
from la3d.utils.filesystem import write_atomically
from la3d.visualization.style import WIREFRAME, format_caption, get_range_colors

FONT = cv2.FONT_HERSHEY_SIMPLEX
BACKGROUND_RGB = (250, 250, 250)
GRID_LINE_RGB = (215, 215, 215)
FIELD_OF_VIEW_RGB = (90, 90, 90)
MAX_VIEW_RANGE_M = 200
MAX_COORDINATE_PX = 1e5  # keeps OpenCV's fixed-point coordinates within int32
SUBPIXEL_BITS = 4
DISTORTED_EDGE_POINT_COUNT = 25
MAX_UNPROJECTION_ERROR = 0.01  # in normalized image coordinates


def _draw_lines(canvas: Array, lines: Array, color: Sequence[int], width: int) -> None:
    """Draw `lines`, which are (n, points, 2) pixels."""
    fixed_point = 2**SUBPIXEL_BITS * lines.clip(-MAX_COORDINATE_PX, MAX_COORDINATE_PX)
    points = fixed_point.round().astype(np.int32)
    cv2.polylines(canvas, list(points), False, color, width, cv2.LINE_AA, shift=SUBPIXEL_BITS)


def _draw_label(canvas: Array, text: str, pixel: Array, color: Sequence[int]) -> None:
    """Draw `text` on a rectangle of `color`, above `pixel` and inside the canvas."""
    scale = max(0.4, len(canvas) / 1100)
    (width, height), baseline = cv2.getTextSize(text, FONT, scale, 1)
    x = int(max(0, min(pixel[0], canvas.shape[1] - width - 4)))
    y = int(np.clip(pixel[1] - baseline, height + 3, len(canvas) - baseline))
    cv2.rectangle(canvas, (x, y - height - 3), (x + width + 4, y + baseline), color, cv2.FILLED)
    luminance = np.dot(color, (0.3, 0.6, 0.1))
    text_color = (0, 0, 0) if luminance > 130 else (255, 255, 255)
    cv2.putText(canvas, text, (x + 2, y), FONT, scale, text_color, round(2 * scale), cv2.LINE_AA)


def _project_edges(edges: Array, camera: Camera) -> Array:
    """Project (n, 2, 3) edges to (m, 2, 2) line segments in pixels."""
    point_count = DISTORTED_EDGE_POINT_COUNT if camera.is_distorted else 2
    points = np.linspace(edges[:, 0], edges[:, 1], point_count)
    endpoints = np.stack([points[:-1], points[1:]], axis=2).reshape(-1, 3)
    pixels = camera.project(endpoints)
    # Far outside the field of view, the distortion polynomial maps points back into the image.
    errors = np.abs(camera.unproject_pixels(pixels) - endpoints / endpoints[:, 2:]).max(axis=1)
    is_valid = errors < MAX_UNPROJECTION_ERROR
    return pixels.reshape(-1, 2, 2)[is_valid.reshape(-1, 2).all(axis=1)]


def draw_detections(image: Array, camera: Camera, detections: Sequence[Detection]) -> Array:
    """Return a copy of `image` with a wireframe and a caption for each detection.

    Args:
        image: (height, width, 3) uint8 RGB.
        camera: The calibration of `image`.
        detections: In the optical frame. Earlier ones are drawn over later ones.
    """
    canvas = image.copy()
    colors = get_range_colors(detections)
    indices = range(len(detections))[::-1]
    for index in indices:
        segments = _project_edges(detections[index].box.clip_edges_to_near_plane(), camera)
        _draw_lines(canvas, segments, colors[index], max(2, len(image) // 300))
    for index in indices:
        caption = format_caption(index + 1, detections[index])
        _draw_label(canvas, caption, detections[index].box_2d[:2], colors[index])
    return canvas


def _get_ground_axes(camera: Camera) -> Array:
    """Return the (2, 3) right and forward axes of the ground, or x and z without gravity."""
    if camera.gravity is None:
        return np.eye(3)[::2]
    gravity = np.array(camera.gravity) / np.linalg.norm(camera.gravity)
    if abs(gravity[2]) < 0.999:
        right_axis = np.cross(gravity, (0, 0, 1))
    else:
        right_axis = rotation_to_ray(gravity)[:, 0]
    right_axis /= np.linalg.norm(right_axis)
    return np.stack([right_axis, np.cross(right_axis, gravity)])


def draw_birds_eye_view(camera: Camera, detections: Sequence[Detection], size_px: int) -> Array:
    """Return a (size_px, size_px, 3) RGB top view on a 1 m grid, with the camera at the bottom."""
    ground_axes = _get_ground_axes(camera)
    wireframes = [
        (detection.box.map_unit_points(WIREFRAME) @ ground_axes.T).reshape(-1, 2, 2)
        for detection in detections
    ]
    extent_m = max((np.abs(wireframe * (2, 1)).max() for wireframe in wireframes), default=0)
    view_range_m = min(max(2, math.ceil(extent_m)), MAX_VIEW_RANGE_M)
    scale = 0.9 * size_px / view_range_m * np.array([1, -1])
    origin = np.array([0.5, 0.95]) * size_px
    canvas = np.full((size_px, size_px, 3), BACKGROUND_RGB, np.uint8)

    limit_m = 2 * view_range_m
    grid = np.array([[(x, -limit_m), (x, limit_m)] for x in range(-limit_m, limit_m + 1)])
    _draw_lines(canvas, origin + scale * np.concatenate([grid, grid[..., ::-1]]), GRID_LINE_RGB, 1)
    border_pixels = np.array([(0, camera.cy), (camera.width, camera.cy)])
    border_rays = camera.unproject_pixels(border_pixels) @ ground_axes.T
    border_lines = np.stack([0 * border_rays, border_rays], axis=1)
    _draw_lines(canvas, origin + scale * limit_m * border_lines, FIELD_OF_VIEW_RGB, 1)
    for distance_m in range(0, view_range_m + 1, math.ceil(view_range_m / 8)):
        pixel = origin * (0, 1) + scale * (0, distance_m)
        _draw_label(canvas, f"{distance_m} m", pixel, BACKGROUND_RGB)

    for index, color in enumerate(get_range_colors(detections)):
        pixels = origin + scale * wireframes[index]
        _draw_lines(canvas, pixels, color, max(1, size_px // 400))
        _draw_label(canvas, str(index + 1), pixels.min(axis=(0, 1)), color)
    return canvas


def write_figure(path: Path, image: Array, camera: Camera, detections: Sequence[Detection]) -> None:
    """Write the annotated `image` and a bird's-eye view side by side to `path`.

    Raises:
        InputError: The suffix of `path` is not that of an image format.
    """
    if not cv2.haveImageWriter(path.name):
        raise InputError(f"cannot write an image named {path}; use the suffix .png or .jpg")
    annotated_image = draw_detections(image, camera, detections)
    top_view = draw_birds_eye_view(camera, detections, len(image))
    figure = cv2.cvtColor(np.hstack([annotated_image, top_view]), cv2.COLOR_RGB2BGR)
    _, data = cv2.imencode(path.suffix, figure)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data.tobytes())
