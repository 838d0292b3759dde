"""Measures how cropping or resizing an image, with matching intrinsics, changes a box's range."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import cv2
import numpy as np

from la3d.core.query import BoxPrompt, Query
from la3d.data.annotations import AnnotatedImage
from la3d.detector import Detector
from la3d.geometry.camera import Camera
from la3d.io.images import read_image
from la3d.utils.arrays import Array

IMAGE_TRANSFORMS = {
    "half size": ((0, 0, 1, 1), 0.5),
    "double size": ((0, 0, 1, 1), 2.0),
    "center 70%": ((0.15, 0.15, 0.85, 0.85), 1.0),
    "corner 70%": ((0.3, 0.3, 1, 1), 1.0),
}
"""The crop (x1, y1, x2, y2) in fractions of the image size, and the scale factor."""


def _predict_ranges(
    detector: Detector, pixels: Array, camera: Camera, boxes: Array, names: list[str]
) -> Array:
    query = Query(boxes=[BoxPrompt(*pair) for pair in zip(boxes.tolist(), names, strict=True)])
    detections = detector.detect(pixels, camera, query)
    detections.sort(key=lambda detection: detection.prompt)
    return np.array([np.linalg.norm(detection.box.center) for detection in detections])


def _crop_and_resize(
    pixels: Array, camera: Camera, crop: Array, scale: float
) -> tuple[Array, Camera]:
    x1, y1, x2, y2 = crop
    resized = cv2.resize(pixels[y1:y2, x1:x2], None, None, scale, scale, cv2.INTER_AREA)
    matrix = scale * (camera.matrix - np.outer((x1, y1, 0), (0, 0, 1)))
    return resized, replace(Camera.from_matrix(matrix, *resized.shape[1::-1]), cropped=True)


def measure_invariance(
    detector: Detector, images: Iterable[AnnotatedImage], category_names: dict[int, str]
) -> dict[str, float]:
    """Return each transform's median range change in percent, for box prompts inside its crop."""
    range_changes: dict[str, list[float]] = defaultdict(list)
    for image in images:
        assert image.path
        pixels = read_image(image.path)
        camera = replace(image.camera, gravity=None, height_above_ground=None)
        named_boxes = [
            (box, category_names[label.category_id])
            for label in image.labels
            if label.box and (box := label.get_box_2d("tight", "trunc")) is not None
        ]
        for transform_name, (relative_crop, scale) in IMAGE_TRANSFORMS.items():
            crop = np.multiply(relative_crop, [camera.width, camera.height] * 2)
            crop = 2 * (crop // 2).astype(int)  # even, so that half the size is an integer
            contained_boxes = [
                (box, name)
                for box, name in named_boxes
                if (box[:2] >= crop[:2]).all() and (box[2:] <= crop[2:]).all()
            ]
            if not contained_boxes:
                continue
            boxes = np.array([box for box, _ in contained_boxes])
            names = [name for _, name in contained_boxes]
            new_pixels, new_camera = _crop_and_resize(pixels, camera, crop, scale)
            new_boxes = scale * (boxes - np.tile(crop[:2], 2))
            new_ranges = _predict_ranges(detector, new_pixels, new_camera, new_boxes, names)
            original_ranges = _predict_ranges(detector, pixels, camera, boxes, names)
            range_changes[transform_name] += list(new_ranges / original_ranges - 1)
    return {
        f"{name}: median range change, %": 100 * np.median(np.abs(changes))
        for name, changes in range_changes.items()
    }
