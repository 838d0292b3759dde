"""DETR, which generates the 2D box proposals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from la3d.geometry.boxes_2d import get_box_sizes
from la3d.models.edge.encoders import pretrained
from la3d.models.edge.encoders.onnx_session import OnnxSession
from la3d.models.edge.encoders.preprocessing import resize_to_patch_grid
from la3d.runtime.cuda_graphs import CudaGraphRunner
from la3d.runtime.devices import get_fastest_dtype
from la3d.utils.arrays import Array
from la3d.utils.cancellation import raise_if_cancelled

FEATURE_CELL_COUNT = 330  # in the backbone's output
BACKBONE_STRIDE_PX = 32
MIN_PROPOSAL_SIDE_PX = 2
MAX_ASPECT_RATIO = 2.0  # a more elongated image is also processed in windows
MAX_WINDOW_COUNT = 4
WINDOW_OVERLAP_FACTOR = 1.15  # the windows' total length over the image's
WINDOW_MARGIN_FRACTION = 0.02  # of the short side; a box nearer to an inner border may be truncated
INWARD_SIGNS = (1, 1, -1, -1)  # of x1, y1, x2, y2


@dataclass(frozen=True, eq=False)
class Proposals:
    """The detector's boxes for one image."""

    boxes: Array
    """(n, 4) pixels."""
    probabilities: Array
    """(n, classes), without the no-object class."""
    classes: list[str]

    @property
    def objectness(self) -> Array:
        """(n,) probabilities that each box is an object of any class."""
        return self.probabilities.sum(axis=1)

    def sum_class_probabilities(self, classes: Iterable[str]) -> Array:
        """Return the (n,) probabilities that each box is of one of `classes`."""
        return (self.probabilities @ np.isin(self.classes, list(classes))).clip(max=1)


def _split_into_windows(image: Array) -> Array:
    """Return (n, 4) overlapping windows along the long side of `image`."""
    image_size = np.array(image.shape[1::-1])
    aspect_ratio = image_size.max() / image_size.min()
    count = min(math.ceil(aspect_ratio / MAX_ASPECT_RATIO), MAX_WINDOW_COUNT)
    length_fraction = min(WINDOW_OVERLAP_FACTOR / count, 1)
    is_long_side = image_size == image_size.max()
    window_size = np.where(is_long_side, image_size * length_fraction, image_size).astype(int)
    corners = np.linspace(0, image_size - window_size, count).astype(int)
    return np.hstack([corners, corners + window_size])


def _is_inside(boxes: Array, window: Array) -> Array:
    return np.asarray(((boxes - window) * INWARD_SIGNS > 0).all(axis=1))


def preprocess_detr_image(image: Array, device: torch.device) -> Tensor:
    """Resize and normalize a uint8 RGB `image` to a (1, 3, height, width) batch."""
    resized = resize_to_patch_grid(image, FEATURE_CELL_COUNT, BACKBONE_STRIDE_PX)
    return pretrained.normalize_images([resized], pretrained.IMAGENET_STATISTICS, device)


class Detr(nn.Module):
    """DETR's forward pass, in a form that exports to ONNX."""

    def __init__(self, source: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        model_class = transformers.DetrForObjectDetection
        self.hf_model = pretrained.load_encoder(model_class, source, device, torch.float32)
        self.hf_model.model.backbone.to(memory_format=torch.channels_last)
        self._dtype = dtype

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (1, n, 4 + classes): corners as fractions of the image, then probabilities."""
        is_half = self._dtype != torch.float32
        dtype = self._dtype if is_half else None
        with torch.autocast(pixels.device.type, dtype, enabled=is_half, cache_enabled=False):
            hidden = self.hf_model.model(pixels).last_hidden_state.float()
        # The heads run in float32, since bfloat16 would round a box to 1/256 of the image.
        centers, sizes = self.hf_model.bbox_predictor(hidden).sigmoid().chunk(2, dim=-1)
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1).clamp(0, 1)
        probabilities = self.hf_model.class_labels_classifier(hidden).softmax(-1)[..., :-1]
        return torch.cat([corners, probabilities], dim=-1)


class DetrProposalGenerator:
    """Runs DETR on an image of any aspect ratio. A `dtype` of int8 selects ONNX Runtime."""

    def __init__(
        self,
        device: torch.device,
        source: Any = pretrained.DETR,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._device = device
        self._run_model = CudaGraphRunner(
            OnnxSession("detr")
            if dtype == torch.int8
            else Detr(source, device, dtype or get_fastest_dtype(device))
        )
        self.classes = pretrained.read_class_names(source)

    def __call__(self, image: Array) -> Proposals:
        """Return the proposals for a (height, width, 3) uint8 RGB `image`."""
        proposals = self._detect_objects(image)
        windows = _split_into_windows(image)
        if len(windows) == 1:
            return proposals
        return self._merge_window_proposals(image, windows, proposals)

    def _merge_window_proposals(
        self, image: Array, windows: Array, image_proposals: Proposals
    ) -> Proposals:
        """DETR was not trained on elongated images, so prefer a window for boxes that fit in it."""
        image_limits = np.tile(image.shape[1::-1], 2)
        margin = WINDOW_MARGIN_FRACTION * min(image_limits)
        spans_windows = np.ones(len(image_proposals.boxes), bool)
        boxes = []
        probabilities = []
        for window in windows:
            x1, y1, x2, y2 = window
            window_proposals = self._detect_objects(image[y1:y2, x1:x2])
            window_boxes = window_proposals.boxes + (x1, y1, x1, y1)
            is_inner_border = window % image_limits > 0
            interior = window + np.where(is_inner_border, margin, -1) * INWARD_SIGNS
            is_complete = _is_inside(window_boxes, interior)
            boxes.append(window_boxes[is_complete])
            probabilities.append(window_proposals.probabilities[is_complete])
            core = interior + is_inner_border * margin * INWARD_SIGNS
            spans_windows &= ~_is_inside(image_proposals.boxes, core)
        boxes.append(image_proposals.boxes[spans_windows])
        probabilities.append(image_proposals.probabilities[spans_windows])
        return Proposals(np.vstack(boxes), np.vstack(probabilities), self.classes)

    def _detect_objects(self, image: Array) -> Proposals:
        raise_if_cancelled()
        height, width = image.shape[:2]
        outputs = self._run_model(preprocess_detr_image(image, self._device))[0].cpu().numpy()
        boxes = outputs[:, :4] * np.array([width, height] * 2)
        is_valid = get_box_sizes(boxes).min(axis=1) >= MIN_PROPOSAL_SIDE_PX
        return Proposals(boxes[is_valid], outputs[is_valid, 4:], self.classes)
