"""The commands `la3d predict` and `la3d eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import la3d
from la3d.cli.options import (
    AnnotationsArgument,
    CategoriesOption,
    CroppedOption,
    DeviceOption,
    ImageDirectoryOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    ThresholdOption,
    split_words,
)
from la3d.data.readers.registry import read_annotations
from la3d.data.splits import select_categories
from la3d.errors import InputError
from la3d.evaluation.aggregation import score_grounding_sets, score_sets
from la3d.evaluation.ap3d import MIN_LABEL_COUNT
from la3d.evaluation.crops import accept_crops
from la3d.evaluation.grounding import GroundingType
from la3d.evaluation.prompts import SCORING_THRESHOLD, PromptType, QueryBuilder
from la3d.evaluation.tables import format_grounding_table, format_score_table
from la3d.utils.filesystem import write_atomically
from la3d.utils.report import Report


def write_predictions(
    annotations: AnnotationsArgument,
    prompt: Annotated[PromptType, Option(help="The type of prompt to derive from the labels.")],
    out: Annotated[Path, Option(dir_okay=False, help="The JSON file to write.")],
    use: Annotated[str, Option(help="Optional inputs: any of depth,gravity,height.")] = "",
    categories: CategoriesOption = "all",
    images: ImageDirectoryOption = None,
    cropped: CroppedOption = False,
    threshold: ThresholdOption = SCORING_THRESHOLD,
    model: ModelOption = "edge",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Run a model on an annotated dataset, and write its predictions."""
    dataset = accept_crops(read_annotations(annotations, images), cropped)
    selected_categories = select_categories(categories, dataset.categories.values())
    query_builder = QueryBuilder(dataset, prompt, selected_categories)
    if out.exists() and out.samefile(annotations):
        raise InputError(f"--out would overwrite the annotations {out}")
    from la3d.evaluation.inference import SKIPPED_IMAGES, check_inputs, run_inference

    optional_inputs = split_words(use)
    check_inputs(dataset, optional_inputs)
    detector = la3d.Detector.load(model, device, precision)
    report = Report()
    with (
        write_atomically(out) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        results = run_inference(
            detector, dataset, query_builder, optional_inputs, threshold, report
        )
        json.dump([result.to_json() for result in results], file)
    if report.counts:
        print(report.format_summary())
    raise Exit(int(report.counts[SKIPPED_IMAGES] > 0))


def evaluate_predictions(
    files: Annotated[
        list[Path],
        Argument(metavar="ANNOTATIONS PREDICTIONS...", help="One pair, or several to pool."),
    ],
    categories: CategoriesOption = "all",
    min_labels: Annotated[
        int, Option(min=1, help="The minimum number of labels for a category to be scored.")
    ] = MIN_LABEL_COUNT,
    lenient: Annotated[
        list[Path] | None,
        Option(help="A dataset with incomplete labels, such as SUN RGB-D or Objectron."),
    ] = None,
    grounding: Annotated[
        GroundingType | None, Option(help="Score only each phrase's highest-scoring box.")
    ] = None,
    images: ImageDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score predictions by AP3D."""
    if len(files) % 2:
        raise InputError(f"expected pairs of ANNOTATIONS PREDICTIONS, but got {len(files)} path(s)")
    path_pairs = list(zip(files[::2], files[1::2], strict=True))
    if grounding:
        pooled_grounding, dataset_grounding = score_grounding_sets(
            path_pairs, categories, grounding, images
        )
        table = format_grounding_table(pooled_grounding, dataset_grounding)
        document = asdict(pooled_grounding)
        document["sets"] = {name: asdict(scores) for name, scores in dataset_grounding.items()}
    else:
        pooled_scores, dataset_scores = score_sets(
            path_pairs, categories, min_labels, lenient or [], images
        )
        table = format_score_table(pooled_scores, dataset_scores)
        document = asdict(pooled_scores)
        document["sets"] = {name: asdict(scores) for name, scores in dataset_scores.items()}
    print(json.dumps(document) if as_json else table)
