"""Runs DINOv2 once over labeled images, and caches the rows that the decoder trains on."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from tqdm import tqdm

from la3d.data.annotations import AnnotatedImage, Label
from la3d.data.readers.registry import read_annotations
from la3d.geometry.boxes_2d import get_box_areas, get_box_sizes
from la3d.geometry.camera import Camera
from la3d.io.images import read_aligned_depth, read_depth, read_image
from la3d.models.edge.encoders.dinov2 import DinoEncoder
from la3d.models.edge.lifting.geometry_features import BoxGeometry
from la3d.sequence.formats.compact import MAX_PROPOSALS, to_numbers
from la3d.utils.arrays import Array
from la3d.utils.filesystem import write_atomically

BOX_2D_TYPES = ("visible", "tight", "trunc")
DETECTED_BOX_PROBABILITY = 0.5  # that a prompt imitates a detector's box, rather than a user's
DETECTOR_VISIBLE_PROBABILITY = 0.8  # that a detector's box is `visible`, rather than `tight`
USER_BOX_TYPE_PROBABILITIES = (0.15, 0.35, 0.5)  # of BOX_2D_TYPES
# Jitter scales are fractions of the box's size.
DETECTOR_JITTER_SCALES = (0.015, 0.03, 0.07)
USER_JITTER_SCALES = (0.003, 0.008, 0.025)
DETR_BOX_JITTER_SCALE = 0.015
MAX_JITTER = 0.35
TRUNCATED_EDGE_JITTER_STD = 0.002  # fraction of the image


@dataclass(frozen=True, eq=False)
class LoadedImage:
    """An annotated image with its pixels and depth, where it has them."""

    annotation: AnnotatedImage
    image: Array | None
    depth: Array | None
    detr_boxes: Array | None = None
    """(labels, 4) pixels: DETR's box for each label, or NaN where it has none."""

    @classmethod
    def from_annotation(cls, annotation: AnnotatedImage) -> "LoadedImage":
        """Read the image and depth files of `annotation`."""
        path = annotation.path
        depth_path = annotation.depth_path
        if path is None:
            return cls(annotation, None, read_depth(depth_path) if depth_path else None)
        depth = read_aligned_depth(depth_path, path) if depth_path else None
        return cls(annotation, read_image(path), depth)


def _jitter_boxes(boxes: Array, scale: float, camera: Camera, rng: np.random.Generator) -> Array:
    """Move each edge by about `scale` of the box's size. Edges at the image border move less."""
    fractions = rng.laplace(0, scale, boxes.shape).clip(-MAX_JITTER, MAX_JITTER)
    offsets = fractions * np.tile(get_box_sizes(boxes), 2)
    image_limits = np.array([camera.width, camera.height] * 2)
    is_truncated = (boxes <= 0) | (boxes >= image_limits)
    truncated_offsets = rng.normal(0, TRUNCATED_EDGE_JITTER_STD, boxes.shape) * image_limits
    return camera.clip_boxes(boxes + np.where(is_truncated, truncated_offsets, offsets))


def _sample_prompt_box(
    label: Label, is_detected: bool, camera: Camera, rng: np.random.Generator
) -> Array:
    """A detector bounds the visible part. Users also give amodal boxes, or projected 3D boxes."""
    assert label.box
    labeled_boxes = (label.get_box_2d(box_type, "tight", "trunc") for box_type in BOX_2D_TYPES)
    boxes = [camera.project_box(label.box) if box is None else box for box in labeled_boxes]
    if is_detected:
        visible_box, tight_box, _ = boxes
        box = visible_box if rng.random() < DETECTOR_VISIBLE_PROBABILITY else tight_box
        scale = rng.choice(DETECTOR_JITTER_SCALES) + 0.5 / get_box_sizes(box).max()
    else:
        box = boxes[rng.choice(len(boxes), p=USER_BOX_TYPE_PROBABILITIES)]
        scale = rng.choice(USER_JITTER_SCALES)
    return _jitter_boxes(camera.clip_boxes(box), scale, camera, rng)


def _sample_objects(
    loaded: LoadedImage, rng: np.random.Generator
) -> tuple[Array, dict[str, Array]]:
    """Sample up to MAX_PROPOSALS labels, favoring large and visible ones.

    Returns:
        Their (n, 4) prompt boxes, and their rows.
    """
    camera = loaded.annotation.camera
    labels = [label for label in loaded.annotation.labels if label.box]
    boxes_3d = [label.box for label in labels if label.box]
    is_detected = rng.random(len(labels)) < DETECTED_BOX_PROBABILITY
    boxes_2d = np.array(
        [_sample_prompt_box(*pair, camera, rng) for pair in zip(labels, is_detected, strict=True)]
    )
    if loaded.detr_boxes is not None:
        uses_detr_box = is_detected & ~np.isnan(loaded.detr_boxes[:, 0])
        detr_boxes = loaded.detr_boxes[uses_detr_box]
        boxes_2d[uses_detr_box] = _jitter_boxes(detr_boxes, DETR_BOX_JITTER_SCALE, camera, rng)
        # A projected 3D box is too loose to imitate a detector's.
        is_detected &= uses_detr_box | [label.get_box_2d("tight") is not None for label in labels]

    visibility = np.array([abs(label.record.get("visibility", 1)) for label in labels])
    weights = get_box_areas(boxes_2d) ** 0.25 * visibility + 1e-9
    count = min(len(labels), MAX_PROPOSALS)
    indices = rng.choice(len(labels), count, replace=False, p=weights / weights.sum())
    indices = indices[get_box_sizes(boxes_2d[indices]).min(axis=1) > 1]
    numbers = [to_numbers(boxes_2d[index], boxes_3d[index], camera) for index in indices]
    return boxes_2d[indices], {
        "detected": is_detected[indices],
        "category": np.array([label.category_id for label in labels])[indices],
        "numbers": np.array(numbers),
        "z": np.array([boxes_3d[index].center[2] for index in indices]),
    }


def encode_image(
    loaded: LoadedImage, encoder: DinoEncoder, rng: np.random.Generator
) -> dict[str, Array]:
    """Return the feature rows of a sample of the labels of `loaded`; empty if none is usable."""
    boxes, rows = _sample_objects(loaded, rng)
    if not len(boxes):
        return {}
    rows["count"] = np.array([len(boxes)])
    rows |= asdict(BoxGeometry.from_boxes(boxes, loaded.annotation.camera, loaded.depth))
    if loaded.image is not None:
        rows["regions"] = encoder.encode_regions(loaded.image, boxes).half().cpu().numpy()
    return rows


def save_rows(image_rows: list[dict[str, Array]], path: Path) -> None:
    """Concatenate results of `encode_image`, and write them atomically to `path`."""
    image_rows = list(filter(None, image_rows))
    keys = image_rows[0] if image_rows else ()
    arrays = {key: np.concatenate([rows[key] for rows in image_rows]) for key in keys}
    with write_atomically(path) as temporary_path:
        save_file(arrays, temporary_path)


@torch.inference_mode()
def encode_shards(shards: list[Path], device: torch.device) -> list[Path]:
    """Return the feature file beside each annotation file in `shards`, writing missing ones."""
    paths = [shard.with_suffix(".safetensors") for shard in shards]
    missing = [
        (shard, path) for shard, path in zip(shards, paths, strict=True) if not path.exists()
    ]
    if not missing:
        return paths
    encoder = DinoEncoder(device)
    for shard, path in tqdm(missing, desc="Encoding", unit="shard"):
        rng = np.random.default_rng(list(shard.name.encode()))
        image_rows = [
            encode_image(LoadedImage.from_annotation(annotation), encoder, rng)
            for annotation in read_annotations(shard).images
            if annotation.labels
        ]
        save_rows(image_rows, path)
    return paths
