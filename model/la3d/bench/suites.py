"""Selects the rows that `la3d bench` times."""

import math
from collections.abc import Iterator

import torch

from la3d.bench.edge import EdgeBenchmark
from la3d.bench.timing import BenchmarkRow, Comparison, time_side_by_side
from la3d.bench.vlm import VlmBenchmark
from la3d.errors import InputError
from la3d.models.loading import is_edge_checkpoint, resolve_model_directory
from la3d.runtime.devices import has_fp8, has_int4, resolve_device

DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

Suite = list[BenchmarkRow]
"""Rows that share a pair of worker processes, and so their loaded models."""


def _create_edge_suites(model_name: str | None, device: torch.device) -> list[Suite]:
    benchmark = EdgeBenchmark(model_name, device)
    return [benchmark.create_query_rows(), benchmark.create_decoding_rows()]


def _create_vlm_suites(model_name: str, device: torch.device) -> list[Suite]:
    benchmark = VlmBenchmark(model_name, device)
    return [
        [benchmark.create_row("vlm_decode", "paper", includes_image=False)],
        [
            benchmark.create_row("vlm_query", "compact"),
            benchmark.create_row("vlm_10_phrases", "compact", phrase_count=10),
        ],
    ]


def _create_paper_suites(device: torch.device) -> list[Suite]:
    precisions = {"paper_gpu": "auto"}
    if has_fp8(device):
        precisions["paper_gpu_fp8"] = "fp8"
    if has_int4(device):
        precisions["paper_gpu_int4"] = "int4"
    return [
        [VlmBenchmark(None, device, precision).create_row(row_name, "compact")]
        for row_name, precision in precisions.items()
    ]


def run_comparisons(
    model_name: str | None, device_name: str, row_prefixes: list[str], query_count: int
) -> Iterator[Comparison]:
    """Time each selected row, and yield its comparison.

    Args:
        model_name: As for `Detector.load`, or None for the GPU rows with random weights.
        device_name: `auto`, `cpu`, `cuda` or `cuda:N`.
        row_prefixes: Selects rows by the start of their names. Empty selects all.
        query_count: Timed queries for each row. VLM rows run a third as many.

    Raises:
        InputError: No row matches, or `model_name` is None and the device is not a GPU.
    """
    device = resolve_device(device_name)
    if model_name is None:
        if device.type != "cuda":
            raise InputError(f"--random-weights requires a GPU, but the device is {device}")
        edge_suites = _create_edge_suites(None, device)
        vlm_suites = _create_paper_suites(device)
    elif is_edge_checkpoint(resolve_model_directory(model_name)):
        edge_suites = _create_edge_suites(model_name, device)
        vlm_suites = _create_vlm_suites(DEFAULT_VLM, device)
    else:
        edge_suites = []
        vlm_suites = _create_vlm_suites(model_name, device)
    row_names = [row.name for suite in edge_suites + vlm_suites for row in suite]
    prefixes = tuple(row_prefixes or [""])
    if not any(name.startswith(prefixes) for name in row_names):
        raise InputError(
            f"no row name starts with {' or '.join(row_prefixes)}; the rows: {', '.join(row_names)}"
        )
    for suites, count in ((edge_suites, query_count), (vlm_suites, math.ceil(query_count / 3))):
        for suite in suites:
            selected_rows = [row for row in suite if row.name.startswith(prefixes)]
            yield from time_side_by_side(selected_rows, count)
