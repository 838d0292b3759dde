"""DINOv2, whose appearance features give the decoder an object's pose and occluded extent."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from la3d.models.edge.encoders import pretrained
from la3d.models.edge.encoders.onnx_session import OnnxSession
from la3d.models.edge.encoders.preprocessing import crop_boxes, embed_patches, resize_to_patch_grid
from la3d.runtime.cuda_graphs import CudaGraphRunner, pad_batch
from la3d.runtime.devices import get_fastest_dtype
from la3d.utils.arrays import Array
from la3d.utils.cancellation import raise_if_cancelled

FEATURE_WIDTH = 384
PATCH_SIZE = 14  # pixels
CROP_GRID_SIZE = 8  # patches per side
CROP_SIZE_PX = CROP_GRID_SIZE * PATCH_SIZE
POOLED_GRID_SIZE = 4  # cells per side
REGION_FEATURE_SHAPE = (1 + POOLED_GRID_SIZE**2, FEATURE_WIDTH)
"""The class token, then the pooled cells."""


class FeatureDropout(nn.Dropout):
    """Dropout with one mask for all tokens of an image, since adjacent tokens are correlated."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        return input * super().forward(torch.ones_like(input[:, :1, :1]))


class Dino(nn.Module):
    """DINOv2's forward pass, in a form that exports to ONNX."""

    def __init__(self, source: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.hf_model = pretrained.load_encoder(transformers.Dinov2Model, source, device, dtype)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map (n, 3, height, width) `pixels` to (n, 1 + patches, FEATURE_WIDTH) tokens."""
        embeddings = self.hf_model.embeddings
        positions = embeddings.position_embeddings[0]
        patches = embed_patches(pixels, embeddings.patch_embeddings.projection, positions[1:])
        class_token = (embeddings.cls_token + positions[:1]).expand(patches.shape[0], -1, -1)
        hidden = self.hf_model.encoder(torch.cat([class_token, patches], dim=1)).last_hidden_state
        return self.hf_model.layernorm(hidden).float()


class DinoEncoder:
    """Encodes crops and full images. A `dtype` of int8 selects ONNX Runtime."""

    def __init__(
        self,
        device: torch.device,
        source: Any = pretrained.DINO,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._device = device
        if dtype == torch.int8:
            self._crop_runner = CudaGraphRunner(OnnxSession("dino_crops"))
            self._image_runner = CudaGraphRunner(OnnxSession("dino"))
        else:
            model = Dino(source, device, dtype or get_fastest_dtype(device))
            self._crop_runner = CudaGraphRunner(model)
            self._image_runner = self._crop_runner

    def encode_regions(self, image: Array, boxes: Array) -> Tensor:
        """Return (n, *REGION_FEATURE_SHAPE) features of the (n, 4) pixel `boxes` of `image`."""
        crops = crop_boxes(image, boxes, CROP_SIZE_PX, margin=4 / 3, min_aspect=0.4)
        tokens = self._compute_tokens(crops, self._crop_runner)
        grid = tokens[:, 1:].mT.unflatten(2, (CROP_GRID_SIZE, CROP_GRID_SIZE))
        pooled = functional.adaptive_avg_pool2d(grid, POOLED_GRID_SIZE)
        return torch.cat([tokens[:, :1], pooled.flatten(2).mT], dim=1)

    def encode_patches(self, image: Array, patch_count: int) -> Tensor:
        """Return (rows, columns, FEATURE_WIDTH) features of about `patch_count` square patches."""
        resized = resize_to_patch_grid(image, patch_count, PATCH_SIZE)
        patches = self._compute_tokens([resized], self._image_runner)[0, 1:]
        return patches.reshape(len(resized) // PATCH_SIZE, -1, FEATURE_WIDTH)

    def _compute_tokens(self, images: list[Array], runner: CudaGraphRunner) -> Tensor:
        raise_if_cancelled()
        pixels = pretrained.normalize_images(images, pretrained.IMAGENET_STATISTICS, self._device)
        return runner(pad_batch(pixels))[: len(images)]
