"""The benchmark rows for `edge`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from la3d.bench.baseline import BaselineDecoder
from la3d.bench.inputs import (
    BenchmarkImage,
    create_benchmark_image,
    create_random_prompts,
    decode_tokens,
)
from la3d.bench.random_models import INJECTED_CLASS, create_random_edge_model
from la3d.bench.timing import BenchmarkRow, Workload
from la3d.core.frame import Frame
from la3d.core.query import DEFAULT_THRESHOLD, Query
from la3d.detector import Detector
from la3d.models.loading import load_model
from la3d.runtime.cuda_graphs import disable_cuda_graphs
from la3d.sequence.formats.compact import MAX_PROPOSALS

OBJECT_COUNTS = (1, 8, 50)
EXTRA_PHRASES = ("chair", "table", "laptop", "bowl", "book", "ladder", "lamp")
UHD_SIZE_PX = (3840, 2160)
QUERY_FACTORIES: dict[str, Callable[[BenchmarkImage], Query]] = {
    "cold": lambda sample: Query(phrases=sample.phrases[:1]),
    "repeat": lambda sample: Query(phrases=sample.phrases[1:2]),
    "open": lambda sample: Query(phrases=sample.phrases[2:]),
    "10_phrases": lambda sample: Query(phrases=[*sample.phrases, *EXTRA_PHRASES]),
    "click": lambda sample: Query(clicks=[(320, 240)]),
    "4k": lambda sample: Query(phrases=sample.phrases[:1]),
    "gpu": lambda sample: Query(phrases=[INJECTED_CLASS]),
}


def _create_sample(query_type: str, query_index: int) -> BenchmarkImage:
    if query_type == "4k":
        return create_benchmark_image(query_index, *UHD_SIZE_PX)
    return create_benchmark_image(query_index)


@dataclass(frozen=True)
class EdgeBenchmark:
    """Creates rows. It is pickled to the worker processes, which load and cache the models."""

    model_name: str | None
    """None for random weights."""
    device: torch.device

    def create_query_rows(self) -> list[BenchmarkRow]:
        """Return the rows that time a complete query, from the image to the detections."""
        has_random_weights = self.model_name is None
        return [
            BenchmarkRow(
                name=f"edge_{query_type}",
                optimized=partial(self._prepare_optimized_query, query_type),
                baseline=partial(self._prepare_baseline_query, query_type),
            )
            for query_type in QUERY_FACTORIES
            if (query_type == "gpu") == has_random_weights
        ]

    def create_decoding_rows(self) -> list[BenchmarkRow]:
        """Return the rows that time only the decoder."""
        return [
            BenchmarkRow(
                name=f"decode_{object_count}",
                optimized=partial(self._prepare_decoding, object_count, is_baseline=False),
                baseline=partial(self._prepare_decoding, object_count, is_baseline=True),
                requires_equal_results=True,
            )
            for object_count in OBJECT_COUNTS
        ]

    def _prepare_optimized_query(self, query_type: str, query_index: int) -> Workload:
        detector = _load_detector(self, "auto")
        sample = _create_sample(query_type, query_index)
        # Set the detector's feature cache: only `repeat` finds its own image there.
        previous = sample if query_type == "repeat" else create_benchmark_image(query_index + 1)
        detector.detect(previous.image, previous.camera, QUERY_FACTORIES["cold"](previous))

        def run_query() -> int:
            query = QUERY_FACTORIES[query_type](sample)
            return len(detector.detect(sample.image, sample.camera, query))

        return run_query

    def _prepare_baseline_query(self, query_type: str, query_index: int) -> Workload:
        """The baseline runs in full precision, and caches no image features."""
        model = _load_detector(self, "full").model
        decoder = _load_baseline_decoder(self, "full")
        sample = _create_sample(query_type, query_index)

        @disable_cuda_graphs()
        def run_query() -> int:
            frame = Frame.from_image(sample.image, sample.camera, None)
            query = QUERY_FACTORIES[query_type](sample)
            phrases = [model.parse_phrase(phrase) for phrase in query.phrases]
            features = model.encode_image(sample.image)
            prompts = model.build_prompts(features, frame, query, phrases, DEFAULT_THRESHOLD)
            # Each object starts with the token of its proposal.
            return sum(
                token < MAX_PROPOSALS
                for prompt in prompts
                for token in decoder.generate_tokens(prompt)
            )

        return run_query

    def _prepare_decoding(self, object_count: int, query_index: int, is_baseline: bool) -> Workload:
        model = _load_detector(self, "auto").model
        decoder = _load_baseline_decoder(self, "auto")
        rng = np.random.default_rng([object_count, query_index])
        prompts = create_random_prompts(model, object_count, rng)
        if is_baseline:
            return lambda: [decoder.generate_tokens(prompt) for prompt in prompts]
        return lambda: decode_tokens(model, prompts)


@cache
def _load_detector(benchmark: EdgeBenchmark, precision: str) -> Detector:
    if benchmark.model_name:
        detector = Detector(load_model(benchmark.model_name, benchmark.device, precision))
    else:
        detector = Detector(create_random_edge_model(benchmark.device))
    detector.warm_up()
    return detector


@cache
def _load_baseline_decoder(benchmark: EdgeBenchmark, precision: str) -> BaselineDecoder:
    return BaselineDecoder(_load_detector(benchmark, precision).model)
