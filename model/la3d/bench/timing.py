"""Times an optimized and a baseline implementation, each in its own process."""

import multiprocessing
import resource
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import wraps
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from la3d.models.edge.encoders.detr import DetrProposalGenerator
from la3d.models.edge.encoders.dinov2 import DinoEncoder
from la3d.models.edge.encoders.siglip import SiglipEncoder
from la3d.models.vlm.model import VlmModel

WARM_UP_QUERY_COUNT = 2
# These are references instead of names, so that the type checker detects a renamed method.
STAGE_METHODS: dict[str, tuple[type, list[Callable[..., Any]]]] = {
    "DETR": (DetrProposalGenerator, [DetrProposalGenerator.__call__]),
    "DINOv2": (DinoEncoder, [DinoEncoder.encode_regions, DinoEncoder.encode_patches]),
    "SigLIP": (
        SiglipEncoder,
        [
            SiglipEncoder.encode_text,
            SiglipEncoder.encode_crops,
            SiglipEncoder.encode_patches,
            SiglipEncoder.pool_patches,
        ],
    ),
    "picture": (VlmModel, [VlmModel.encode_image]),
}
"""The class and the timed methods of each stage. The stage names are keys of `--json`."""
REMAINDER_STAGE = "rest"

Workload = Callable[[], object]
"""The timed function. It returns values on the host, which synchronizes the device."""
WorkloadFactory = Callable[[int], Workload]
"""Prepares the query of a given index, and is not timed."""

_stage_durations_s: dict[str, float] = defaultdict(float)


class Measurement(NamedTuple):
    """One run of a workload."""

    result: object
    stage_durations_s: dict[str, float]
    peak_megabytes: float


@dataclass(frozen=True, kw_only=True)
class BenchmarkRow:
    """Two implementations of one workload. Both must be picklable."""

    name: str
    optimized: WorkloadFactory
    baseline: WorkloadFactory
    requires_equal_results: bool = False


@dataclass(frozen=True, kw_only=True)
class TimingStatistics:
    """One implementation's times, in milliseconds per query."""

    median: float
    p95: float
    stages: dict[str, float]
    """The mean time of each stage. REMAINDER_STAGE is mostly decoding."""
    peak_megabytes: float
    """The peak memory on the device, since the worker process started."""

    def __str__(self) -> str:
        stages = ", ".join(f"{name} {time_ms:.1f}" for name, time_ms in self.stages.items())
        return f"{self.median:8.1f} ms (p95 {self.p95:.1f}; {stages}), {self.peak_megabytes:.0f} MB"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of one row. The field names are keys of `--json`."""

    name: str
    ratio: float
    """The baseline's median time divided by the optimized one's."""
    ours: TimingStatistics
    baseline: TimingStatistics
    agreement: float
    """The fraction of queries with equal tokens or, for complete queries, equal box counts."""
    failed: bool

    def __str__(self) -> str:
        title = f"{self.name}: {self.ratio:.1f}x, and {self.agreement:.0%} of results agree"
        return f"{title}\n  optimized {self.ours}\n  baseline  {self.baseline}"


def _add_timer(stage: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_with_timer(*arguments: Any, **keywords: Any) -> Any:
        start_s = perf_counter()
        result = method(*arguments, **keywords)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        _stage_durations_s[stage] += perf_counter() - start_s
        return result

    return call_with_timer


def _install_stage_timers() -> None:
    for stage, (owner_class, methods) in STAGE_METHODS.items():
        for method in methods:
            setattr(owner_class, method.__name__, _add_timer(stage, method))


@torch.inference_mode()
def _measure_query(prepare_workload: WorkloadFactory, query_index: int) -> Measurement:
    run_workload = prepare_workload(query_index)
    _stage_durations_s.clear()
    start_s = perf_counter()
    result = run_workload()
    remainder_s = perf_counter() - start_s - sum(_stage_durations_s.values())
    if torch.cuda.is_initialized():
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Measurement(
        result, {**_stage_durations_s, REMAINDER_STAGE: remainder_s}, peak_bytes / 1e6
    )


def _compute_statistics(measurements: list[Measurement]) -> TimingStatistics:
    queries = [measurement.stage_durations_s for measurement in measurements]
    totals_ms = [1000 * sum(durations_s.values()) for durations_s in queries]
    median_ms, p95_ms = np.percentile(totals_ms, (50, 95)).tolist()
    stage_means_ms = {
        stage: 1000 * float(np.mean([durations_s.get(stage, 0) for durations_s in queries]))
        for stage in (*STAGE_METHODS, REMAINDER_STAGE)
        if any(stage in durations_s for durations_s in queries)
    }
    return TimingStatistics(
        median=median_ms,
        p95=p95_ms,
        stages=stage_means_ms,
        peak_megabytes=measurements[-1].peak_megabytes,
    )


def compare_measurements(
    row: BenchmarkRow, optimized: list[Measurement], baseline: list[Measurement]
) -> Comparison:
    """Summarize a row. The first WARM_UP_QUERY_COUNT queries count only toward the agreement."""
    pairs = zip(optimized, baseline, strict=True)
    agreement = float(np.mean([first.result == second.result for first, second in pairs]))
    optimized_statistics = _compute_statistics(optimized[WARM_UP_QUERY_COUNT:])
    baseline_statistics = _compute_statistics(baseline[WARM_UP_QUERY_COUNT:])
    return Comparison(
        name=row.name,
        ratio=baseline_statistics.median / optimized_statistics.median,
        ours=optimized_statistics,
        baseline=baseline_statistics,
        agreement=agreement,
        failed=row.requires_equal_results and agreement < 1,
    )


def time_side_by_side(rows: list[BenchmarkRow], query_count: int) -> Iterator[Comparison]:
    """Time `query_count` queries of each row, alternating so that load affects both sides."""
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context, _install_stage_timers) as optimized_worker,
        ProcessPoolExecutor(1, context, _install_stage_timers) as baseline_worker,
    ):
        for row in rows:
            optimized = []
            baseline = []
            for index in range(WARM_UP_QUERY_COUNT + query_count):
                optimized.append(
                    optimized_worker.submit(_measure_query, row.optimized, index).result()
                )
                baseline.append(
                    baseline_worker.submit(_measure_query, row.baseline, index).result()
                )
            yield compare_measurements(row, optimized, baseline)
