"""The cross-entropy of a pack's responses, with equal weight for each sample."""

from typing import Any

import torch
from torch import Tensor, nn

from la3d.models.vlm.network import Vlm
from la3d.training.vlm.fused_loss import compute_linear_cross_entropy


class VlmLoss(nn.Module):
    """The module that the Trainer optimizes."""

    def __init__(self, vlm: Vlm) -> None:
        super().__init__()
        self.vlm = vlm

    def forward(
        self,
        tokens: Tensor,
        sample_positions: Tensor,
        loss_weights: Tensor,
        image_inputs: dict[str, Tensor],
        num_items_in_batch: Any = 1,
    ) -> dict[str, Tensor]:
        """Return the pack's contribution to the step's loss, under the key `loss`.

        Args:
            tokens: (n,) tokens of the packed samples.
            sample_positions: (n,) position of each token within its sample.
            loss_weights: (n,) weights that sum to 1 in each sample.
            image_inputs: The model's keyword arguments for the images.
            num_items_in_batch: The number of samples in the optimizer step, over all ranks.
        """
        vlm = self.vlm
        added_embeddings, added_output_weight = vlm.added()
        # Without an attention mask, transformers starts a new sample where the positions restart.
        hidden = vlm.hf_model.model(
            inputs_embeds=vlm.embed_tokens(tokens, added_embeddings)[None],
            position_ids=vlm.compute_positions(tokens, sample_positions, image_inputs),
            use_cache=False,
            **image_inputs,
        ).last_hidden_state[0]
        target_indices = loss_weights.nonzero()[:, 0]
        base_output_weight = vlm.hf_model.get_output_embeddings().weight
        if torch.is_autocast_enabled(hidden.device.type):
            base_output_weight = base_output_weight.to(torch.get_autocast_dtype(hidden.device.type))
        total_loss = compute_linear_cross_entropy(
            hidden[target_indices - 1],
            [base_output_weight, added_output_weight],
            tokens[target_indices],
            loss_weights[target_indices].float(),
        )
        return {"loss": total_loss / num_items_in_batch}
