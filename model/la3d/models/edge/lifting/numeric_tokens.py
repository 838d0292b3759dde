"""The decoder's input embeddings and output heads for number tokens.

Both are smooth functions of the number, so adjacent bins share parameters. An independent
embedding and logit for each bin would need far more training than a CPU allows.
"""

import torch
from torch import Tensor, nn

from la3d.sequence.formats.compact import SLOTS, Slot
from la3d.sequence.layout import BOX_2D, YAW

DECODED_FIELDS = range(BOX_2D.stop, len(SLOTS))
"""The fields that the decoder predicts. The 2D box is given."""
OCTAVE_COUNT = 6
MIXTURE_COMPONENT_COUNT = 3
HARMONIC_COUNT = 8
ERROR_SCALES = {
    "depth": 0.3, "width": 0.3, "height": 0.3, "length": 0.3, "pitch": 0.3, "roll": 0.15,
}  # fmt: skip
"""A slot's typical error, in its own unit, which scales its head's output. The default is 1."""


def _get_bin_centers(slot: Slot) -> Tensor:
    return torch.tensor(slot.values, dtype=torch.float32)


def _compute_fourier_features(values: Tensor) -> Tensor:
    frequencies = 2.0 ** torch.arange(OCTAVE_COUNT, device=values.device)
    angles = values[..., None] * frequencies
    gains = frequencies**-0.7
    affine = torch.stack([torch.ones_like(values), values], dim=-1)
    return torch.cat([affine, gains * angles.sin(), gains * angles.cos()], dim=-1)


class NumberEmbedding(nn.Module):
    """Embeds a number as its slot's linear function of Fourier features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(len(SLOTS), 2 + 2 * OCTAVE_COUNT, width) * 0.25)

    def forward(self, values: Tensor) -> Tensor:
        """Map (..., slots) bin centers to (..., slots, width)."""
        return torch.einsum("...sf,sfw->...sw", _compute_fourier_features(values), self.weight)

    def build_table(self) -> Tensor:
        """Return the embeddings of all number tokens, in token order."""
        return torch.cat(
            [
                _compute_fourier_features(_get_bin_centers(slot).to(weight)) @ weight
                for slot, weight in zip(SLOTS, self.weight, strict=True)
            ]
        )


class MixtureLogits(nn.Module):
    """Logits over a slot's bins, from a mixture of logistic distributions."""

    bin_centers: Tensor

    def __init__(self, width: int, slot: Slot) -> None:
        super().__init__()
        count = MIXTURE_COMPONENT_COUNT
        self.linear = nn.Linear(width, 3 * count)
        self._error_scale = ERROR_SCALES.get(slot.name, 1.0)
        self._min_scale = slot.step / 4
        self.register_buffer("bin_centers", _get_bin_centers(slot), persistent=False)
        with torch.no_grad():
            self.linear.weight *= 0.1
            self.linear.bias[count : 2 * count] = torch.linspace(-1, 1, count)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map (..., width) to (..., bins)."""
        # Each is (..., components, 1).
        log_weights, shifts, log_scales = self.linear(hidden)[..., None].chunk(3, dim=-2)
        # The means are tied to the second component's, so that rarely used ones follow it.
        means = self._error_scale * (shifts[..., 1:2, :] + 0.4 * (shifts - shifts[..., 1:2, :]))
        scales = self._min_scale + 0.3 * self._error_scale * log_scales.exp()
        distances = (self.bin_centers - means).abs() / scales
        log_densities = -distances - 2 * nn.functional.softplus(-distances) - scales.log()
        return torch.logsumexp(log_weights + log_densities, dim=-2)


class HarmonicLogits(nn.Module):
    """Logits over an angle's bins as a Fourier series, so symmetric objects get equal modes."""

    basis: Tensor

    def __init__(self, width: int, slot: Slot) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2 * HARMONIC_COUNT)
        angles = torch.arange(1, HARMONIC_COUNT + 1)[:, None] * _get_bin_centers(slot)
        self.register_buffer("basis", torch.cat([angles.sin(), angles.cos()]), persistent=False)
        with torch.no_grad():
            self.linear.weight *= 0.1

    def forward(self, hidden: Tensor) -> Tensor:
        """Map (..., width) to (..., bins)."""
        return self.linear(hidden) @ self.basis


def create_number_heads(width: int) -> nn.ModuleDict:
    """Create the head of each of DECODED_FIELDS, by slot name, for hidden states of `width`."""
    heads = nn.ModuleDict()
    for index in DECODED_FIELDS:
        head_class = HarmonicLogits if index == YAW else MixtureLogits
        heads[SLOTS[index].name] = head_class(width, SLOTS[index])
    return heads
