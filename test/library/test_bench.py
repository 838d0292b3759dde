"""`la3d bench`: both sides do the work that a row names, and a difference is reported."""

import json

import pytest
import torch

from la3d.bench import vlm
from la3d.bench.timing import WARM_UP_QUERY_COUNT, BenchmarkRow, Measurement, compare_measurements
from la3d.runtime.devices import CPU
from la3d.sequence.layout import Layout
from support.builders import run_cli
from support.tiny_models import create_tiny_vlm


@pytest.fixture
def vlm_benchmark(monkeypatch):
    monkeypatch.setattr(
        vlm, "_load_network", lambda _, name: create_tiny_vlm("paper", Layout(format=name))
    )
    return vlm.VlmBenchmark("tiny", CPU)


def create_measurements(results, durations_s):
    """The warm-up queries take 9 s each."""
    durations_s = [9.0] * WARM_UP_QUERY_COUNT + durations_s
    pairs = zip([0] * WARM_UP_QUERY_COUNT + results, durations_s, strict=True)
    return [Measurement(result, {"rest": duration_s}, 100.0) for result, duration_s in pairs]


def test_cli_reports_a_repeated_query(capsys):
    assert (
        run_cli("bench", "--queries", 1, "--json", "--only", "edge_repeat", "--device", "cpu") == 0
    )
    [row] = json.loads(capsys.readouterr().out)
    assert row["name"] == "edge_repeat"
    assert row["ratio"] == pytest.approx(row["baseline"]["median"] / row["ours"]["median"])
    # Only the baseline encodes the image again.
    assert "DETR" in row["baseline"]["stages"] and "DETR" not in row["ours"]["stages"]


@pytest.mark.parametrize(
    ("requires_equality", "last_result", "expected_status"),
    [(True, 3, 0), (True, 4, 1), (False, 4, 0)],
)
def test_cli_fails_only_if_results_that_must_be_equal_differ(
    requires_equality, last_result, expected_status, monkeypatch, capsys
):
    comparison = compare_measurements(
        BenchmarkRow(
            name="row", optimized=None, baseline=None, requires_equal_results=requires_equality
        ),
        create_measurements([1, 2, 3], [0.01, 0.02, 0.09]),
        create_measurements([1, 2, last_result], [0.05, 0.06, 0.07]),
    )
    monkeypatch.setattr("la3d.bench.suites.run_comparisons", lambda *_: [comparison])
    assert run_cli("bench", "--json") == expected_status
    [row] = json.loads(capsys.readouterr().out)
    assert (row["ours"]["median"], row["ratio"]) == pytest.approx((20, 3))
    assert row["agreement"] == pytest.approx(1 if last_result == 3 else 0.8)


@pytest.mark.parametrize(
    ("format_name", "options", "expected_count"),
    [
        ("paper", {"includes_image": False}, 5),
        ("compact", {}, 5),
        ("compact", {"phrase_count": 10}, 10),
    ],
)
@torch.inference_mode()
def test_both_sides_of_a_vlm_row_decode_every_box(
    vlm_benchmark, format_name, options, expected_count
):
    row = vlm_benchmark.create_row("row", format_name, **options)
    assert row.requires_equal_results
    assert row.optimized(0)() == row.baseline(0)() == expected_count


@torch.inference_mode()
def test_vlm_baseline_counts_boxes_in_the_generated_text(vlm_benchmark, monkeypatch):
    monkeypatch.setattr(vlm, "FORCING_BIAS", 0)  # random weights then generate no valid box
    assert vlm_benchmark.create_row("row", "paper").baseline(0)() == 0
