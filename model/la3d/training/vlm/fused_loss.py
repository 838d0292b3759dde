"""A fused output head and cross-entropy, which never materializes the logits of all tokens.

PyTorch's version takes one weight matrix. Here the head is in blocks, which may be frozen.
"""

from typing import Any

import torch
from torch import Tensor

MAX_CHUNK_LOGITS = 2**25


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so the forward pass computes each chunk's gradients too."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, weights: Tensor, *head: Tensor
    ) -> Tensor:
        block_sizes = [len(block) for block in head]
        loss = weights.new_zeros(())
        hidden_gradient = torch.zeros_like(hidden)
        head_gradients = [
            torch.zeros_like(block, dtype=torch.float32) if needs_gradient else None
            for block, needs_gradient in zip(head, ctx.needs_input_grad[3:], strict=True)
        ]
        chunk_size = max(1, MAX_CHUNK_LOGITS // sum(block_sizes))
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            logits = torch.cat(
                [(hidden[rows].to(block.dtype) @ block.T).float() for block in head], dim=1
            )
            log_probabilities = logits.log_softmax(dim=1)
            target_indices = (torch.arange(len(logits), device=logits.device), targets[rows])
            loss -= log_probabilities[target_indices] @ weights[rows]
            logit_gradient = log_probabilities.exp_()
            logit_gradient[target_indices] -= 1
            parts = logit_gradient.mul_(weights[rows, None]).split(block_sizes, dim=1)
            for block, block_gradient, part in zip(head, head_gradients, parts, strict=True):
                part = part.to(block.dtype)
                hidden_gradient[rows] += part @ block
                if block_gradient is not None:
                    block_gradient += part.T @ hidden[rows].to(block.dtype)
        ctx.gradients = (hidden_gradient, None, None, *head_gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else gradient * scale for gradient in ctx.gradients)


def compute_linear_cross_entropy(
    hidden: Tensor, head: list[Tensor], targets: Tensor, weights: Tensor
) -> Tensor:
    """Return the weighted sum of the cross-entropies.

    Args:
        hidden: (n, width) hidden states.
        head: The (vocabulary, width) output weights, split into blocks of rows.
        targets: (n,) target tokens.
        weights: (n,) float32 loss weights.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearCrossEntropy.apply(hidden, targets, weights, *head)
