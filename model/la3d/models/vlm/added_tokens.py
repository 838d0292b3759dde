"""The tokens that a sequence format adds to a VLM's vocabulary.

A number token's weights are a smooth function of its value, so adjacent bins share gradients and a
small training set suffices. The tokenizer lacks these tokens, so no input text can produce them.
"""

import torch
from torch import Tensor, nn

from la3d.sequence.formats.compact import SLOTS, Slot

CONTROL_TOKEN_COUNT = SLOTS[0].tokens.start
FREQUENCY_COUNT = 24
BASIS_SIZE = 3 + 2 * FREQUENCY_COUNT


def _create_basis(slot: Slot) -> Tensor:
    """Return (bins, BASIS_SIZE): a quadratic for Gaussian logits, and Fourier features."""
    bin_count = len(slot.tokens)
    positions = (torch.arange(bin_count) + 0.5) / bin_count
    frequencies = torch.logspace(0, 1, FREQUENCY_COUNT, base=bin_count / 3)
    if slot.is_circular:
        frequencies = torch.maximum(frequencies.round(), torch.arange(1, FREQUENCY_COUNT + 1))
    angles = 2 * torch.pi * positions[:, None] * frequencies
    gains = 0.35 * frequencies**-0.25
    linear = (2 * positions - 1) * (not slot.is_circular)
    polynomial = torch.stack([torch.ones(bin_count), 2 * linear, 2 * linear**2], dim=1)
    return torch.cat([polynomial, gains * angles.sin(), gains * angles.cos()], dim=1)


class AddedTokens(nn.Module):
    """The weights of the control tokens and, optionally, of `compact`'s number tokens."""

    def __init__(self, width: int, has_number_tokens: bool, initial_std: float) -> None:
        """`initial_std` is the standard deviation of the initial embedding weights."""
        super().__init__()
        self._bases = [_create_basis(slot) for slot in SLOTS] if has_number_tokens else []
        row_count = CONTROL_TOKEN_COUNT + BASIS_SIZE * len(self._bases)
        self.embeddings = nn.Parameter(initial_std * torch.randn(row_count, width))
        self.outputs = nn.Parameter(torch.zeros(row_count, width))

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the input embeddings and the output head's weights, each (tokens, width)."""
        return self._expand_weights(self.embeddings), self._expand_weights(self.outputs)

    def _expand_weights(self, weights: Tensor) -> Tensor:
        slot_weights = weights[CONTROL_TOKEN_COUNT:].split(BASIS_SIZE)
        # In half precision, adjacent bins would be indistinguishable.
        with torch.autocast(weights.device.type, enabled=False):
            number_rows = [
                basis.to(weights.device) @ coefficients.float()
                for basis, coefficients in zip(self._bases, slot_weights, strict=False)
            ]
        return torch.cat([weights[:CONTROL_TOKEN_COUNT].float(), *number_rows])
