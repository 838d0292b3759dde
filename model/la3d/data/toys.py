"""A toy dataset of colored blocks on a floor, which needs no assets and no OpenGL."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from la3d.data.annotations import AnnotatedImage, Label, add_projected_fields
from la3d.data.readers import omni3d
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import rotation_about_axis

CAMERA = Camera.from_fov(60, 128, 96)
CAMERA_HEIGHT_M = 0.8
WALL_GRAY_LEVEL = 210
FLOOR_GRAY_LEVEL = 130
# (width, height, length) in meters, and BGR color.
BLOCK_CATEGORIES = {
    "crate": ((0.5, 0.5, 0.7), (40, 90, 200)),
    "pillar": ((0.3, 1.4, 0.3), (200, 120, 40)),
    "bench": ((0.4, 0.4, 1.3), (60, 170, 60)),
}


def _generate_images(
    output_directory: Path, count: int, rng: np.random.Generator
) -> Iterator[AnnotatedImage]:
    for index in range(count):
        image = np.full((CAMERA.height, CAMERA.width, 3), WALL_GRAY_LEVEL, np.uint8)
        image[CAMERA.height // 2 :] = FLOOR_GRAY_LEVEL
        labels = []
        for depth in sorted(rng.uniform(2.5, 6, rng.integers(1, 4)), reverse=True):
            category_id = int(rng.integers(len(BLOCK_CATEGORIES)))
            dimensions, color = list(BLOCK_CATEGORIES.values())[category_id]
            x = depth * rng.uniform(-0.4, 0.4)
            center = np.array([x, CAMERA_HEIGHT_M - dimensions[1] / 2, depth])
            rotation = rotation_about_axis(1, rng.uniform(-1.5, 1.5))
            box = Box3D(center, np.array(dimensions), rotation)
            corners = CAMERA.project(box.corners()).round().astype(np.int32)
            cv2.fillConvexPoly(image, cv2.convexHull(corners), color)
            label = Label(category_id=category_id, box=box, record={})
            labels.append(add_projected_fields(label, CAMERA))
        path = output_directory / f"{index}.png"
        path.write_bytes(cv2.imencode(".png", image)[1].tobytes())
        yield AnnotatedImage(
            id=index, source_location="", camera=CAMERA, path=path, scene=str(index), labels=labels
        )


def draw(output_directory: Path, count: int, seed: int) -> Path:
    """Write `count` images to `output_directory`, and return their Omni3D annotation file."""
    output_directory.mkdir(parents=True, exist_ok=True)
    annotations_path = output_directory / "annotations.json"
    images = _generate_images(output_directory, count, np.random.default_rng(seed))
    omni3d.write_omni3d(annotations_path, images, dict(enumerate(BLOCK_CATEGORIES)))
    return annotations_path
