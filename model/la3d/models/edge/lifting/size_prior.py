"""Predicts size, symmetry and placement from a name's text embedding, by kernel regression."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from la3d.core.categories import Category
from la3d.models.edge.encoders import siglip

ATTRIBUTE_COUNT = 9
LOG_SIZES = slice(0, 3)  # of the attributes: log width, height and length, in meters
SIZE_STDS = slice(3, 5)  # of the attributes: footprint and height, times SIZE_STD_GAIN
SIZE_STD_GAIN = 5
KERNEL_LENGTH_SCALE = 2.0  # a distance between unit vectors
RIDGE_PENALTY = 1e-4


def get_category_attributes(category: Category) -> list[float]:
    """Return the log sizes of `category`, their deviations, and symmetry and placement flags."""
    stds = [SIZE_STD_GAIN * category.footprint_log_std, SIZE_STD_GAIN * category.height_log_std]
    symmetry_flags = [float(category.symmetry == symmetry) for symmetry in ("half", "round")]
    placement_flags = [float(category.placement == placement) for placement in ("top", "hung")]
    return [*np.log(category.dimensions), *stds, *symmetry_flags, *placement_flags]


class SizePrior(nn.Module):
    """Kernel ridge regression: nearly exact at the fitted names, and smooth between them.

    Attributes:
        names: (name_count, EMBEDDING_WIDTH) embeddings of the fitted names.
        weights: (name_count, ATTRIBUTE_COUNT) dual coefficients.
        usual: (ATTRIBUTE_COUNT,) mean attributes.
    """

    names: Tensor
    weights: Tensor
    usual: Tensor

    def __init__(self, name_count: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(name_count, siglip.EMBEDDING_WIDTH))
        self.register_buffer("weights", torch.zeros(name_count, ATTRIBUTE_COUNT))
        self.register_buffer("usual", torch.zeros(ATTRIBUTE_COUNT))

    def fit(self, embeddings: Tensor, attributes: Tensor) -> None:
        """Fit to (n, EMBEDDING_WIDTH) `embeddings` and their (n, ATTRIBUTE_COUNT) `attributes`."""
        self.names = embeddings.half().float()  # as a checkpoint stores them
        self.usual = attributes.mean(dim=0)
        penalty = RIDGE_PENALTY * torch.eye(len(embeddings))
        kernel = self._compute_kernel(self.names).double() + penalty
        weights = torch.linalg.solve(kernel, (attributes - self.usual).double())
        self.weights = weights.float().contiguous()

    def forward(self, embeddings: Tensor, centered_names: Tensor | None = None) -> Tensor:
        """Map (n, EMBEDDING_WIDTH) `embeddings` to (n, ATTRIBUTE_COUNT) attributes.

        `centered_names` is `center_embeddings(self.names)`, if the caller has cached it.
        """
        return self.usual + self._compute_kernel(embeddings, centered_names) @ self.weights

    def center_embeddings(self, embeddings: Tensor) -> Tensor:
        """Subtract the large, uninformative mean from text `embeddings`, and renormalize them."""
        return functional.normalize(embeddings - self.names.mean(dim=0), dim=-1)

    def _compute_kernel(self, embeddings: Tensor, centered_names: Tensor | None = None) -> Tensor:
        if centered_names is None:
            centered_names = self.center_embeddings(self.names)
        distances = torch.cdist(self.center_embeddings(embeddings), centered_names)
        return torch.exp(-distances / KERNEL_LENGTH_SCALE)
