"""One Llama or Qwen decoder layer, with merged projections to reduce kernel launches."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from la3d.decoding.backend import get_cache_argument_name
from la3d.decoding.quantization import Projection
from la3d.runtime.devices import set_kernel_cache_directory

# With a mask and grouped-query attention, cuDNN's kernel is several times faster than the default.
ATTENTION_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def use_fastest_attention(device: torch.device) -> Any:
    """Return a context manager that prioritizes ATTENTION_BACKENDS on a CUDA `device`."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel(ATTENTION_BACKENDS, set_priority=True)


def negate_first_half(sin: Tensor) -> Tensor:
    """Negate the first half of the last axis, which reduces RoPE's `rotate_half` to a roll."""
    first_half, second_half = sin.chunk(2, dim=-1)
    return torch.cat([-first_half, second_half], dim=-1)


class DecoderLayer(nn.Module):
    """Holds the weights of a `transformers` layer, and replaces it for a one-sample prefill."""

    qk_norm: Tensor | None

    @torch.no_grad()
    def __init__(self, hf_layer: Any, projection_class: type[Projection]) -> None:
        super().__init__()
        attention = hf_layer.self_attn
        mlp = hf_layer.mlp
        self.layer_index = attention.layer_idx
        self.head_size = attention.head_dim
        self.head_count = attention.q_proj.out_features // self.head_size
        self.kv_head_count = attention.k_proj.out_features // self.head_size
        self.epsilon = hf_layer.input_layernorm.variance_epsilon
        self.attention_norm = hf_layer.input_layernorm.weight
        self.mlp_norm = hf_layer.post_attention_layernorm.weight
        self.qkv_proj = projection_class(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up_proj = projection_class(mlp.gate_proj, mlp.up_proj)
        self.o_proj = projection_class(attention.o_proj)
        self.down_proj = projection_class(mlp.down_proj)
        qk_norm = None
        if hasattr(attention, "q_norm"):
            q_norm = attention.q_norm.weight.expand(self.head_count, -1)
            k_norm = attention.k_norm.weight.expand(self.kv_head_count, -1)
            qk_norm = torch.cat([q_norm, k_norm])
        self.register_buffer("qk_norm", qk_norm)

    def compile_kernels(self) -> None:
        """Compile the operations before and after attention."""
        set_kernel_cache_directory()
        for method in (self.project_qkv, self.apply_output_and_mlp):
            # This tuning lets the compiler generate the matrix-vector products of one token too.
            options: Any = {"coordinate_descent_tuning": True}
            setattr(self, method.__name__, torch.compile(method, options=options))

    def forward(
        self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], **options: Any
    ) -> Tensor:
        """Prefill (1, n, width) `hidden` states into the `transformers` cache in `options`."""
        cos, sin = position_embeddings
        queries, keys_values = self.compute_qkv(hidden[0], cos[0], negate_first_half(sin[0]))
        kv_cache = options[get_cache_argument_name()]
        keys, values = kv_cache.update(*keys_values.chunk(2, dim=1), self.layer_index)
        return self.apply_attention(hidden[0], queries, keys, values, None)[None]

    def compute_qkv(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries, and the keys followed by the values: (1, heads, n, head size)."""
        heads = self.project_qkv(hidden, cos, sin).transpose(0, 1)[None]
        return heads[:, : self.head_count], heads[:, self.head_count :]

    def apply_attention(
        self, hidden: Tensor, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Return the layer's (n, width) output. Attention is causal if `mask` is None."""
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, enable_gqa=True
        )
        attended = attended[0].transpose(0, 1).reshape(len(hidden), -1)
        return self.apply_output_and_mlp(hidden, attended)

    def apply_rms_norm(self, hidden: Tensor, weight: Tensor | None) -> Tensor:
        """Normalize the last axis of `hidden`, and scale it by `weight` if given."""
        return functional.rms_norm(hidden, [hidden.shape[-1]], weight, self.epsilon)

    def project_qkv(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Return the (n, heads, head size) queries, keys and values, with RoPE applied."""
        heads = self.qkv_proj(self.apply_rms_norm(hidden, self.attention_norm))
        heads = heads.view(len(hidden), -1, self.head_size)
        split_sizes = [self.head_count + self.kv_head_count, self.kv_head_count]
        queries_keys, values = heads.split(split_sizes, dim=1)
        if self.qk_norm is not None:
            queries_keys = self.apply_rms_norm(queries_keys, None) * self.qk_norm
        rolled = queries_keys.roll(self.head_size // 2, -1)
        rotated = torch.addcmul(queries_keys * cos[:, None], rolled, sin[:, None])
        return torch.cat([rotated, values], 1)

    def apply_output_and_mlp(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """Add the projection of `attended`, and then the MLP's output, to (n, width) `hidden`."""
        hidden = hidden + self.o_proj(attended)
        gate, up = self.gate_up_proj(self.apply_rms_norm(hidden, self.mlp_norm)).chunk(2, dim=-1)
        return hidden + self.down_proj(functional.silu(gate) * up)
