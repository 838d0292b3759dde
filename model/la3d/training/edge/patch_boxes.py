"""The features, batches and loss that train `PatchBoxHead` on synthetic scenes."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset
from tqdm import tqdm

from la3d.data.readers.registry import read_annotations
from la3d.geometry.boxes_2d import get_box_centers
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.depth_sampling import sample_depth
from la3d.models.edge.encoders.dinov2 import DinoEncoder
from la3d.models.edge.encoders.preprocessing import get_patch_boxes
from la3d.models.edge.grounding.patch_box_head import PATCH_COUNT, PatchBoxHead
from la3d.training.edge.feature_cache import LoadedImage
from la3d.utils.arrays import Array
from la3d.utils.filesystem import write_atomically

IMAGES_PER_BATCH = 4
PATCHES_PER_IMAGE = 64
BACKGROUND_SAMPLING_WEIGHT = 0.3  # of an image that is all background; all objects total 1
PATCH_COUNT_EXPONENT = -0.7  # on an object's patch count, so that small objects are sampled too
INITIAL_BOX_LOSS_WEIGHT = 0.3
# Offsets from a 3D box's center, as fractions of its extents, within which a point is its object's.
MAX_POINT_OFFSET = 0.53
MAX_POINT_OFFSET_Y = 0.46  # the bottom of a box contains the supporting surface


def _compute_targets(loaded: LoadedImage, grid_shape: tuple[int, ...]) -> Array:
    """Return the (patches, 4) box, in patches, of the object at each center; zeros for none."""
    assert loaded.image is not None and loaded.depth is not None
    labels = loaded.annotation.labels
    cells = get_patch_boxes(loaded.image, grid_shape).reshape(-1, 4)
    boxes_3d = Box3D.stack([label.box for label in labels if label.box])
    pixels = get_box_centers(cells)
    depths = sample_depth(loaded.depth, pixels)
    points = loaded.annotation.camera.unproject_pixels(pixels) * depths[:, None]
    offsets = (points - boxes_3d.center[:, None]) @ boxes_3d.rotation / boxes_3d.extents[:, None]
    is_inside = (np.abs(offsets) < MAX_POINT_OFFSET).all(axis=-1)  # (labels, patches)
    is_inside &= offsets[..., 1] < MAX_POINT_OFFSET_Y
    volumes = boxes_3d.dimensions.prod(axis=1)
    label_indices = (is_inside / volumes[:, None]).argmax(axis=0)  # of the smallest box
    visible_boxes = np.array([label.get_box_2d("visible") for label in labels])
    grid_boxes = visible_boxes / np.tile(cells[0, 2:], 2)
    return np.asarray(grid_boxes[label_indices] * is_inside.any(axis=0)[:, None], np.float32)


@torch.inference_mode()
def encode_patch_shards(shards: list[Path], device: torch.device) -> list[Path]:
    """Return the patch feature file beside each of `shards`, writing missing ones."""
    paths = [shard.with_suffix(".whole.safetensors") for shard in shards]
    missing = [
        (shard, path) for shard, path in zip(shards, paths, strict=True) if not path.exists()
    ]
    if not missing:
        return paths
    encoder = DinoEncoder(device)
    for shard, path in tqdm(missing, desc="Encoding images", unit="shard"):
        arrays = {}
        for annotation in read_annotations(shard).images:
            if annotation.labels:
                loaded = LoadedImage.from_annotation(annotation)
                assert loaded.image is not None
                patches = encoder.encode_patches(loaded.image, PATCH_COUNT).half().cpu().numpy()
                arrays[f"patches.{annotation.id}"] = patches
                arrays[f"targets.{annotation.id}"] = _compute_targets(loaded, patches.shape[:2])
        with write_atomically(path) as temporary_path:
            save_file(arrays, temporary_path)
    return paths


def _sample_patches(targets: Array, rng: np.random.Generator) -> Array:
    object_keys = targets[:, 0] + targets[:, 3]
    _, object_indices, counts = np.unique(object_keys, return_inverse=True, return_counts=True)
    is_foreground = targets.any(axis=1)
    object_weights = is_foreground * counts[object_indices] ** PATCH_COUNT_EXPONENT
    background_weights = BACKGROUND_SAMPLING_WEIGHT * ~is_foreground / len(targets)
    weights = object_weights / (object_weights.sum() + 1e-9) + background_weights
    return rng.choice(len(targets), PATCHES_PER_IMAGE, p=weights / weights.sum())


class PatchBoxBatches(Dataset[dict[str, Tensor]]):
    """Batches of images of one shape, from the files at `paths`. Each depends only on its index."""

    def __init__(self, paths: list[Path], step_count: int, seed: int) -> None:
        self._step_count = step_count
        self._seed = seed
        images_by_shape = defaultdict(list)
        for arrays in map(load_file, paths):
            for key in sorted(key for key in arrays if key.startswith("patches")):
                patches = arrays[key]
                targets = arrays[key.replace("patches", "targets")]
                images_by_shape[patches.shape].append((patches, targets))
        # A group occurs once for each of its images, so that images are sampled uniformly.
        self._groups = [group for group in images_by_shape.values() for _ in group]

    def __len__(self) -> int:
        return self._step_count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self._seed, index])
        group = self._groups[rng.integers(len(self._groups))]
        samples = []
        for image_index in rng.integers(len(group), size=IMAGES_PER_BATCH):
            patches, targets = group[image_index]
            indices = _sample_patches(targets, rng)
            samples.append((patches, indices, targets[indices]))
        batch_patches, batch_indices, batch_targets = (
            torch.from_numpy(np.stack(arrays)) for arrays in zip(*samples, strict=True)
        )
        return {
            "patches": batch_patches.float(),
            "patch_indices": batch_indices,
            "targets": batch_targets,
        }


def _compute_paired_iou(boxes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalized IoU of corresponding (..., 4) boxes.

    The head can predict x2 < x1. Such a box has zero area here, whereas torchvision's
    `generalized_box_iou_loss` gives it a negative area, with which the loss is unbounded.
    """

    def compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
        return (bottom_right[..., 2:] - top_left[..., :2]).clamp(min=0).prod(dim=-1)

    maxima = torch.maximum(boxes, targets)
    minima = torch.minimum(boxes, targets)
    intersection = compute_area(maxima, minima)
    enclosure = compute_area(minima, maxima) + 1e-6
    union = compute_area(boxes, boxes) + compute_area(targets, targets) - intersection + 1e-6
    return intersection / union, intersection / union - (enclosure - union) / enclosure


class PatchBoxLoss(nn.Module):
    """The GIoU loss of the head's boxes, plus the cross-entropy of its predicted IoU."""

    def __init__(self, head: PatchBoxHead, half_precision: bool) -> None:
        super().__init__()
        self.outliner = head  # a tensor name in the checkpoints that a run resumes from
        self._half_precision = half_precision

    def forward(self, patches: Tensor, patch_indices: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the scalar `loss`.

        Args:
            patches: (batch, rows, columns, FEATURE_WIDTH) DINOv2 features.
            patch_indices: (batch, n) indices of the sampled patches.
            targets: (batch, n, 4) boxes in units of patches; zeros for the background.
        """
        with torch.autocast(patches.device.type, torch.bfloat16, enabled=self._half_precision):
            boxes, quality_logits, initial_boxes = self.outliner(patches, patch_indices)
        iou, giou = _compute_paired_iou(boxes, targets)
        _, initial_giou = _compute_paired_iou(initial_boxes, targets)
        box_losses = (1 - giou) + INITIAL_BOX_LOSS_WEIGHT * (1 - initial_giou)
        quality_loss = functional.binary_cross_entropy_with_logits(quality_logits, iou.detach())
        is_foreground = targets.any(dim=-1)
        return {"loss": (box_losses * is_foreground).mean() + quality_loss}
