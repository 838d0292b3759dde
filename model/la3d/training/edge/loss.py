"""The decoder's teacher-forced cross-entropy over the Chain-of-Sight sequence."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from la3d.models.edge.lifting.network import DecoderInputs, EdgeNetwork
from la3d.models.edge.lifting.numeric_tokens import DECODED_FIELDS
from la3d.sequence.formats.compact import SLOTS, Slot
from la3d.sequence.layout import DEPTH, Layout

FIELD_LOSS_WEIGHTS = {DEPTH: 3.0}  # depth affects 3D IoU the most; the default is 1
ORDER_LOSS_WEIGHT = 0.5


def _compute_bin_positions(values: Tensor, slot: Slot) -> Tensor:
    """Return fractional bin indices, which are integers at the bin centers."""
    return ((values - slot.low) / slot.step - 0.5).clamp(0, len(slot.tokens) - 1)


def _compute_two_hot_loss(logits: Tensor, bin_positions: Tensor) -> Tensor:
    """Return the cross-entropy against the two nearest bins, which trains sub-bin precision."""
    lower = bin_positions.floor().clamp(max=logits.shape[-1] - 2)
    log_probs = logits.log_softmax(-1).gather(-1, torch.stack([lower, lower + 1], dim=-1).long())
    return -torch.lerp(log_probs[..., 0], log_probs[..., 1], bin_positions - lower)


def _get_token_order(layout: Layout, object_count: int) -> Tensor:
    """Return, in decoding order, the flat indices into (objects, proposal token + slots)."""
    indices = torch.arange(object_count * (1 + len(SLOTS))).view(object_count, -1)
    indices_2d = indices[:, [0, *(1 + field for field in layout.fields_2d)]]
    indices_3d = indices[:, [1 + field for field in layout.fields_3d]]
    if layout.serialization == "clustered":
        return torch.cat([indices_2d.flatten(), indices_3d.flatten()])
    return torch.cat([indices_2d, indices_3d], dim=1).flatten()


class EdgeLoss(nn.Module):
    """The loss of `network` for sequences in `layout`, under bfloat16 if `half_precision`."""

    def __init__(self, network: EdgeNetwork, layout: Layout, half_precision: bool) -> None:
        super().__init__()
        self.network = network
        self._layout = layout
        self._half_precision = half_precision

    def forward(
        self, numbers: Tensor, order: Tensor, loss_mask: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        """Return the mean as `loss`, and its terms as `order` and by slot name.

        Args:
            numbers: (batch, n, slots) targets, relative to their origins.
            order: (batch, n) proposal indices, in decoding order.
            loss_mask: (batch, n) loss mask of each proposal's numbers.
            **inputs: The fields of `DecoderInputs`.
        """
        image_indices = torch.arange(len(order), device=order.device)[:, None]
        targets = numbers[image_indices, order]
        ordered_mask = loss_mask[image_indices, order]
        bin_positions = [
            _compute_bin_positions(targets[..., index], slot) for index, slot in enumerate(SLOTS)
        ]
        bin_centers = [
            slot.low + (positions.round() + 0.5) * slot.step
            for slot, positions in zip(SLOTS, bin_positions, strict=True)
        ]
        hidden = self.compute_hidden_states(
            DecoderInputs(**inputs), torch.stack(bin_centers, dim=-1), order
        )
        losses = {"order": ORDER_LOSS_WEIGHT * self._compute_order_loss(hidden[:, :, 0], order)}
        for index in DECODED_FIELDS:
            name = SLOTS[index].name
            logits = self.network.heads[name](hidden[:, :, 1 + index])
            loss = (_compute_two_hot_loss(logits, bin_positions[index]) * ordered_mask).mean()
            losses[name] = FIELD_LOSS_WEIGHTS.get(index, 1.0) * loss
        return {"loss": torch.stack(list(losses.values())).mean(), **losses}

    def compute_hidden_states(
        self, inputs: DecoderInputs, bin_centers: Tensor, order: Tensor
    ) -> Tensor:
        """Return the (batch, n, 1 + slots, width) states that predict each object's tokens.

        The objects of the result and of the (batch, n, slots) `bin_centers` follow `order`.
        """
        with torch.autocast(order.device.type, torch.bfloat16, enabled=self._half_precision):
            prefix, proposal_embeddings = self.network.embed_inputs(inputs)
            proposal_embeddings = proposal_embeddings.take_along_dim(order[..., None], dim=1)
        embeddings = torch.cat(
            [proposal_embeddings[:, :, None], self.network.numbers(bin_centers)], dim=2
        )
        token_order = _get_token_order(self._layout, order.shape[1]).to(order.device)
        sequence = torch.cat([prefix, embeddings.flatten(1, 2)[:, token_order[:-1]]], dim=1)
        with torch.autocast(order.device.type, torch.bfloat16, enabled=self._half_precision):
            hidden = self.network.decoder(inputs_embeds=sequence, use_cache=False).last_hidden_state
        states: Tensor = hidden[:, prefix.shape[1] - 1 + token_order.argsort()].float()
        return states.reshape(embeddings.shape)

    def _compute_order_loss(self, hidden: Tensor, order: Tensor) -> Tensor:
        object_count = order.shape[1]
        steps = torch.arange(object_count, device=order.device)[:, None]
        is_decoded = order.argsort(dim=1)[:, None] < steps  # (batch, step, proposal)
        logits = self.network.choice(hidden)[..., :object_count].masked_fill(is_decoded, -torch.inf)
        return functional.cross_entropy(logits.flatten(0, 1), order.flatten())
