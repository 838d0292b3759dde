"""A Llama or Qwen decoder that runs a batch of sequences over a preallocated KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from la3d.decoding.backend import CacheFullError, ForwardStep, PrefixCache
from la3d.decoding.layer import DecoderLayer, negate_first_half, use_fastest_attention
from la3d.decoding.quantization import Projection
from la3d.runtime.cuda_graphs import CudaGraphRunner, round_up_to_power_of_two, uses_cuda_graphs

# In the VL models a text token has the same position on all three axes, so plain RoPE applies.
MODEL_TYPES = {"llama", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}
GRAPH_TOKEN_COUNTS = (1, 4, 16, 64, 256)  # the input lengths that have a CUDA graph
MAX_CHUNK_TOKENS = GRAPH_TOKEN_COUNTS[-1]
SHARED_SEQUENCE = -1  # the sequence index of the prefix tokens, which every sequence attends to


@dataclass(eq=False)
class _KvCache:
    """The cache of one batch. Each token takes the next free slot, whatever its sequence."""

    keys_values: Tensor
    """(layers, 1, 2 * KV heads, slots, head size)"""
    slot_sequences: Tensor
    """(slots,): the index of the sequence that owns each slot."""
    forward: CudaGraphRunner
    """Its graphs are bound to the addresses of the two tensors above."""
    length: int = 0
    first_position: int = 0
    next_positions: dict[int, int] = field(default_factory=dict)
    """By sequence index."""

    @torch.inference_mode()
    def reset(self, prefix_cache: PrefixCache | None) -> None:
        self.length = prefix_cache.length if prefix_cache else 0
        self.first_position = prefix_cache.next_position if prefix_cache else 0
        self.next_positions = {}
        self.slot_sequences.fill_(SHARED_SEQUENCE)
        if uses_cuda_graphs(self.keys_values):
            self.keys_values.zero_()  # a graph reads unused slots, and a mask does not remove NaN
        if prefix_cache:
            for target, layer in zip(self.keys_values, prefix_cache.kv_cache.layers, strict=False):
                target[..., : self.length, :] = torch.cat([layer.keys, layer.values], dim=1)


class CachedTransformer:
    """Replaces the layers of a `transformers` decoder, and computes the same hidden states."""

    @staticmethod
    def supports_model(hf_model: Any) -> bool:
        """Return whether `DecoderLayer` implements the architecture of `hf_model`."""
        config = hf_model.config
        return (
            config.model_type in MODEL_TYPES
            and config.hidden_act == "silu"
            and config.rope_parameters["rope_type"] in STATIC_ROPE_TYPES
            and not getattr(config, "sliding_window", None)
            and hf_model.layers[0].self_attn.o_proj.bias is None
            and hf_model.layers[0].mlp.down_proj.bias is None
        )

    @torch.no_grad()
    def __init__(
        self,
        hf_model: Any,
        capacity: int,
        projection_class: type[Projection] = Projection,
        compile_layers: bool = False,
    ) -> None:
        """Convert the layers of `hf_model` in place, on the device of its final norm.

        Args:
            hf_model: A decoder that `supports_model` accepts.
            capacity: The maximum number of tokens in a batch, including the prefix cache.
            projection_class: The storage of the layers' weights.
            compile_layers: Whether to apply `torch.compile`.
        """
        self._layers: list[DecoderLayer] = []
        self._norm_weight = hf_model.norm.weight.detach()
        self._capacity = capacity
        device = self._norm_weight.device
        for index in range(len(hf_model.layers)):  # only one layer's weights are held twice
            layer = DecoderLayer(hf_model.layers[index].to(device), projection_class)
            hf_model.layers[index] = layer
            self._layers.append(layer)
            if compile_layers:
                layer.compile_kernels()
        self._slots = torch.arange(capacity + MAX_CHUNK_TOKENS, device=device)
        cos, sin = hf_model.rotary_emb(self._norm_weight, self._slots[None])
        self._cos = cos[0]  # (slots, head size)
        self._sin = negate_first_half(sin[0])
        self._free_caches = [self._create_cache()]

    @contextmanager
    def acquire_cache(self, prefix_cache: PrefixCache | None = None) -> Iterator[ForwardStep]:
        """Reserve a KV cache that starts with `prefix_cache`, and provide its forward step.

        The step raises CacheFullError if the batch exceeds `capacity`.
        """
        with self._reserve_cache(prefix_cache) as cache:
            yield partial(self._forward_batch, cache)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Capture the CUDA graph of every input length and cache length."""
        if not uses_cuda_graphs(self._norm_weight):
            return
        cache_lengths = [0, *(2**power for power in range(self._capacity.bit_length()))]
        with self._reserve_cache(None) as cache:
            for cache_length, token_count in product(cache_lengths, GRAPH_TOKEN_COUNTS):
                cache.length = min(cache_length, self._capacity - 1)
                embeddings = self._norm_weight.repeat(token_count, 1)
                self._forward_chunk(cache, embeddings, [(0, 0)] * token_count)

    def forward(
        self,
        keys_values: Tensor,
        slot_sequences: Tensor,
        hidden: Tensor,
        indices: Tensor,
        *,
        length: int,
    ) -> Tensor:
        """Return the (n, width) final hidden states. The graph is static for each shape.

        Args:
            keys_values: The cache's keys and values, which are updated in place.
            slot_sequences: The sequence index of each slot, which is updated in place.
            hidden: (n, width) input embeddings.
            indices: (n, 3): each token's slot, sequence index and position.
            length: The number of slots to attend over.
        """
        slots, sequences, positions = indices.unbind(1)
        cos = self._cos[positions]
        sin = self._sin[positions]
        owners = slot_sequences.index_copy_(0, slots, sequences)[:length]
        is_other_sequence = (owners != SHARED_SEQUENCE) & (owners != sequences[:, None])
        is_masked = is_other_sequence | (slots[:, None] < self._slots[:length])
        mask = hidden.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)[None, None]
        with use_fastest_attention(hidden.device):
            for index, layer in enumerate(self._layers):
                queries, new_keys_values = layer.compute_qkv(hidden, cos, sin)
                cached = keys_values[index].index_copy_(2, slots, new_keys_values)[:, :, :length]
                keys, values = cached.chunk(2, dim=1)
                hidden = layer.apply_attention(hidden, queries, keys, values, mask)
        return layer.apply_rms_norm(hidden, self._norm_weight)

    def _create_cache(self) -> _KvCache:
        head_count = 2 * self._layers[0].kv_head_count
        shape = (len(self._layers), 1, head_count, *self._cos.shape)
        keys_values = self._norm_weight.new_empty(shape)
        slot_sequences = torch.empty_like(self._slots)
        runner = CudaGraphRunner(partial(self.forward, keys_values, slot_sequences))
        return _KvCache(keys_values, slot_sequences, runner)

    @contextmanager
    def _reserve_cache(self, prefix_cache: PrefixCache | None) -> Iterator[_KvCache]:
        """Take a cache from the pool, so that concurrent batches each have their own."""
        try:
            cache = self._free_caches.pop()
        except IndexError:
            cache = self._create_cache()
        try:
            cache.reset(prefix_cache)
            yield cache
        finally:
            self._free_caches.append(cache)

    def _forward_batch(self, cache: _KvCache, inputs: dict[int, Tensor]) -> dict[int, Tensor]:
        embeddings = torch.cat(list(inputs.values()))
        token_count = cache.length + len(embeddings)
        if token_count > self._capacity:
            raise CacheFullError(
                f"{token_count} tokens exceed the KV cache's capacity of {self._capacity}"
            )
        indices = []  # each token's sequence index and position
        last_tokens = {}  # each sequence's last chunk, and its row in that chunk
        for sequence, rows in inputs.items():
            first_position = cache.next_positions.get(sequence, cache.first_position)
            cache.next_positions[sequence] = first_position + len(rows)
            indices += [(sequence, first_position + offset) for offset in range(len(rows))]
            last_tokens[sequence] = divmod(len(indices) - 1, MAX_CHUNK_TOKENS)
        outputs = []
        for start in range(0, len(embeddings), MAX_CHUNK_TOKENS):
            stop = start + MAX_CHUNK_TOKENS
            outputs.append(self._forward_chunk(cache, embeddings[start:stop], indices[start:stop]))
        return {sequence: outputs[chunk][row] for sequence, (chunk, row) in last_tokens.items()}

    def _forward_chunk(
        self, cache: _KvCache, embeddings: Tensor, indices: list[tuple[int, int]]
    ) -> Tensor:
        first_slot = cache.length
        token_count = len(embeddings)
        cache.length += token_count
        length = cache.length
        if uses_cuda_graphs(embeddings):
            # Later tokens overwrite the padding's slots before they attend to them.
            padding = next(size for size in GRAPH_TOKEN_COUNTS if size >= token_count) - token_count
            embeddings = functional.pad(embeddings, (0, 0, 0, padding))
            indices = indices + indices[-1:] * padding
            length = min(max(round_up_to_power_of_two(length), MAX_CHUNK_TOKENS), len(self._slots))
        table = torch.tensor([(slot, *pair) for slot, pair in enumerate(indices, first_slot)])
        table = table.to(embeddings.device, non_blocking=True)
        return cache.forward(embeddings, table, length=length)
