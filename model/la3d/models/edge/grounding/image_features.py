"""The encoders' outputs for one image, each computed when a query first needs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from la3d.geometry.boxes_2d import get_box_sizes
from la3d.geometry.iou import compute_intersection_areas
from la3d.models.edge.encoders.detr import DetrProposalGenerator, Proposals
from la3d.models.edge.encoders.dinov2 import DinoEncoder
from la3d.models.edge.encoders.preprocessing import get_patch_boxes
from la3d.models.edge.encoders.siglip import SiglipEncoder
from la3d.models.edge.grounding.patch_box_head import PATCH_COUNT, PatchBoxes, PatchBoxHead
from la3d.utils.arrays import Array

MAX_CACHED_BOXES = 1000
CROP_BATCH_SIZE = 16


@dataclass(frozen=True)
class Encoders:
    """The three frozen encoders, and the dtype in which they run."""

    detr: DetrProposalGenerator
    dino: DinoEncoder
    siglip: SiglipEncoder
    dtype: torch.dtype

    @classmethod
    def load(cls, device: torch.device, dtype: torch.dtype) -> "Encoders":
        """Load the pretrained encoders. A `dtype` of int8 selects ONNX Runtime on the CPU."""
        return cls(
            detr=DetrProposalGenerator(device, dtype=dtype),
            dino=DinoEncoder(device, dtype=dtype),
            siglip=SiglipEncoder(device, dtype=dtype),
            dtype=dtype,
        )


class _CachedBoxEncoder:
    """Calls `encode(image, boxes)` in batches, for the boxes that are not cached."""

    def __init__(self, encode: Callable[[Array, Array], Tensor], image: Array) -> None:
        self._encode = encode
        self._image = image
        self._cache: dict[bytes, Tensor] = {}

    def __call__(self, boxes: Array) -> Tensor:
        if len(self._cache) > MAX_CACHED_BOXES:
            self._cache.clear()
        keys = [box.tobytes() for box in boxes]
        uncached = {key: index for index, key in enumerate(keys) if key not in self._cache}
        uncached_indices = list(uncached.values())
        for start in range(0, len(uncached_indices), CROP_BATCH_SIZE):
            indices = uncached_indices[start : start + CROP_BATCH_SIZE]
            features = self._encode(self._image, boxes[indices])
            self._cache.update(zip([keys[index] for index in indices], features, strict=True))
        return torch.stack([self._cache[key] for key in keys])


class ImageFeatures:
    """Lazily computed, cached features of one image. Not thread safe.

    Attributes:
        image: (height, width, 3) uint8 RGB.
        encode_regions: Maps (n, 4) pixel boxes to their DINOv2 region features.
        encode_crops: Maps (n, 4) pixel boxes to their SigLIP crop embeddings.
    """

    def __init__(self, image: Array, encoders: Encoders, patch_box_head: PatchBoxHead) -> None:
        self.image = image
        self.encode_regions = _CachedBoxEncoder(encoders.dino.encode_regions, image)
        self.encode_crops = _CachedBoxEncoder(encoders.siglip.encode_crops, image)
        self._encoders = encoders
        self._patch_box_head = patch_box_head

    @cached_property
    def proposals(self) -> Proposals:
        """DETR's boxes."""
        return self._encoders.detr(self.image)

    @cached_property
    def _siglip_patches(self) -> Tensor:
        return self._encoders.siglip.encode_patches(self.image)

    @cached_property
    def siglip_cells(self) -> Array:
        """(rows, columns, 4) pixel boxes of SigLIP's patches."""
        return get_patch_boxes(self.image, self._siglip_patches.shape[:2])

    def pool_boxes(self, boxes: Array) -> Tensor:
        """Return SigLIP's pooled patch embeddings of (n, 4) pixel `boxes`.

        They are much cheaper than crop embeddings, but are affected by each box's surroundings.
        """
        overlaps = compute_intersection_areas(boxes, self.siglip_cells.reshape(-1, 4))
        return self._encoders.siglip.pool_patches(self._siglip_patches, overlaps)

    @cached_property
    def object_embeddings(self) -> Tensor:
        """Pooled patch embeddings of the proposals, then of the merged per-patch boxes."""
        proposal_boxes = self.proposals.boxes
        merged_boxes, _ = self.patch_boxes.merged_objects
        return self.pool_boxes(np.vstack([proposal_boxes, merged_boxes]))

    @cached_property
    def cell_embeddings(self) -> Tensor:
        """Pooled embeddings of each SigLIP cell with its neighbors, since one patch is noisy."""
        cells = self.siglip_cells.reshape(-1, 4)
        return self.pool_boxes(cells + np.tile(get_box_sizes(cells), 2) * (-0.5, -0.5, 0.5, 0.5))

    @cached_property
    def dino_patches(self) -> Tensor:
        """(rows, columns, FEATURE_WIDTH) DINOv2 features."""
        return self._encoders.dino.encode_patches(self.image, PATCH_COUNT)

    @cached_property
    def patch_boxes(self) -> PatchBoxes:
        """One box for each of `dino_patches`."""
        patches = self.dino_patches
        patch_indices = torch.arange(patches.shape[0] * patches.shape[1], device=patches.device)
        boxes, quality_logits, _ = self._patch_box_head(patches[None], patch_indices[None])
        cells = get_patch_boxes(self.image, patches.shape[:2]).reshape(-1, 4)
        qualities = quality_logits[0].sigmoid().cpu().numpy()
        return PatchBoxes.from_predictions(boxes[0].cpu().numpy(), qualities, cells)
