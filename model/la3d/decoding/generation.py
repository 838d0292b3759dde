"""The greedy decoding loop that every model uses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from la3d.decoding.backend import CacheFullError, PrefixCache, Transformer
from la3d.sequence.grammar import DecodedObject, Grammar
from la3d.utils.arrays import Array
from la3d.utils.cancellation import raise_if_cancelled

FORCED_TOKEN_PROBS = np.ones(1)
MAX_BATCH_SIZE = 16

OutputHead = Callable[[Tensor, Sequence[int]], Tensor]
"""Maps a (width,) hidden state and the allowed tokens to the logits of those tokens."""


class TokenEmbeddings(Protocol):
    """A lookup from n tokens to their (n, width) embeddings."""

    def __getitem__(self, tokens: list[int] | Tensor, /) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Prefix:
    """The decoder's inputs for one sequence.

    Attributes:
        embeddings: (n, width) embeddings that precede the first decoded token.
        token_embeddings: The embeddings of decoded tokens.
        prefix_cache: The cached tokens that precede `embeddings`, if any.
    """

    embeddings: Tensor
    token_embeddings: TokenEmbeddings
    prefix_cache: PrefixCache | None = None


def select_token(logits: Tensor, allowed: Sequence[int]) -> tuple[int, Array]:
    """Return the most probable token of `allowed`, and the probabilities of all of them.

    Raises:
        FloatingPointError: The softmax of `logits` is not finite.
    """
    logits = logits.cpu().float()
    probabilities = logits.softmax(-1).numpy()
    if not np.isfinite(probabilities).all():
        raise FloatingPointError("the model's logits are not finite")
    return allowed[int(logits.argmax())], probabilities


class _SequenceState:
    """One sequence's progress through its grammar, between forward passes."""

    def __init__(self, head: OutputHead, prefix: Prefix, grammar: Grammar) -> None:
        self._head = head
        self._grammar = grammar
        self._token_embeddings = prefix.token_embeddings
        self._prefill = [prefix.embeddings]
        self._cached_token_count = 0
        # The allowed tokens of the next few steps, where no choice among them affects the rest.
        self._scheduled: list[Sequence[int]] = []
        self._logits: list[Tensor] = []

    def get_next_input(self) -> Tensor | None:
        """Return the (n, width) embeddings for the next pass, or None at the sequence's end."""
        grammar = self._grammar
        step_count = len(self._logits)
        if step_count < len(self._scheduled):
            # Select on the device, so that it does not wait for the grammar.
            first_token = self._scheduled[step_count - 1][0]
            return self._token_embeddings[self._logits[-1].argmax(0, keepdim=True) + first_token]
        for logits, allowed in zip(self._logits, self._scheduled, strict=True):
            grammar.accept(*select_token(logits, allowed))
            self._cached_token_count = len(grammar.tokens) - 1
        while len(grammar.allowed) == 1:  # forced tokens need no pass of their own
            grammar.accept(grammar.allowed[0], FORCED_TOKEN_PROBS)
        if not grammar.allowed:
            return None
        self._scheduled = [grammar.allowed, *grammar.lookahead]
        self._logits = []
        new_tokens = grammar.tokens[self._cached_token_count :]
        embeddings = torch.cat([*self._prefill, self._token_embeddings[new_tokens]])
        self._prefill = []
        return embeddings

    def add_output(self, hidden: Tensor) -> None:
        """Store the logits of the (width,) hidden state that the last input produced."""
        self._logits.append(self._head(hidden, self._scheduled[len(self._logits)]))


@torch.inference_mode()
def decode_sequences(
    transformer: Transformer,
    head: OutputHead,
    prefixes: Sequence[Prefix],
    grammars: Sequence[Grammar],
) -> Iterator[tuple[int, DecodedObject]]:
    """Decode greedily in batches, and yield each finished object with its sequence's index.

    Args:
        transformer: The language model.
        head: Its output head.
        prefixes: One for each sequence. They share one prefix cache.
        grammars: One for each sequence. They are advanced in place.

    Raises:
        CacheFullError: A single sequence overflows the KV cache.
    """
    yielded_counts = [0] * len(grammars)
    batch_size = MAX_BATCH_SIZE
    while unfinished := [index for index, grammar in enumerate(grammars) if grammar.allowed]:
        batch = unfinished[:batch_size]
        states = {index: _SequenceState(head, prefixes[index], grammars[index]) for index in batch}
        try:
            with transformer.acquire_cache(prefixes[0].prefix_cache) as forward:
                while states:
                    inputs = {}
                    for index, state in states.items():
                        if (embeddings := state.get_next_input()) is not None:
                            inputs[index] = embeddings
                    for index in states:
                        for decoded in grammars[index].objects[yielded_counts[index] :]:
                            yielded_counts[index] += 1
                            yield index, decoded
                    raise_if_cancelled()
                    states = {index: states[index] for index in inputs}
                    hidden_states = forward(inputs) if inputs else {}
                    for index, hidden in hidden_states.items():
                        states[index].add_output(hidden)
        except CacheFullError:  # a smaller batch resumes from the tokens decoded so far
            if len(batch) == 1:
                raise
            batch_size = len(batch) // 2
