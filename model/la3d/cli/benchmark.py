"""The command `la3d bench`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from la3d.cli.options import DeviceOption, JsonOption, ModelOption, split_words


def run_benchmark(
    queries: Annotated[
        int, Option(min=1, help="Timed queries for each row. VLM rows run a third as many.")
    ] = 15,
    only: Annotated[str, Option(help="Comma-separated prefixes of the row names to run.")] = "",
    random_weights: Annotated[
        bool,
        Option("--random-weights", help="Run the GPU rows without downloads. Requires 48 GB."),
    ] = False,
    as_json: JsonOption = False,
    model: ModelOption = "edge",
    device: DeviceOption = "auto",
) -> None:
    """Time inference against a `transformers` baseline. Fails if their outputs differ."""
    from la3d.bench.suites import run_comparisons

    model_name = None if random_weights else model
    comparisons = []
    for comparison in run_comparisons(model_name, device, split_words(only), queries):
        comparisons.append(comparison)
        if not as_json:
            print(comparison, flush=True)
    if as_json:
        print(json.dumps([asdict(comparison) for comparison in comparisons]))
    raise Exit(int(any(comparison.failed for comparison in comparisons)))
