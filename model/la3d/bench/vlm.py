"""The benchmark rows for VLMs. Untrained weights are forced to decode scripted boxes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from la3d.bench.inputs import BenchmarkImage, create_benchmark_image
from la3d.bench.random_models import create_random_paper_model
from la3d.bench.timing import BenchmarkRow, Workload
from la3d.core.query import Query
from la3d.decoding.backend import get_cache_argument_name
from la3d.detector import Detector
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.rotations import rotation_about_axis
from la3d.models.loading import resolve_model_directory
from la3d.models.vlm.chat_template import get_tiling_options
from la3d.models.vlm.checkpoint import load_hf_model
from la3d.models.vlm.model import VlmModel
from la3d.models.vlm.network import Vlm
from la3d.runtime.devices import get_inference_dtype
from la3d.sequence.formats.base import SequenceFormat
from la3d.sequence.grammar import DecodingConstraints, Grammar
from la3d.sequence.layout import Layout
from la3d.sequence.teacher_forcing import TargetSequence

TWELVE_TILE_SIZE_PX = (1792, 1344)
PHRASES = ("chair", "table", "cup", "door", "lamp", "bin", "person", "book", "plant", "box")
PAPER_BOX_PATTERN = re.compile(r"\[\d+(?:,\d+){3}\]\[-?\d+\.\d\d(?:,-?\d+\.\d\d){8}\]")
FORCING_BIAS = 1000  # added to the logit of the scripted token


def _create_target_tokens(
    sequence_format: SequenceFormat, box_count: int, sample: BenchmarkImage
) -> list[int]:
    """Return the sequence for `box_count` random boxes, which the image seeds."""
    rng = np.random.default_rng(sample.image[0, 0])
    camera = sample.camera
    boxes = []
    for ray_x in np.linspace(-0.3, 0.3, box_count):
        center = np.array([ray_x, rng.uniform(-0.1, 0.2), 1]) * rng.uniform(3, 9)
        box = Box3D(center, rng.uniform(0.3, 1, 3), rotation_about_axis(1, rng.uniform(-3, 3)))
        boxes.append((camera.clip_boxes(camera.project_box(box)), box))
    return TargetSequence.from_boxes(DecodingConstraints(), sequence_format, boxes, camera).tokens


def _select_unforced_tokens(tokens: list[int], sequence_format: SequenceFormat) -> Iterator[int]:
    """Yield the tokens for which the grammar allows an alternative."""
    grammar = Grammar(DecodingConstraints(), sequence_format)
    for token in tokens:
        if len(grammar.allowed) > 1:
            yield token
        grammar.accept(token, np.equal(grammar.allowed, token).astype(float))


class _ScriptedVlmModel(VlmModel):
    """Computes its logits as usual, and then biases them toward the next of `scripted_tokens`."""

    scripted_tokens: Iterator[int]

    def compute_logits(self, hidden: Tensor, allowed: Sequence[int]) -> Tensor:
        logits = super().compute_logits(hidden, allowed)
        logits[allowed.index(next(self.scripted_tokens))] += FORCING_BIAS
        return logits


class _ScriptedLogitsProcessor(LogitsProcessor):
    """Makes `generate` emit `tokens`, as _ScriptedVlmModel does for `decode_sequences`."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = iter(tokens)

    def __call__(self, input_ids: Any, scores: Tensor) -> Any:
        scores[0, next(self._tokens)] += FORCING_BIAS
        return scores


@dataclass(frozen=True)
class VlmBenchmark:
    """Creates rows. It is pickled to the worker processes, which load and cache the models."""

    model_name: str | None
    """None for the paper's model, with random weights."""
    device: torch.device
    precision: str = "auto"

    def create_row(
        self, row_name: str, format_name: str, *, includes_image: bool = True, phrase_count: int = 1
    ) -> BenchmarkRow:
        """Return a row whose results are box counts.

        Args:
            row_name: The name in the output.
            format_name: The optimized side's sequence format. The baseline's is `paper`.
            includes_image: Whether encoding the image is part of the timed work.
            phrase_count: The number of phrases in each query, at most 10.
        """
        return BenchmarkRow(
            name=row_name,
            optimized=partial(self._prepare_optimized, format_name, includes_image, phrase_count),
            baseline=partial(self._prepare_baseline, includes_image, phrase_count),
            requires_equal_results=True,
        )

    def _create_sample(self, query_index: int) -> BenchmarkImage:
        if self.model_name:
            return create_benchmark_image(query_index)
        return create_benchmark_image(query_index, *TWELVE_TILE_SIZE_PX)

    def _get_boxes_per_phrase(self, phrase_count: int) -> int:
        if phrase_count > 1:
            return 1
        return 5 if self.model_name else 3

    def _prepare_optimized(
        self, format_name: str, includes_image: bool, phrase_count: int, query_index: int
    ) -> Workload:
        sample = self._create_sample(query_index)
        model = _load_optimized_model(self, format_name)
        detector = Detector(model)
        box_count = self._get_boxes_per_phrase(phrase_count)
        target_tokens = _create_target_tokens(model.format, box_count, sample)
        unforced_tokens = list(_select_unforced_tokens(target_tokens, model.format))

        def run_query(phrases: Sequence[str]) -> int:
            # The sequences of a batch request their logits in round-robin order.
            model.scripted_tokens = iter(np.repeat(unforced_tokens, len(phrases)).tolist())
            return len(detector.detect(sample.image, sample.camera, Query(phrases=phrases)))

        if not includes_image:
            run_query(PHRASES[:1])  # fills the detector's feature cache
        return partial(run_query, PHRASES[:phrase_count])

    def _prepare_baseline(
        self, includes_image: bool, phrase_count: int, query_index: int
    ) -> Workload:
        """The baseline puts all phrases in one prompt, so that it encodes the image only once."""
        sample = self._create_sample(query_index)
        vlm = _load_baseline_model(self)
        processor = vlm.chat.processor
        eos_token = processor.tokenizer.eos_token_id  # the original vocabulary has no END token
        box_count = self._get_boxes_per_phrase(phrase_count) * phrase_count
        target_tokens = [*_create_target_tokens(vlm.format, box_count, sample)[:-1], eos_token]
        prompt = f"Locate in 3D: {', '.join(PHRASES[:phrase_count])}"
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}

        def prefill_prompt() -> dict[str, Tensor]:
            camera = sample.camera
            inputs = processor(
                text=[processor.apply_chat_template([turn], add_generation_prompt=True)],
                images=[Image.fromarray(sample.image)],
                return_tensors="pt",
                device=self.device,
                **get_tiling_options(processor.image_processor, camera.width, camera.height),
            ).to(self.device, vlm.hf_model.dtype)
            input_ids = inputs.pop("input_ids")
            mask = inputs.pop("attention_mask")
            outputs = vlm.hf_model.model(input_ids=input_ids[:, :-1], use_cache=True, **inputs)
            cache_name = get_cache_argument_name()
            return {"input_ids": input_ids, "attention_mask": mask, cache_name: outputs[cache_name]}

        prefilled_inputs = None if includes_image else prefill_prompt()

        def run_query() -> int:
            inputs = prefilled_inputs or prefill_prompt()
            output_ids = vlm.hf_model.generate(
                **inputs,
                logits_processor=LogitsProcessorList([_ScriptedLogitsProcessor(target_tokens)]),
                do_sample=False,
                max_new_tokens=len(target_tokens),
                eos_token_id=eos_token,
                pad_token_id=eos_token,
            )
            prompt_length = inputs["input_ids"].shape[1]
            text = processor.tokenizer.decode(output_ids[0, prompt_length:].tolist())
            return len(PAPER_BOX_PATTERN.findall(text))

        return run_query


def _load_network(benchmark: VlmBenchmark, format_name: str) -> Vlm:
    layout = Layout(format=format_name)
    if benchmark.model_name is None:
        return create_random_paper_model(benchmark.device, layout)
    model_directory = resolve_model_directory(benchmark.model_name)
    hf_model, processor = load_hf_model(model_directory, get_inference_dtype(benchmark.device))
    return Vlm(hf_model, processor, layout)


@cache
def _load_optimized_model(benchmark: VlmBenchmark, format_name: str) -> _ScriptedVlmModel:
    network = _load_network(benchmark, format_name)
    return _ScriptedVlmModel(network, benchmark.device, benchmark.precision)


@cache
def _load_baseline_model(benchmark: VlmBenchmark) -> Vlm:
    return _load_network(benchmark, "paper").to(benchmark.device).eval()
