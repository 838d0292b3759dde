"""The trained lifting network: a projector and a small Chain-of-Sight decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from la3d.models.edge.encoders import dinov2, siglip
from la3d.models.edge.lifting import geometry_features
from la3d.models.edge.lifting.llama_weights import LlamaWeights
from la3d.models.edge.lifting.numeric_tokens import NumberEmbedding, create_number_heads
from la3d.models.edge.lifting.size_prior import ATTRIBUTE_COUNT, SizePrior
from la3d.sequence.formats.compact import MAX_PROPOSALS, NO_OBJECT, SLOTS

ATTENTION_HEAD_SIZE = 32
REGION_TOKEN_WIDTH = 64  # of each DINOv2 token of a region, after projection
CONFIDENCE_FEATURE_COUNT = 3
PROJECTOR_BLOCK_COUNT = 4
MAX_SEQUENCE_LENGTH = 1 + MAX_PROPOSALS * (2 + len(SLOTS))
SLOT_NAMES_BY_FIRST_TOKEN = {slot.tokens.start: slot.name for slot in SLOTS}


@dataclass(kw_only=True)
class EdgeConfig:
    """The size of the network."""

    width: int = 192
    """The decoder's hidden size, a multiple of 32."""
    layers: int = 3
    dropout: float = 0.2
    """The dropout probability of the encoders' features, in training."""

    def __post_init__(self) -> None:
        if self.width < ATTENTION_HEAD_SIZE or self.width % ATTENTION_HEAD_SIZE:
            raise ValueError(
                f"width must be a positive multiple of {ATTENTION_HEAD_SIZE}, not {self.width}"
            )
        if self.layers < 1:
            raise ValueError(f"layers must be at least 1, not {self.layers}")

    def get_llama_arguments(self) -> dict[str, Any]:
        """Return the arguments of the decoder's `LlamaConfig`."""
        return {
            "vocab_size": NO_OBJECT + 1,
            "hidden_size": self.width,
            "intermediate_size": 2 * self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // ATTENTION_HEAD_SIZE,
            "max_position_embeddings": MAX_SEQUENCE_LENGTH,
            "rope_parameters": {"rope_type": "default", "rope_theta": 200.0},
            "rms_norm_eps": 1e-6,
            "initializer_range": 0.05,
            "bos_token_id": None,
            "eos_token_id": None,
        }

    def create_hf_decoder(self) -> Any:
        """Create a `transformers` Llama of this size, with random weights."""
        return transformers.LlamaModel(transformers.LlamaConfig(**self.get_llama_arguments()))


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoderInputs:
    """The inputs for a batch of images with n 2D boxes each. Training batches have these keys."""

    regions: Tensor
    """(batch, n, *REGION_FEATURE_SHAPE) DINOv2 features; zeros for a scene without pixels."""
    names: Tensor
    """(batch, n, EMBEDDING_WIDTH) text embeddings, from `SizePrior.center_embeddings`."""
    attributes: Tensor
    """(batch, n, ATTRIBUTE_COUNT) category attributes, from `SizePrior`."""
    geometry_features: Tensor
    """(batch, n, FEATURE_COUNT), from `compute_geometry_features`."""
    confidence_features: Tensor
    """(batch, n, 3): whether the box was detected, its confidence, whether its name is reliable."""


class Projector(nn.Module):
    """Fuses each box's appearance, name and geometry into one token."""

    def __init__(self, config: EdgeConfig) -> None:
        super().__init__()
        width = config.width
        token_count, feature_width = dinov2.REGION_FEATURE_SHAPE
        self.region = nn.Sequential(
            dinov2.FeatureDropout(config.dropout),
            nn.Linear(feature_width, REGION_TOKEN_WIDTH, bias=False),
            nn.Flatten(-2),
            nn.GELU(),
            nn.Dropout(config.dropout),
            nn.Linear(token_count * REGION_TOKEN_WIDTH, width, bias=False),
        )
        self.name = nn.Linear(siglip.EMBEDDING_WIDTH, width)
        scalar_count = geometry_features.FEATURE_COUNT + ATTRIBUTE_COUNT + CONFIDENCE_FEATURE_COUNT
        self.geometry = nn.Linear(scalar_count, width)
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 3 * width), nn.SiLU(), nn.Linear(3 * width, width))
            for _ in range(PROJECTOR_BLOCK_COUNT)
        )

    def forward(self, inputs: DecoderInputs) -> Tensor:
        """Return (batch, n, width) box tokens."""
        scalars = torch.cat(
            [inputs.geometry_features, inputs.attributes, inputs.confidence_features], dim=-1
        )
        hidden: Tensor = (
            self.geometry(scalars).float()
            + self.name(4 * inputs.names)
            + self.region(inputs.regions / 4)
        )
        for mlp in self.mixers:
            hidden = hidden + mlp(hidden)
        return hidden


class EdgeNetwork(nn.Module):
    """The size prior, projector, decoder and heads. Attribute names are checkpoint tensor names.

    Args:
        config: The size of the network.
        name_count: The number of names to which the size prior is fitted.
        trainable: Whether `decoder` is a `transformers` model, which training needs. Otherwise it
            is weights-only, and loads faster.

    Attributes:
        expectations: The size prior.
        numbers: The embeddings of number tokens.
        heads: The output head of each decoded number.
        choice: The output head that selects the next proposal.
        begin: The embedding that ends the prefix.
        chosen: The offset from a box's prefix token to its `<proposal k>` token.
    """

    def __init__(self, config: EdgeConfig, name_count: int, trainable: bool = False) -> None:
        super().__init__()
        width = config.width
        self.config = config
        self.expectations = SizePrior(name_count)
        self.projector = Projector(config)
        self.numbers = NumberEmbedding(width)
        self.decoder: Any = (
            config.create_hf_decoder() if trainable else LlamaWeights(config.get_llama_arguments())
        )
        nn.init.normal_(self.decoder.embed_tokens.weight, std=0.5)
        self.heads = create_number_heads(width)
        self.choice = nn.Linear(width, MAX_PROPOSALS)
        self.begin = nn.Parameter(torch.randn(width) * 0.5)
        self.chosen = nn.Parameter(torch.randn(width) * 0.5)

    def embed_inputs(self, inputs: DecoderInputs) -> tuple[Tensor, Tensor]:
        """Return the (batch, n + 1, width) prefix and (batch, n, width) proposal embeddings."""
        box_tokens = self.projector(inputs)
        box_tokens = box_tokens + self.decoder.embed_tokens.weight[: box_tokens.shape[1]]
        prefix = torch.cat([box_tokens, self.begin.expand(len(box_tokens), 1, -1)], dim=1)
        return prefix, box_tokens + self.chosen

    def build_token_embeddings(self) -> Tensor:
        """Return the (tokens, width) embedding table of the compact format."""
        return torch.cat([self.decoder.embed_tokens.weight, self.numbers.build_table()])

    def compute_logits(self, hidden: Tensor, allowed: Sequence[int]) -> Tensor:
        """Return the logits of `allowed`: some proposal tokens, or all tokens of one slot."""
        if allowed[0] < MAX_PROPOSALS:
            return self.choice(hidden)[list(allowed)]
        return self.heads[SLOT_NAMES_BY_FIRST_TOKEN[allowed[0]]](hidden)
