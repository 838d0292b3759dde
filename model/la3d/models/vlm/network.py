"""A `transformers` VLM, extended with the added tokens of a sequence format."""

from typing import Any

import torch
from torch import Tensor, nn

from la3d.models.vlm.added_tokens import AddedTokens
from la3d.models.vlm.chat_template import ChatTemplate
from la3d.sequence.formats.base import SequenceFormat
from la3d.sequence.formats.compact import CompactFormat
from la3d.sequence.formats.paper import PaperFormat
from la3d.sequence.formats.qwen import QwenFormat
from la3d.sequence.layout import Layout

HF_MODEL_KEY = "stock"  # part of the tensor names in `progress/`, which a resumed run must match
STD_SAMPLE_TOKENS = 4096  # the embeddings whose standard deviation initializes the added ones


class Vlm(nn.Module):
    """The weights, chat template and sequence format of a VLM, for training and inference."""

    def __init__(self, hf_model: Any, processor: Any, layout: Layout | None) -> None:
        """`layout` is None for a model not trained by `la3d train`, which uses `QwenFormat`."""
        super().__init__()
        self.add_module(HF_MODEL_KEY, hf_model)
        self.chat = ChatTemplate(processor)
        self.layout = layout
        embedding = hf_model.get_input_embeddings()
        self.first_added_token = len(embedding.weight)
        with torch.no_grad():
            sample_tokens = torch.arange(min(self.first_added_token, STD_SAMPLE_TOKENS))
            embedding_std = float(embedding(sample_tokens).float().std())
        is_compact = layout is not None and layout.format == "compact"
        self.added = AddedTokens(embedding.weight.shape[1], is_compact, embedding_std)
        self.format: SequenceFormat
        if layout is None:
            self.format = QwenFormat(self.chat.encode)
        elif is_compact:
            self.format = CompactFormat(layout, self.first_added_token)
        else:
            self.format = PaperFormat(layout, self.first_added_token, self.chat.encode)

    @property
    def hf_model(self) -> Any:
        """The `transformers` model."""
        return self._modules[HF_MODEL_KEY]

    def embed_tokens(self, tokens: Tensor, added_embeddings: Tensor) -> Tensor:
        """Return the (n, width) embeddings of (n,) `tokens`, given those of the added tokens."""
        is_added = tokens >= self.first_added_token
        base_rows = self.hf_model.get_input_embeddings()(tokens.masked_fill(is_added, 0))
        added_rows = added_embeddings[(tokens - self.first_added_token).clamp(min=0)]
        return torch.where(is_added[:, None], added_rows.to(base_rows.dtype), base_rows)

    def compute_positions(
        self, tokens: Tensor, sample_positions: Tensor, image_inputs: dict[str, Tensor]
    ) -> Tensor:
        """Return the model's `position_ids`.

        Args:
            tokens: (n,) tokens of one or more packed samples.
            sample_positions: (n,) positions that restart at 0 in each sample, which confines
                attention to that sample.
            image_inputs: The model's keyword arguments for the images.
        """
        if not hasattr(self.hf_model.model, "get_rope_index"):
            return sample_positions[None]
        # Qwen-VL also has a position for each token in time, height and width.
        positions, _ = self.hf_model.model.get_rope_index(tokens[None], **image_inputs)
        indices = torch.arange(len(sample_positions), device=sample_positions.device)
        sample_starts = indices - sample_positions
        return torch.cat([sample_positions[None, None], positions - positions[..., sample_starts]])
