"""A class-agnostic head that predicts, for each DINOv2 patch, the 2D box of its object."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from la3d.geometry.boxes_2d import get_box_centers
from la3d.geometry.iou import compute_iou_2d
from la3d.models.edge.encoders import dinov2
from la3d.models.edge.grounding.nms import NMS_IOU_THRESHOLD, select_greedily
from la3d.utils.arrays import Array

PATCH_COUNT = 600
HIDDEN_WIDTH = 128
KEY_WIDTH = 24
BLOCK_COUNT = 3
DROPOUT_PROBABILITY = 0.15
MAX_MERGED_OBJECTS = 60
MIN_BOX_QUALITY = 0.15  # predicted IoU


class _ConvBlock(nn.Module):
    """A residual depthwise convolution (`around`) and MLP (`mix`), on channels-last grids."""

    def __init__(self) -> None:
        super().__init__()
        self.around = nn.Conv2d(HIDDEN_WIDTH, HIDDEN_WIDTH, 3, padding=1, groups=HIDDEN_WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(HIDDEN_WIDTH),
            nn.Linear(HIDDEN_WIDTH, 2 * HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(2 * HIDDEN_WIDTH, HIDDEN_WIDTH),
        )

    def forward(self, grid: Tensor) -> Tensor:
        convolved = self.around(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return grid + self.mix(grid + convolved)


def _gather_patches(values: Tensor, patch_indices: Tensor) -> Tensor:
    return values.take_along_dim(patch_indices[..., None], dim=1)


class PatchBoxHead(nn.Module):
    """Regresses a box at each patch, then refines each edge by attention over the patches.

    Attention favors similar patches that are nearer to that edge. The attribute names are tensor
    names in checkpoints.

    Attributes:
        reaches: Predicts the log distances from a patch's center to its box's four edges.
        habits: Predicts the gains of the attention biases: similarity, distance and direction.
        quality: Predicts the logit of the refined box's IoU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            dinov2.FeatureDropout(DROPOUT_PROBABILITY),
            nn.Linear(dinov2.FEATURE_WIDTH, HIDDEN_WIDTH),
            *(_ConvBlock() for _ in range(BLOCK_COUNT)),
            nn.LayerNorm(HIDDEN_WIDTH),
        )
        self.reaches = nn.Linear(HIDDEN_WIDTH, 4)
        self.habits = nn.Linear(HIDDEN_WIDTH, 3)
        self.queries = nn.Linear(HIDDEN_WIDTH, 4 * KEY_WIDTH)
        self.keys = nn.Linear(HIDDEN_WIDTH, 4 * KEY_WIDTH)
        self.quality = nn.Sequential(
            nn.Linear(HIDDEN_WIDTH + 12, HIDDEN_WIDTH), nn.GELU(), nn.Linear(HIDDEN_WIDTH, 1)
        )

    def forward(self, patches: Tensor, patch_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predict the boxes of some patches, in units of patches.

        Args:
            patches: (batch, rows, columns, FEATURE_WIDTH) DINOv2 features.
            patch_indices: (batch, n) row-major indices of the patches to predict for.

        Returns:
            The (batch, n, 4) refined boxes, the (batch, n) logits of their IoUs, and the
            (batch, n, 4) initial boxes.
        """
        grid = torch.cartesian_prod(*map(torch.arange, patches.shape[1:3])).flip(-1).to(patches)
        centers = grid.repeat(1, 2) + 0.5  # (patches, 4): x y x y
        outward = patches.new_tensor([-1, -1, 1, 1])
        hidden = self.trunk(patches / 2).flatten(1, 2)
        initial_boxes = centers + outward * self.reaches(hidden).float().clamp(max=5).exp()

        centered_features = patches.flatten(1, 2) - patches.mean((1, 2))[:, None]
        unit_features = functional.normalize(centered_features, dim=-1)
        query_hidden = _gather_patches(hidden, patch_indices)
        gains = functional.softplus(self.habits(query_hidden).float())[..., None]
        similarity_gain, distance_gain, direction_gain = gains.unbind(2)
        offsets = centers - centers[patch_indices][:, :, None]  # (batch, n, patches, 4)
        distances = torch.hypot(offsets[..., 0], offsets[..., 1])
        similarities = _gather_patches(unit_features, patch_indices) @ unit_features.mT
        bias = 20 * similarity_gain * similarities - distance_gain * distances

        queries = self.queries(query_hidden).unflatten(-1, (4, KEY_WIDTH))
        keys = self.keys(hidden).unflatten(-1, (4, KEY_WIDTH))
        logits = torch.einsum("bnsk,bpsk->bnsp", queries, keys) / KEY_WIDTH**0.5 + bias[:, :, None]
        logits = logits + direction_gain[..., None] / 2 * (offsets * outward).mT
        weights = logits.softmax(-1)  # (batch, n, 4, patches)
        edges = initial_boxes.mT[:, None]
        boxes = (weights * edges).sum(-1)

        sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0.1).repeat(1, 1, 2)
        edge_deviations = (weights * (edges - boxes[..., None]).abs()).sum(-1)
        positions_in_box = ((centers[patch_indices] - boxes) / sizes).clamp(-2, 2)
        box_features = torch.cat([sizes.log(), 5 * edge_deviations / sizes, positions_in_box], -1)
        quality_logits = self.quality(torch.cat([query_hidden, box_features.detach()], dim=-1))
        return boxes, quality_logits[..., 0].float(), _gather_patches(initial_boxes, patch_indices)


@dataclass(frozen=True, eq=False)
class PatchBoxes:
    """The head's predictions for all patches of an image."""

    cells: Array
    """(patches, 4) pixels: each patch's own extent."""
    boxes: Array
    """(patches, 4) pixels: the box of the object at each patch."""
    qualities: Array
    """(patches,): each box's predicted IoU."""

    @classmethod
    def from_predictions(cls, grid_boxes: Array, qualities: Array, cells: Array) -> "PatchBoxes":
        """Scale `grid_boxes` from patches to pixels, and clip them to the image.

        Each box is extended to contain the center of its patch, so that none is empty.
        """
        boxes = grid_boxes * np.tile(cells[0, 2:], 2)
        centers = get_box_centers(cells)
        top_left = np.minimum(boxes[:, :2], centers - 1)
        bottom_right = np.maximum(boxes[:, 2:], centers + 1)
        image_limits = np.tile(cells[-1, 2:], 2)
        return cls(cells, np.hstack([top_left, bottom_right]).clip(0, image_limits), qualities)

    @cached_property
    def merged_objects(self) -> tuple[Array, Array]:
        """(n, 4) boxes after suppression and quality-weighted box voting, and (n,) qualities."""
        is_duplicate = compute_iou_2d(self.boxes, self.boxes) > NMS_IOU_THRESHOLD
        selected_indices = select_greedily(
            self.qualities,
            self.qualities > MIN_BOX_QUALITY,
            lambda index: is_duplicate[index],
            MAX_MERGED_OBJECTS,
        )
        votes = is_duplicate[selected_indices] * self.qualities
        boxes = votes @ self.boxes / votes.sum(axis=1, keepdims=True)
        return boxes, self.qualities[selected_indices]
