"""`python -m la3d.bench.sets`: writes Omni3D-sized random datasets, to time `data` and `eval`."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer

from la3d.data.annotations import AnnotatedImage, Label, box_to_record, compute_truncation
from la3d.data.readers.omni3d import write_omni3d
from la3d.data.splits import BASE_CATEGORIES
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import rotation_about_axis
from la3d.utils.progress import show_progress

CAMERA = Camera.from_fov(65, 1024, 768)
CATEGORY_NAMES = dict(enumerate(name.strip() for name in BASE_CATEGORIES.split(",")))
MEAN_LABELS_PER_IMAGE = 13
MAX_CATEGORIES_PER_IMAGE = 4
PREDICTIONS_PER_LABEL = 2


def _generate_images(
    output_directory: Path, image_count: int, seed: int
) -> Iterator[AnnotatedImage]:
    """Yield random labels for empty image files. Half lack visibility, which `curate` estimates."""
    rng = np.random.default_rng(seed)
    rotations = np.array([rotation_about_axis(1, angle) for angle in rng.uniform(-3, 3, 997)])
    for image_id in show_progress(range(image_count), "Generating labels"):
        label_count = 1 + rng.poisson(MEAN_LABELS_PER_IMAGE - 1)
        centers = rng.uniform((-0.6, -0.4, 1), (0.6, 0.4, 1), (label_count, 3))
        centers *= rng.uniform(3, 15, (label_count, 1))
        dimensions = rng.uniform(0.3, 2, (label_count, 3))
        boxes = Box3D(centers, dimensions, rng.choice(rotations, label_count))
        projected_boxes = CAMERA.project_box(boxes)
        visibility = rng.uniform(0.1, 1, label_count) if image_id % 2 else np.full(label_count, -1)
        columns = {
            "bbox3D_cam": boxes.corners(),
            "bbox2D_proj": projected_boxes,
            "bbox2D_trunc": CAMERA.clip_boxes(projected_boxes),
            "bbox2D_tight": CAMERA.clip_boxes(projected_boxes),
            "truncation": compute_truncation(projected_boxes, CAMERA),
            "visibility": visibility,
        }
        rows = zip(*(values.round(5).tolist() for values in columns.values()), strict=True)
        present_ids = rng.choice(len(CATEGORY_NAMES), MAX_CATEGORIES_PER_IMAGE)
        category_ids = rng.choice(present_ids, label_count).tolist()
        labels = [
            Label(
                category_id=category_ids[index],
                box=boxes.take(index),
                record=dict(zip(columns, row, strict=True)),
            )
            for index, row in enumerate(rows)
        ]
        path = output_directory / "images" / f"{image_id}.jpg"
        path.touch()
        yield AnnotatedImage(
            id=image_id,
            source_location="",
            camera=CAMERA,
            path=path,
            scene=str(image_id),
            labels=labels,
        )


def _generate_predictions(images: Iterator[AnnotatedImage], seed: int) -> Iterator[str]:
    """Yield jittered copies of the labels as JSON objects."""
    rng = np.random.default_rng(seed)
    for image in images:
        for label in image.labels * PREDICTIONS_PER_LABEL:
            assert label.box
            rotation = rotation_about_axis(1, rng.normal(0, 0.02))
            box = label.box.transform(rotation, rng.normal(0, 0.2, 3))
            ids = {"image_id": image.id, "category_id": label.category_id}
            yield json.dumps(ids | {"score": rng.random()} | box_to_record(box))


def main(directory: Path, train_images: int = 140_000, test_images: int = 40_000) -> None:
    """Write train.json, test.json, and predictions for the latter as found.json, to DIRECTORY."""
    (directory / "images").mkdir(parents=True)
    write_omni3d(
        directory / "train.json", _generate_images(directory, train_images, 0), CATEGORY_NAMES
    )
    write_omni3d(
        directory / "test.json", _generate_images(directory, test_images, 1), CATEGORY_NAMES
    )
    predictions = _generate_predictions(_generate_images(directory, test_images, 1), 2)
    (directory / "found.json").write_text(f"[{','.join(predictions)}]", "utf-8")


if __name__ == "__main__":
    typer.run(main)
