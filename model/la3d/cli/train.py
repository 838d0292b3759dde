"""The command `la3d train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument

from la3d.cli.options import DeviceOption
from la3d.utils.filesystem import name_write_errors
from la3d.utils.text import escape_control_characters


def train_model(
    recipe: Annotated[Path, Argument(exists=True, dir_okay=False, help="A YAML recipe.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Overrides of recipe fields.")
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Run a training recipe. Run it again to resume."""
    from la3d.runtime.devices import resolve_device
    from la3d.training.recipe import EdgeRecipe, read_recipe

    config = read_recipe(recipe, overrides or [])
    with name_write_errors(config.output):
        if isinstance(config, EdgeRecipe):
            from la3d.training.edge.train import train_edge

            report = train_edge(config, resolve_device(device))
        else:
            from la3d.training.vlm.train import train_vlm

            report = train_vlm(config, resolve_device(device))
    if os.environ.get("RANK", "0") == "0":
        if summary := report.format_summary():
            print(summary)
        print(escape_control_characters(f"Saved. Use it with --model {config.output}"))
