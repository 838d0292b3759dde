"""The `la3d` command. Each subcommand imports torch only when it needs it."""

import sys
from typing import NoReturn

from typer import Typer

from la3d.cli import bag, benchmark, data, detect, evaluate, train
from la3d.cli.runner import run_application

app = Typer(
    help="Locate anything in 3D from one camera.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(detect.run_demo)
app.command("detect")(detect.detect_objects)
app.command("fetch")(detect.fetch_model)
app.command("bag")(bag.detect_in_bag)
app.command("predict")(evaluate.write_predictions)
app.command("bench")(benchmark.run_benchmark)
app.command("train")(train.train_model)
app.command("eval")(evaluate.evaluate_predictions)
app.add_typer(data.app, name="data")


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run the command in `arguments` (by default `sys.argv`), and exit with its status."""
    run_application(app, "la3d", sys.argv[1:] if arguments is None else arguments)
