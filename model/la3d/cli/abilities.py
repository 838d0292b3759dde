"""`python -m la3d.cli.abilities`: runs the probes, which measure a model beyond AP3D."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from la3d.cli.options import AnnotationsArgument, CroppedOption, ModelOption, split_words
from la3d.cli.runner import run_application
from la3d.cli.train import train_model
from la3d.data.annotations import Annotations, Label
from la3d.data.readers.coco import read_annotations_2d
from la3d.data.readers.registry import read_annotations
from la3d.data.splits import select_categories
from la3d.detector import Detector
from la3d.errors import InputError
from la3d.evaluation.crops import accept_crops
from la3d.evaluation.inference import SKIPPED_IMAGES, ImageDetection, check_inputs, run_inference
from la3d.evaluation.probes.errors import (
    compute_error_breakdown,
    compute_median_errors,
    score_detections,
)
from la3d.evaluation.probes.grasping import measure_grasping
from la3d.evaluation.probes.invariance import measure_invariance
from la3d.evaluation.probes.presence import measure_presence
from la3d.evaluation.probes.referring import measure_referring
from la3d.evaluation.prompts import SCORING_THRESHOLD, PromptType, QueryBuilder
from la3d.sequence.layout import LAYOUT_CHOICES
from la3d.training.recipe import read_recipe
from la3d.utils.progress import show_progress
from la3d.utils.report import Report

app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

PromptOption = Annotated[PromptType, Option(help="The type of prompt to derive from the labels.")]


def _print_metrics(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        print(f"{value:8.1f}  {name}")


def _predict_dataset(
    model: str, dataset: Annotations, prompt_type: PromptType, optional_inputs: list[str]
) -> list[ImageDetection]:
    check_inputs(dataset, optional_inputs)
    categories = select_categories("all", dataset.categories.values())
    query_builder = QueryBuilder(dataset, prompt_type, categories)
    detector = Detector.load(model)
    report = Report()
    results = list(
        run_inference(detector, dataset, query_builder, optional_inputs, SCORING_THRESHOLD, report)
    )
    if skipped_count := report.counts[SKIPPED_IMAGES]:
        raise InputError(f"{skipped_count} images were skipped, which would change the metrics")
    return results


@app.command("errors")
def report_errors(
    labels: AnnotationsArgument,
    prompt: PromptOption = "box",
    use: Annotated[str, Option(help="Optional inputs: any of depth,gravity,height.")] = "",
    category: Annotated[str, Option(help="Print only this category's median errors.")] = "",
    cropped: CroppedOption = False,
    model: ModelOption = "edge",
) -> None:
    """Measure median errors, and AP3D with each box parameter set to its ground truth."""
    dataset = accept_crops(read_annotations(labels), cropped)
    results = _predict_dataset(model, dataset, prompt, split_words(use))

    def is_selected(label: Label) -> bool:
        return category in ("", dataset.categories[label.category_id])

    _print_metrics(compute_median_errors(dataset, results, is_selected))
    if not category:
        _print_metrics(compute_error_breakdown(dataset, results))


@app.command("presence")
def report_presence(
    instances: Annotated[Path, Argument(help="A COCO instances file.")],
    model: ModelOption = "edge",
) -> None:
    """Measure detection rates for present and absent names, and click accuracy."""
    images, image_count = read_annotations_2d(instances, None, "", Report(strict=True))
    detector = Detector.load(model)
    _print_metrics(
        measure_presence(detector, show_progress(images, "Measuring", total=image_count))
    )


@app.command("referring")
def report_referring(
    labels: AnnotationsArgument, cropped: CroppedOption = False, model: ModelOption = "edge"
) -> None:
    """Measure the accuracy of color and position phrases, on the output of `la3d data scenes`."""
    dataset = accept_crops(read_annotations(labels), cropped)
    detector = Detector.load(model)
    images = show_progress(dataset.images, "Measuring")
    _print_metrics(measure_referring(detector, images, dataset.categories))


@app.command("grasping")
def report_grasping(
    labels: AnnotationsArgument,
    disturb: Annotated[bool, Option(help="Add noise and dropout to the depth images.")] = False,
    cropped: CroppedOption = False,
    model: ModelOption = "edge",
) -> None:
    """Measure the center error of small objects at close range, with depth."""
    dataset = accept_crops(read_annotations(labels), cropped)
    detector = Detector.load(model)
    images = show_progress(dataset.images, "Measuring")
    _print_metrics(measure_grasping(detector, images, dataset.categories, disturb))


@app.command("invariance")
def report_invariance(
    labels: AnnotationsArgument, cropped: CroppedOption = False, model: ModelOption = "edge"
) -> None:
    """Measure how cropping and resizing an image change the predicted ranges."""
    dataset = accept_crops(read_annotations(labels), cropped)
    detector = Detector.load(model)
    images = show_progress(dataset.images, "Measuring")
    _print_metrics(measure_invariance(detector, images, dataset.categories))


def _train_variants(
    recipe_path: Path, layout_fields: list[str], overrides: list[str]
) -> Iterator[tuple[str, Path]]:
    """Train the recipe, then each other choice of each field. Yield names and checkpoints."""
    recipe = read_recipe(recipe_path, overrides)
    overrides_by_variant: dict[str, list[str]] = {"default": []}
    for field in layout_fields:
        for choice in LAYOUT_CHOICES[field][1:]:
            overrides_by_variant[choice] = [f"sequence.{field}={choice}"]
    for name, variant_overrides in overrides_by_variant.items():
        output_directory = recipe.output / name
        train_model(recipe_path, [*overrides, *variant_overrides, f"output={output_directory}"])
        yield name, output_directory


@app.command("ablations")
def report_ablations(
    recipe: Annotated[Path, Argument(help="A YAML recipe.")],
    labels: AnnotationsArgument,
    vary: Annotated[str, Argument(help="Fields of the recipe's `sequence`, such as order,parts.")],
    overrides: Annotated[list[str] | None, Argument(help="KEY=VALUE overrides.")] = None,
    prompt: PromptOption = "box",
    cropped: CroppedOption = False,
) -> None:
    """Train a recipe with each choice of sequence layout, and measure its AP3D."""
    dataset = accept_crops(read_annotations(labels), cropped)
    scores = {}
    for name, checkpoint_directory in _train_variants(recipe, split_words(vary), overrides or []):
        results = _predict_dataset(str(checkpoint_directory), dataset, prompt, [])
        scores[name] = score_detections(dataset, results)
    _print_metrics(scores)


if __name__ == "__main__":
    run_application(app, "python -m la3d.cli.abilities", sys.argv[1:])
