"""The stages that produce training data. Each reads files, writes files and returns its counts."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from la3d.data.curation.conversations import PROMPT_TYPES_3D
from la3d.data.curation.entries import Entry, format_entries, read_entries
from la3d.data.curation.negatives import MAX_NEGATIVE_FRACTION, NameEmbedder, NegativeSampler
from la3d.data.curation.packaging import ConversationBuilder
from la3d.data.curation.pretraining import format_dialogue, format_instruction
from la3d.data.curation.referring_expressions import VlmClient, generate_expressions
from la3d.data.fields import Record
from la3d.data.readers import coco, omni3d
from la3d.data.readers.registry import open_annotations
from la3d.data.splits import select_categories, select_held_out_scenes
from la3d.data.storage.json_stream import iterate_json_lines, iterate_json_lists
from la3d.data.storage.resumable_writer import ResumableWriter, compute_fingerprint
from la3d.errors import InputError
from la3d.io.images import read_image
from la3d.utils.filesystem import check_output_is_new, get_relative_path
from la3d.utils.progress import show_progress
from la3d.utils.report import Report


def curate_labels(
    labels_path: Path,
    output_path: Path,
    image_directory: Path | None = None,
    categories: str = "all",
) -> Report:
    """Stage I: write the filtered labels as one JSON line for each image and category.

    Args:
        labels_path: A dataset that `open_annotations` reads.
        output_path: The file to create.
        image_directory: The base of relative image paths. None uses the format's default.
        categories: `all`, `base`, `novel`, or comma-separated category names.

    Raises:
        InputError: The input is invalid or yields no line, or `output_path` exists.
    """
    fingerprint = compute_fingerprint(labels_path, str(image_directory), categories)
    writer = ResumableWriter(output_path, fingerprint)
    input_report = Report()
    dataset = open_annotations(labels_path, input_report, image_directory)
    selected_names = select_categories(categories, dataset.categories.values())
    return writer.write_records(
        dataset.images,
        dataset.count,
        lambda image, report: format_entries(
            image, dataset.categories, selected_names, output_path, report
        ),
        input_report,
    )


@dataclass(frozen=True)
class _EntriesSummary:
    image_count: int
    entry_names: set[str]
    """The categories that have entries."""
    annotated_names: set[str]
    """All annotated categories, including those whose labels were filtered out."""


def _summarize_entries(entries_path: Path, report: Report) -> _EntriesSummary:
    image_count = 0
    entry_names = set[str]()
    annotated_names = set[str]()
    entries_by_image = read_entries(entries_path, report)
    for entries in show_progress(entries_by_image, f"Reading {entries_path.name}"):
        image_count += 1
        entry_names.update(entry.category for entry in entries)
        annotated_names.update(entries[0].annotated_names)
    return _EntriesSummary(image_count, entry_names, annotated_names)


def package_conversations(
    entries_path: Path,
    output_path: Path,
    embed_names: NameEmbedder,
    *,
    prompts: Collection[str] = PROMPT_TYPES_3D,
    negatives: float = MAX_NEGATIVE_FRACTION,
    seed: int = 0,
) -> Report:
    """Stage II: write training conversations.

    Args:
        entries_path: A Stage I file.
        output_path: The file to create.
        embed_names: Ranks hard negatives. It is called only if negatives are generated.
        prompts: A subset of `PROMPT_TYPES_3D`.
        negatives: The maximum fraction of conversations that query an absent category.
        seed: The random seed.

    Raises:
        InputError: `prompts` is invalid, the input yields no line, or `output_path` exists.
    """
    if not prompts or not set(prompts) <= set(PROMPT_TYPES_3D):
        raise InputError(f"the prompts must be among {', '.join(PROMPT_TYPES_3D)}")
    fingerprint = compute_fingerprint(entries_path, sorted(prompts), negatives, seed)
    writer = ResumableWriter(output_path, fingerprint)
    input_report = Report()
    summary = _summarize_entries(entries_path, input_report)
    sampler = None
    if negatives and summary.entry_names and "text" in prompts:
        sampler = NegativeSampler(summary.entry_names, summary.annotated_names, embed_names)
    builder = ConversationBuilder(
        prompt_types=prompts,
        negative_sampler=sampler,
        negative_fraction=negatives,
        seed=seed,
        output_path=output_path,
    )
    entries_by_image = read_entries(entries_path, Report(silent=True))
    return writer.write_records(
        entries_by_image, summary.image_count, builder.build_conversations, input_report
    )


def _generate_image_expressions(
    entries: list[Entry], query_vlm: VlmClient, executor: Executor, report: Report
) -> Iterator[list[list[str]]]:
    """Yield the expressions of each entry's objects. All objects of the image run concurrently."""
    image = read_image(entries[0].image_path)
    objects = [(entry, index) for entry in entries for index in range(len(entry.boxes_2d))]
    results = executor.map(lambda target: generate_expressions(query_vlm, image, *target), objects)
    for entry in entries:
        expressions = []
        entry_counts = Counter[str]()
        for phrases, counts in islice(results, len(entry.boxes_2d)):
            expressions.append(phrases)
            entry_counts += counts
        report.counts.update(entry_counts)
        yield expressions


def add_referring_expressions(
    entries_path: Path,
    output_path: Path,
    create_client: Callable[[], VlmClient],
    vlm_name: str,
    thread_count: int,
) -> Report:
    """Copy a Stage I file, and add referring expressions that a VLM generates and verifies.

    Args:
        entries_path: A Stage I file.
        output_path: The file to create.
        create_client: Called after the files have been checked, because it may load a model.
        vlm_name: Stored in each line's `described_by`.
        thread_count: The maximum number of concurrent VLM requests.

    Raises:
        InputError: The server fails, the input yields no line, or `output_path` exists.
    """
    writer = ResumableWriter(output_path, compute_fingerprint(entries_path, vlm_name))
    input_report = Report()
    image_count = _summarize_entries(entries_path, input_report).image_count
    query_vlm = create_client()

    def describe_entries(entries: list[Entry], report: Report) -> Iterator[Record]:
        with report.catch_record_errors(f"{entries_path}: {entries[0].record['image']}"):
            results = _generate_image_expressions(entries, query_vlm, executor, report)
            for entry, expressions in zip(entries, results, strict=True):
                yield entry.record | {
                    "image": get_relative_path(entry.image_path, output_path),
                    "expressions": expressions,
                    "described_by": vlm_name,
                }

    entries_by_image = read_entries(entries_path, Report(silent=True))
    with ThreadPoolExecutor(thread_count) as executor:
        return writer.write_records(entries_by_image, image_count, describe_entries, input_report)


def write_dialogues(
    labels_path: Path,
    output_path: Path,
    image_directory: Path | None = None,
    split: str = "train",
    seed: int = 0,
) -> Report:
    """Write one 2D detection dialogue for each image. See `coco.read_annotations_2d`.

    Raises:
        InputError: The input is invalid or yields no line, or `output_path` exists.
    """
    fingerprint = compute_fingerprint(labels_path, str(image_directory), split, seed)
    writer = ResumableWriter(output_path, fingerprint)
    input_report = Report()
    images, count = coco.read_annotations_2d(labels_path, image_directory, split, input_report)
    return writer.write_records(
        images,
        count,
        lambda image, report: format_dialogue(image, output_path, seed, report),
        input_report,
    )


def write_instructions(
    input_path: Path, output_path: Path, image_directory: Path | None = None
) -> Report:
    """Convert LLaVA's JSON or JSON lines at `input_path` to conversations.

    Raises:
        InputError: The input is invalid or yields no line, or `output_path` exists.
    """
    writer = ResumableWriter(output_path, compute_fingerprint(input_path, str(image_directory)))
    input_report = Report()
    convert_record = partial(
        format_instruction,
        image_directory=image_directory or input_path.parent,
        output_path=output_path,
    )

    def convert_json_list() -> Iterator[Record]:
        for _, location, record in iterate_json_lists(input_path):
            with input_report.catch_record_errors(location):
                yield convert_record(record)

    if input_path.suffix.lower() == ".jsonl":
        records = iterate_json_lines(input_path, convert_record, input_report)
    else:
        records = convert_json_list()
    return writer.write_records(records, None, lambda record, _: [record], input_report)


def split_dataset(
    labels_path: Path,
    output_directory: Path,
    held_out_fraction: float,
    image_directory: Path | None,
    seed: int,
) -> Report:
    """Split a dataset by scene into `train.json` and `held_out.json`, in Omni3D's format.

    Raises:
        InputError: An output file exists, or `held_out_fraction` leaves one split empty.
    """
    train_path = output_directory / "train.json"
    held_out_path = output_directory / "held_out.json"
    check_output_is_new(train_path)
    check_output_is_new(held_out_path)
    report = Report()
    dataset = open_annotations(labels_path, report, image_directory)
    image_counts = Counter(image.scene for image in dataset.images)
    held_out_scenes = select_held_out_scenes(image_counts, held_out_fraction, seed)
    train_scenes = image_counts.keys() - held_out_scenes
    for path, scenes in ((train_path, train_scenes), (held_out_path, held_out_scenes)):
        dataset = open_annotations(labels_path, Report(silent=True), image_directory)
        images = (image for image in dataset.images if image.scene in scenes)
        omni3d.write_omni3d(path, images, dataset.categories)
        report.counts[f"images in {path}"] = sum(image_counts[scene] for scene in scenes)
    return report
