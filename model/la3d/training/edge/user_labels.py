"""Feature files of a user's labeled images, with DETR's boxes so that training sees its errors."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from la3d.core.categories import load_categories
from la3d.core.frame import Frame
from la3d.data.annotations import AnnotatedImage, Label, normalize_name
from la3d.data.curation.filters import filter_labels
from la3d.data.readers.registry import open_annotations
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.iou import compute_iou_2d
from la3d.models.edge.encoders.detr import DetrProposalGenerator, Proposals
from la3d.models.edge.encoders.dinov2 import DinoEncoder
from la3d.training.edge.feature_cache import BOX_2D_TYPES, LoadedImage, encode_image, save_rows
from la3d.utils.arrays import Array
from la3d.utils.progress import show_progress
from la3d.utils.report import Report, check_condition

IMAGES_PER_SHARD = 100
MATCH_IOU_THRESHOLD = 0.5
MIN_OBJECTNESS = 0.5
MIRROR_SIGNS = np.array([-1, 1, 1])  # of x, y, z in the optical frame


def _match_proposals(boxes_2d: Array, proposals: Proposals) -> Array:
    """Return the proposal with the highest IoU for each of (n, 4) `boxes_2d`, or NaN."""
    candidates = proposals.boxes[proposals.objectness > MIN_OBJECTNESS]
    # Index 0 is a NaN box, which is selected unless a candidate exceeds the threshold.
    ious = np.insert(compute_iou_2d(boxes_2d, candidates), 0, MATCH_IOU_THRESHOLD, axis=1)
    return np.insert(candidates, 0, np.nan, axis=0)[ious.argmax(axis=1)]


def _mirror_boxes(boxes: Array, image_width: int) -> Array:
    return boxes[..., (2, 1, 0, 3)] * (-1, 1, -1, 1) + (image_width, 0, image_width, 0)


def _mirror_label(label: Label, image_width: int) -> Label:
    assert label.box
    record = dict(label.record)
    for box_type in BOX_2D_TYPES:
        if (box_2d := label.get_box_2d(box_type)) is not None:
            record[f"bbox2D_{box_type}"] = _mirror_boxes(box_2d, image_width).tolist()
    rotation = MIRROR_SIGNS[:, None] * label.box.rotation * MIRROR_SIGNS[::-1]
    box = Box3D(MIRROR_SIGNS * label.box.center, label.box.dimensions, rotation)
    return replace(label, box=box, record=record)


def mirror_image(loaded: LoadedImage) -> LoadedImage:
    """Flip `loaded` horizontally. Each object keeps its front, and swaps its left and right."""
    camera = loaded.annotation.camera
    gravity = tuple(MIRROR_SIGNS * camera.gravity) if camera.gravity else None
    annotation = replace(
        loaded.annotation,
        camera=replace(camera, cx=camera.width - camera.cx, gravity=gravity),
        labels=[_mirror_label(label, camera.width) for label in loaded.annotation.labels],
    )
    detr_boxes = loaded.detr_boxes
    return LoadedImage(
        annotation=annotation,
        image=None if loaded.image is None else loaded.image[:, ::-1].copy(),
        depth=None if loaded.depth is None else loaded.depth[:, ::-1].copy(),
        detr_boxes=None if detr_boxes is None else _mirror_boxes(detr_boxes, camera.width),
    )


def _load_usable_images(
    annotations: Iterable[AnnotatedImage], category_indices: dict[int, int], report: Report
) -> Iterator[tuple[LoadedImage, Array]]:
    """Yield each valid image with only its usable labels, and their (n, 4) 2D boxes."""
    for annotation in annotations:
        with report.catch_record_errors(annotation.source_location):
            loaded = LoadedImage.from_annotation(annotation)
            check_condition(loaded.image is not None, "it has no file_path")
            camera = replace(annotation.camera, cropped=True)
            Frame.from_image(np.asarray(loaded.image), camera, loaded.depth)  # validates the sizes
            filtered = filter_labels(annotation, report)
            labels = [
                replace(label, category_id=category_indices[label.category_id])
                for label in filtered.labels
            ]
            report.counts["labels kept"] += len(labels)
            if labels:
                loaded = replace(loaded, annotation=replace(annotation, labels=labels))
                yield loaded, filtered.boxes_2d


@torch.inference_mode()
def encode_user_labels(
    labels_path: Path, output_directory: Path, view_count: int, device: torch.device, report: Report
) -> tuple[list[Path], list[str]]:
    """Write the feature files of a user's labels, skipping those that exist.

    Args:
        labels_path: Annotations, in any format that `open_annotations` reads.
        output_directory: Receives the feature files.
        view_count: The number of encodings of each image. Every second one is mirrored.
        device: The encoders' device.
        report: Receives the counts and the errors of invalid records.

    Returns:
        The feature files, and the user's category names, whose indices follow the table's.
    """
    source = open_annotations(labels_path, report)
    category_indices = {
        category_id: index
        for index, category_id in enumerate(source.categories, len(load_categories()))
    }
    load_encoders = cache(lambda: (DinoEncoder(device), DetrProposalGenerator(device)))
    annotations = show_progress(source.images, "Encoding", total=source.count)
    images = _load_usable_images(annotations, category_indices, report)
    paths = []
    for shard_index, shard in groupby(enumerate(images), lambda pair: pair[0] // IMAGES_PER_SHARD):
        path = output_directory / f"labels-{shard_index}.safetensors"
        paths.append(path)
        if path.exists():
            continue
        dino, detr = load_encoders()
        rng = np.random.default_rng(shard_index)
        image_rows = []
        for _, (loaded, boxes_2d) in shard:
            assert loaded.image is not None
            original = replace(loaded, detr_boxes=_match_proposals(boxes_2d, detr(loaded.image)))
            views = (original, mirror_image(original))
            image_rows += [encode_image(views[index % 2], dino, rng) for index in range(view_count)]
        save_rows(image_rows, path)
    return paths, [normalize_name(name) for name in source.categories.values()]
