"""The subcommands of `la3d data`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from la3d.cli.options import (
    AnnotationsArgument,
    CategoriesOption,
    DeviceOption,
    ImageDirectoryOption,
    split_words,
)
from la3d.data.curation import stages
from la3d.data.curation.negatives import MAX_NEGATIVE_FRACTION
from la3d.data.curation.referring_expressions import VlmClient
from la3d.data.synthetic import DEFAULT_ASSET_DIRECTORY
from la3d.utils.arrays import Array
from la3d.utils.filesystem import check_output_is_new, name_write_errors
from la3d.utils.text import escape_control_characters

app = Typer(
    help="Create training data from labels. Run a command again to resume.", rich_markup_mode=None
)

OutputFileOption = Annotated[Path, Option(dir_okay=False, help="The JSON Lines file to write.")]
OutputDirectoryOption = Annotated[Path, Option(file_okay=False, help="The output directory.")]
EntriesArgument = Annotated[
    Path, Argument(exists=True, dir_okay=False, help="The output of `curate` or `describe`.")
]
SeedOption = Annotated[int, Option(min=0, help="The random seed.")]


@app.command("curate")
def curate_labels(
    labels: AnnotationsArgument,
    out: OutputFileOption,
    images: ImageDirectoryOption = None,
    categories: CategoriesOption = "all",
) -> None:
    """Stage I: write one entry of filtered, sorted labels per image and category."""
    with name_write_errors(out):
        report = stages.curate_labels(labels, out, images, categories)
    print(report.format_summary())


@app.command("describe")
def add_referring_expressions(
    entries: EntriesArgument,
    out: OutputFileOption,
    vlm: Annotated[str, Option(help="A directory or hub name, or the model's name on --server.")],
    server: Annotated[
        str | None,
        Option(help="An OpenAI-compatible base URL, to which images are sent. Key: LA3D_API_KEY."),
    ] = None,
    parallel: Annotated[int, Option(min=1, max=256, help="Concurrent requests to --server.")] = 8,
    device: DeviceOption = "auto",
) -> None:
    """Add referring expressions, generated and verified by a VLM, to Stage I entries."""
    from la3d.data.curation.vlm_clients import LocalVlmClient, OpenAiVlmClient

    def create_client() -> VlmClient:
        if server:
            return OpenAiVlmClient(server, vlm, os.environ.get("LA3D_API_KEY"))
        from la3d.models.loading import resolve_model_directory
        from la3d.models.vlm.checkpoint import load_hf_model
        from la3d.runtime.devices import get_fastest_dtype, resolve_device

        torch_device = resolve_device(device)
        model_directory = resolve_model_directory(vlm)
        model, processor = load_hf_model(model_directory, get_fastest_dtype(torch_device))
        return LocalVlmClient(model.to(torch_device), processor)

    worker_count = parallel if server else 1
    with name_write_errors(out):
        report = stages.add_referring_expressions(entries, out, create_client, vlm, worker_count)
    print(report.format_summary())


@app.command("conversations")
def package_conversations(
    entries: EntriesArgument,
    out: OutputFileOption,
    prompts: Annotated[str, Option(help="Prompt types: any of text,box,click.")] = "text,box,click",
    negatives: Annotated[
        float,
        Option(min=0, max=MAX_NEGATIVE_FRACTION, help="The fraction that queries absent objects."),
    ] = MAX_NEGATIVE_FRACTION,
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
) -> None:
    """Stage II: package entries as training conversations."""

    def embed_names(names: list[str]) -> Array:
        from la3d.models.edge.encoders.siglip import SiglipEncoder
        from la3d.runtime.devices import resolve_device

        return SiglipEncoder(resolve_device(device)).encode_text(names).cpu().numpy()

    with name_write_errors(out):
        report = stages.package_conversations(
            entries, out, embed_names, prompts=split_words(prompts), negatives=negatives, seed=seed
        )
    print(report.format_summary())


@app.command("dialogues")
def write_dialogues(
    labels: Annotated[
        Path, Argument(exists=True, dir_okay=False, help="COCO, LVIS, MDETR or RefCOCO's refs.")
    ],
    out: OutputFileOption,
    images: ImageDirectoryOption = None,
    split: Annotated[str, Option(help="The split of RefCOCO's refs to read.")] = "train",
    seed: SeedOption = 0,
) -> None:
    """Write one dialogue per image, for 2D pretraining."""
    with name_write_errors(out):
        report = stages.write_dialogues(labels, out, images, split, seed)
    print(report.format_summary())


@app.command("instructions")
def write_instructions(
    file: Annotated[
        Path, Argument(exists=True, dir_okay=False, help="JSON or JSON Lines in LLaVA's format.")
    ],
    out: OutputFileOption,
    images: ImageDirectoryOption = None,
) -> None:
    """Convert general instruction data, to mix into 2D pretraining."""
    with name_write_errors(out):
        report = stages.write_instructions(file, out, images)
    print(report.format_summary())


@app.command("split")
def split_dataset(
    labels: AnnotationsArgument,
    out: OutputDirectoryOption,
    held_out: Annotated[
        float, Option(min=0, max=1, help="The fraction of the scenes to hold out.")
    ] = 0.2,
    images: ImageDirectoryOption = None,
    seed: SeedOption = 0,
) -> None:
    """Split a dataset by scene into train.json and held_out.json."""
    with name_write_errors(out):
        report = stages.split_dataset(labels, out, held_out, images, seed)
    print(report.format_summary())


@app.command("scenes")
def render_scenes(
    out: OutputDirectoryOption,
    count: Annotated[int, Option(min=1, help="The number of images.")],
    seed: SeedOption = 0,
    assets: Annotated[
        Path, Option(help="The directory of `.sh3f` model libraries.")
    ] = DEFAULT_ASSET_DIRECTORY,
    unseen: Annotated[
        bool, Option(help="Use 3D models that are held out of training for small objects.")
    ] = False,
    colorful: Annotated[bool, Option(help="Give objects uniform, labeled colors.")] = False,
) -> None:
    """Render labeled synthetic scenes, with annotations.json in Omni3D's format."""
    from la3d.data.synthetic.generate import generate_scenes, merge_shards

    annotation_path = out / "annotations.json"
    check_output_is_new(annotation_path)
    with name_write_errors(out):
        shards = generate_scenes(
            out, count, assets=assets, seed=seed, pixels=True, unseen=unseen, colorful=colorful
        )
        merge_shards(shards, annotation_path)
    print(escape_control_characters(f"Wrote {annotation_path}"))
