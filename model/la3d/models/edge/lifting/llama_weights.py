"""A weights-only Llama with the tensor names of `transformers`, which `CachedTransformer` runs.

Importing any `transformers` model takes seconds, which this saves when `edge` starts on a CPU.
"""

from typing import Any

import torch
from torch import Tensor, nn


def _create_container(**attributes: Any) -> nn.Module:
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


class LlamaWeights(nn.Module):
    """The parameters of a `LlamaModel`. `config` has the arguments of its `LlamaConfig`."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        mlp_width = config["intermediate_size"]
        self._head_size = width // config["num_attention_heads"]
        self._rope_theta = config["rope_parameters"]["rope_theta"]

        def create_norm() -> nn.Module:
            weight = nn.Parameter(torch.ones(width))
            return _create_container(weight=weight, variance_epsilon=config["rms_norm_eps"])

        def create_layer(index: int) -> nn.Module:
            projections = {f"{name}_proj": nn.Linear(width, width, bias=False) for name in "qkvo"}
            attention = _create_container(**projections, layer_idx=index, head_dim=self._head_size)
            mlp = _create_container(
                gate_proj=nn.Linear(width, mlp_width, bias=False),
                up_proj=nn.Linear(width, mlp_width, bias=False),
                down_proj=nn.Linear(mlp_width, width, bias=False),
            )
            return _create_container(
                self_attn=attention,
                mlp=mlp,
                input_layernorm=create_norm(),
                post_attention_layernorm=create_norm(),
            )

        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        self.layers = nn.ModuleList(map(create_layer, range(config["num_hidden_layers"])))
        self.norm = create_norm()

    def rotary_emb(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines at `positions`, like `LlamaModel.rotary_emb`."""
        exponents = torch.arange(0, self._head_size, 2).to(hidden) / self._head_size
        angles = (positions[..., None] * (1 / self._rope_theta**exponents)).tile(2)
        return angles.cos(), angles.sin()
