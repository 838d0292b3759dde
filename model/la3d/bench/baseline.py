"""The baseline for `edge`: the same decoder weights, run by `transformers.generate`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LogitsProcessor, LogitsProcessorList

from la3d.decoding.generation import FORCED_TOKEN_PROBS, OutputHead, select_token
from la3d.models.base import Model, Prompt
from la3d.runtime.cuda_graphs import disable_cuda_graphs
from la3d.sequence.formats.compact import END, NO_OBJECT, VOCABULARY_SIZE
from la3d.sequence.grammar import Grammar


class _GrammarLogitsProcessor(LogitsProcessor):
    """Enforces the grammar. Like `decode_sequences`, it skips the head for forced tokens."""

    def __init__(self, head: OutputHead, grammar: Grammar) -> None:
        self._head = head
        self._grammar = grammar

    def __call__(self, input_ids: Any, scores: Tensor) -> Any:
        # `scores` holds the hidden state, since the model's `lm_head` is the identity.
        allowed_tokens = self._grammar.allowed
        token = allowed_tokens[0]
        probabilities = FORCED_TOKEN_PROBS
        if len(allowed_tokens) > 1:
            logits = self._head(scores[0], allowed_tokens)
            token, probabilities = select_token(logits, allowed_tokens)
        self._grammar.accept(token, probabilities)
        masked_scores = scores.new_full((1, VOCABULARY_SIZE), -torch.inf)
        masked_scores[0, token] = 0
        return masked_scores


class BaselineDecoder:
    """Decodes one prompt at a time with `transformers.generate`."""

    def __init__(self, model: Model) -> None:
        self._head = model.compute_logits
        self._format = model.format
        decoder = model.language_model
        self._hf_model: Any = AutoModelForCausalLM.from_config(decoder.config).eval()
        self._hf_model.model = decoder
        self._hf_model.lm_head = nn.Identity()

    @torch.inference_mode()
    @disable_cuda_graphs()
    def generate_tokens(self, prompt: Prompt) -> list[int]:
        """Return the tokens that greedy decoding generates for `prompt`."""
        embedding_table = prompt.prefix.token_embeddings[list(range(VOCABULARY_SIZE))]
        self._hf_model.model.embed_tokens.weight.data = embedding_table
        embeddings = prompt.prefix.embeddings[None]
        grammar = Grammar(prompt.constraints, self._format)
        output_ids = self._hf_model.generate(
            inputs_embeds=embeddings,
            attention_mask=embeddings.new_ones(embeddings.shape[:2], dtype=torch.long),
            logits_processor=LogitsProcessorList([_GrammarLogitsProcessor(self._head, grammar)]),
            do_sample=False,
            max_length=self._hf_model.config.max_position_embeddings + 1,
            eos_token_id=[END, NO_OBJECT],
            pad_token_id=END,
        )
        return list(output_ids[0].tolist())
