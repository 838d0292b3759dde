"""The decoding loop's interface to a language model, and its `transformers` implementation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

ForwardStep = Callable[[dict[int, Tensor]], dict[int, Tensor]]
"""Appends (n, width) embeddings to each indexed sequence, and returns its last hidden state."""


@cache
def get_cache_argument_name() -> str:
    """Return the name of the KV cache argument, which differs in Python 3.10's `transformers`."""
    parameters = signature(transformers.LlamaModel.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


class CacheFullError(RuntimeError):
    """The sequences of a batch have more tokens than the KV cache holds."""


@dataclass(frozen=True, eq=False)
class PrefixCache:
    """The keys and values of an image's tokens, shared by every sequence about that image.

    Attributes:
        kv_cache: A `transformers` cache.
        length: The number of cached tokens.
        next_position: The next token's position; below `length` if image tokens share positions.
    """

    kv_cache: Any
    length: int
    next_position: int


class Transformer(Protocol):
    """A language model that decodes a batch of sequences incrementally."""

    def acquire_cache(
        self, prefix_cache: PrefixCache | None
    ) -> AbstractContextManager[ForwardStep]:
        """Reserve a KV cache that starts with `prefix_cache`, and provide its forward step."""

    def warm_up(self) -> None:
        """Capture the CUDA graphs of every step shape."""


class HfTransformer:
    """Runs a `transformers` model that `CachedTransformer` does not support."""

    def __init__(self, hf_model: Any) -> None:
        self._hf_model = hf_model

    @contextmanager
    def acquire_cache(self, prefix_cache: PrefixCache | None) -> Iterator[ForwardStep]:
        """Provide a forward step that gives each sequence its own copy of `prefix_cache`."""
        assert prefix_cache is not None
        kv_caches: dict[int, Any] = defaultdict(lambda: deepcopy(prefix_cache.kv_cache))
        token_counts: Counter[int] = Counter()

        def forward_sequence(index: int, embeddings: Tensor) -> Tensor:
            first_position = prefix_cache.next_position + token_counts[index]
            token_counts[index] += len(embeddings)
            positions = torch.arange(len(embeddings), device=embeddings.device) + first_position
            output = self._hf_model(
                inputs_embeds=embeddings[None],
                position_ids=positions[None],
                use_cache=True,
                **{get_cache_argument_name(): kv_caches[index]},
            )
            return output.last_hidden_state[0, -1]

        yield lambda inputs: {index: forward_sequence(index, inputs[index]) for index in inputs}

    def warm_up(self) -> None:
        """Do nothing: this backend uses no CUDA graphs."""
