"""The `Model` implementation for VLMs, whether or not `la3d train` has trained them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

from la3d.core.frame import Frame
from la3d.core.query import Query
from la3d.decoding.backend import HfTransformer, PrefixCache, Transformer, get_cache_argument_name
from la3d.decoding.generation import Prefix
from la3d.decoding.layer import use_fastest_attention
from la3d.decoding.quantization import QUANTIZED_PROJECTIONS, Projection, select_precision
from la3d.decoding.transformer import CachedTransformer
from la3d.errors import InputError, InvalidQueryError
from la3d.models.base import WARM_UP_IMAGE_SHAPES, ParsedPhrase, Prompt, PromptTarget
from la3d.models.vlm.network import Vlm
from la3d.models.vlm.prompts import UNNAMED_LABEL, PromptBuilder, QwenPromptBuilder, TextPrompt
from la3d.runtime.devices import get_dtype_name, supports_compilation
from la3d.sequence.formats.base import BoxEstimate
from la3d.sequence.formats.compact import get_image_scale
from la3d.sequence.grammar import MAX_OBJECTS, DecodingConstraints
from la3d.sequence.teacher_forcing import TargetSequence
from la3d.utils.arrays import Array

MAX_CONTEXT_TOKENS = 16384
UNMODELED_LOG_DEPTH_STD = 0.3  # not calibrated on any data
# The numbers of the object that takes the most tokens, after each format has clamped them.
LONGEST_NUMBERS = 1e3 * np.array([1, 1, 1, 1, -1, -1, 1, 1, 1, 1, -1, -1, -1])


@dataclass(frozen=True, eq=False)
class _TokenEmbeddings:
    vlm: Vlm
    added_embeddings: Tensor

    def __getitem__(self, tokens: list[int] | Tensor) -> Tensor:
        indices = torch.as_tensor(tokens, dtype=torch.long, device=self.added_embeddings.device)
        return self.vlm.embed_tokens(indices, self.added_embeddings)


class VlmModel:
    """Runs a `Vlm` for inference. `Model` documents the methods."""

    is_depth_conditioned = False

    def __init__(self, vlm: Vlm, device: torch.device, precision: str = "full") -> None:
        """Move `vlm` to `device` and convert it to `precision`, in place.

        Raises:
            InputError: The language model does not support `precision`.
        """
        self._vlm = vlm.eval().requires_grad_(False)
        self.device = device
        self.format = vlm.format
        self.language_model = vlm.hf_model.get_decoder()
        self.precision = get_dtype_name(vlm.hf_model.dtype)
        max_positions = self.language_model.config.max_position_embeddings
        self._context_length = min(max_positions, MAX_CONTEXT_TOKENS)
        self.transformer = self._create_transformer(precision)
        builder_class = PromptBuilder if vlm.layout else QwenPromptBuilder
        self._prompt_builder = builder_class(vlm.chat.encode)
        added_embeddings, self._added_output_weight = vlm.added()
        self._token_embeddings = _TokenEmbeddings(vlm, added_embeddings)
        self._base_output_weight = vlm.hf_model.get_output_embeddings().weight
        if supports_compilation(device):
            for module in vlm.modules():
                if isinstance(module, SiglipEncoderLayer):
                    module.compile()
        if not (vlm.layout or vlm.hf_model.config.model_type.startswith("qwen3")):
            logging.getLogger("la3d").warning(
                "this VLM is not in the Qwen3-VL family and was not trained by `la3d train`, so "
                "its boxes may be meaningless"
            )

    def warm_up(self) -> None:
        self.transformer.warm_up()
        if self.device.type == "cuda":
            for height, width in WARM_UP_IMAGE_SHAPES:
                self.encode_image(np.zeros((height, width, 3), np.uint8))

    def compute_log_depth_variance(self, estimate: BoxEstimate) -> float:
        return estimate.log_depth_variance + UNMODELED_LOG_DEPTH_STD**2

    def compute_logits(self, hidden: Tensor, allowed: Sequence[int]) -> Tensor:
        offset = self._vlm.first_added_token
        if isinstance(allowed, range):  # the tokens of one number, which are all added tokens
            weight = self._added_output_weight[allowed.start - offset : allowed.stop - offset]
            return weight @ hidden.float()
        # `allowed` is sorted, so the added tokens come last.
        base_rows = self._base_output_weight[[token for token in allowed if token < offset]]
        added_indices = [token - offset for token in allowed if token >= offset]
        added_rows = self._added_output_weight[added_indices]
        return torch.cat([base_rows.float(), added_rows]) @ hidden.float()

    def encode_image(self, image: Array) -> PrefixCache:
        # The `transformers` model runs the prefill, since each architecture merges images its way.
        prefix, inputs = self._vlm.chat.preprocess_images([image], self.device)
        inputs |= {key: types[None] for key, types in prefix.token_types.items()}
        inputs = {key: value.to(self.device) for key, value in inputs.items()}
        tokens = torch.tensor(prefix.tokens, device=self.device)
        sample_positions = torch.arange(len(tokens)).to(tokens)
        positions = self._vlm.compute_positions(tokens, sample_positions, inputs)
        next_position = int(positions.flatten()[-1]) + 1
        with use_fastest_attention(self.device):
            output = self._vlm.hf_model.model(
                input_ids=tokens[None], position_ids=positions, use_cache=True, **inputs
            )
        return PrefixCache(output[get_cache_argument_name()], len(tokens), next_position)

    def parse_phrase(self, phrase: str) -> ParsedPhrase:
        return ParsedPhrase(
            text=phrase, interpretation=f"whatever the model takes '{phrase}' to mean"
        )

    def build_prompts(
        self,
        features: PrefixCache,
        frame: Frame,
        query: Query,
        phrases: Sequence[ParsedPhrase],
        threshold: float,
    ) -> Iterator[Prompt]:
        builder = self._prompt_builder
        image_scale = get_image_scale(frame.camera)
        for index, phrase in enumerate(query.phrases):
            if phrase not in query.phrases[:index]:
                text_prompt = builder.build_phrase_prompt(phrase)
                yield self._create_prompt(features, text_prompt, [phrase], index)
        for index, click in enumerate(query.clicks, len(query.phrases)):
            text_prompt = builder.build_click_prompt(click / image_scale[:2])
            yield self._create_prompt(features, text_prompt, [""], index)
        first_box_index = len(query.phrases) + len(query.clicks)
        for start in range(0, len(query.boxes), builder.max_boxes):
            batch = query.boxes[start : start + builder.max_boxes]
            boxes = np.array([box_prompt.box for box_prompt in batch])
            names = [box_prompt.name for box_prompt in batch]
            text_prompt = builder.build_box_prompt(boxes / image_scale, names)
            yield self._create_prompt(features, text_prompt, names, first_box_index + start)

    def _create_transformer(self, precision: str) -> Transformer:
        """Move the weights to the device, and update `self.precision` if they are quantized."""
        decoder = self.language_model
        if not CachedTransformer.supports_model(decoder):
            if precision in QUANTIZED_PROJECTIONS:
                raise InputError(
                    f"precision {precision} needs a Llama or Qwen language model, and this "
                    f"{decoder.config.model_type} model is not supported"
                )
            self._vlm.to(self.device)
            return HfTransformer(decoder)
        if precision == "auto":
            precision = select_precision(self._vlm.hf_model, self.device)
        if precision in QUANTIZED_PROJECTIONS:
            self.precision = precision
        # The layers may fit the device only when quantized, so CachedTransformer moves them.
        layers = decoder.layers
        decoder.layers = None
        self._vlm.to(self.device)
        decoder.layers = layers
        return CachedTransformer(
            decoder,
            self._context_length,
            QUANTIZED_PROJECTIONS.get(precision, Projection),
            compile_layers=supports_compilation(self.device),
        )

    def _create_prompt(
        self,
        prefix_cache: PrefixCache,
        text_prompt: TextPrompt,
        labels: list[str],
        first_prompt_index: int,
    ) -> Prompt:
        text, constraints = text_prompt
        chat = self._vlm.chat
        tokens = [*chat.encode(text), *chat.generation_prompt]
        prompt_length = prefix_cache.length + len(tokens) + sum(map(len, constraints.names))
        free_token_count = self._context_length - prompt_length
        max_objects = free_token_count // self._count_max_object_tokens(constraints)
        if max_objects < len(labels):
            raise InvalidQueryError(
                f"the query overflows the model's context of {self._context_length} tokens"
            )
        targets = [
            PromptTarget(label=label or UNNAMED_LABEL, confidence=1, prompt_index=index)
            for index, label in enumerate(labels, first_prompt_index)
        ]
        prefix = Prefix(self._token_embeddings[tokens], self._token_embeddings, prefix_cache)
        constraints = replace(constraints, max_objects=min(max_objects, MAX_OBJECTS))
        return Prompt(prefix, constraints, targets)

    def _count_max_object_tokens(self, constraints: DecodingConstraints) -> int:
        click_constraints = DecodingConstraints(click=np.ones(2), label=constraints.label)
        return len(TargetSequence(click_constraints, self.format, [LONGEST_NUMBERS]).tokens)
