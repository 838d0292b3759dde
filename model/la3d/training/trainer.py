"""Shared training code: Trainer setup, resuming, and atomic output of the checkpoint."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from la3d.errors import InputError
from la3d.models.checkpoint_io import MANIFEST_FILE_NAME
from la3d.models.loading import CONFIG_FILE_NAME
from la3d.training.recipe import Recipe
from la3d.utils.filesystem import write_atomically

COMPLETION_MARKER = "complete"  # a file in each checkpoint that every rank has finished writing
LOG_LINE_COUNT = 50  # in one run
# These files make a directory load as a model, so they are published last and in this order: with
# its config but no manifest, a VLM would load without its added tokens.
PUBLICATION_ORDER = {MANIFEST_FILE_NAME: 1, CONFIG_FILE_NAME: 2}


def get_progress_directory(recipe: Recipe) -> Path:
    """Return the directory of the checkpoints that an interrupted run resumes from."""
    return recipe.output / "progress"


def get_world_size() -> int:
    """Return the number of processes that torchrun launched, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1))


def prepare_output_directory(recipe: Recipe, input_paths: list[Path]) -> None:
    """Check that `recipe.output` is unused or holds this same run, and record the run's settings.

    Raises:
        InputError: One of `input_paths` is missing, or the output holds anything else.
    """
    if missing_paths := [path for path in input_paths if not path.exists()]:
        raise InputError(f"{missing_paths[0]} does not exist")
    # Resuming compares this text, so the names and the order of its keys must not change.
    settings = asdict(recipe) | {
        "output": None,
        "ranks": get_world_size(),
        "input_sizes": [path.stat().st_size for path in input_paths],  # a copy changes the mtimes
    }
    fingerprint = json.dumps(settings, default=str, indent=2)
    progress_directory = get_progress_directory(recipe)
    fingerprint_path = progress_directory / "recipe.json"
    if fingerprint_path.exists() and fingerprint_path.read_text("utf-8") == fingerprint:
        return
    has_other_files = any(path != progress_directory for path in recipe.output.glob("*"))
    if has_other_files or _find_complete_checkpoints(progress_directory):
        raise InputError(
            f"{recipe.output} holds other files, or a run with other settings or data; "
            "set output to a new directory"
        )
    if int(os.environ.get("RANK", 0)) == 0:
        if fingerprint_path.exists():  # another run stopped before its first checkpoint
            shutil.rmtree(progress_directory)
        with write_atomically(fingerprint_path) as temporary_path:
            temporary_path.write_text(fingerprint, "utf-8")


def create_training_arguments(
    recipe: Recipe, device: torch.device, **options: Any
) -> TrainingArguments:
    """Return the Trainer's arguments for `recipe`, with the additional `options`.

    Raises:
        InputError: `device` has a nonzero index, which the Trainer cannot select.
    """
    optimizer = recipe.optimizer
    if device.index:
        raise InputError(f"to train on {device}, set CUDA_VISIBLE_DEVICES={device.index} instead")
    arguments = TrainingArguments(
        output_dir=str(get_progress_directory(recipe)),
        max_steps=optimizer.steps,
        per_device_train_batch_size=1,  # each dataset item is a batch
        learning_rate=optimizer.learning_rate,
        weight_decay=optimizer.weight_decay,
        adam_beta2=optimizer.beta2,
        warmup_steps=optimizer.warmup,
        lr_scheduler_type=optimizer.schedule,
        logging_steps=1 / LOG_LINE_COUNT,
        logging_nan_inf_filter=False,
        save_steps=optimizer.save_every,
        save_total_limit=2,
        seed=recipe.seed,
        use_cpu=device.type == "cpu",
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        report_to="none",
        **options,
    )
    if arguments.n_gpu > 1:  # DataParallel would split each batch across all visible GPUs
        arguments._n_gpu = 1
    return arguments


def run_trainer(trainer: Trainer) -> None:
    """Train, resuming from the last complete checkpoint. Raise InputError on divergence."""
    progress_directory = Path(trainer.args.output_dir)
    is_main_process = trainer.is_world_process_zero()
    last_checkpoint = max(
        _find_complete_checkpoints(progress_directory),
        key=lambda directory: int(directory.name.split("-")[1]),
        default=None,
    )
    trainer.add_callback(_CompletionMarkerCallback())
    trainer.add_callback(_DivergenceCallback())
    if is_main_process:
        _remove_incomplete_checkpoints(progress_directory)
    try:
        trainer.train(resume_from_checkpoint=str(last_checkpoint) if last_checkpoint else None)
    finally:
        if is_main_process:
            _remove_incomplete_checkpoints(progress_directory)


def publish_checkpoint(
    recipe: Recipe, model: torch.nn.Module, save: Callable[[Path], None]
) -> None:
    """Call `save` on a staging directory, and move its files to `recipe.output`.

    Raises:
        InputError: A parameter of `model` is not finite.
    """
    _check_finite(model.parameters())
    staging_directory = get_progress_directory(recipe) / "staging"
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    save(staging_directory)
    file_mode = (staging_directory / MANIFEST_FILE_NAME).stat().st_mode
    paths = staging_directory.iterdir()
    for path in sorted(paths, key=lambda path: PUBLICATION_ORDER.get(path.name, 0)):
        if path.is_file():
            path.chmod(file_mode)  # safetensors creates its files with mode 0600
        path.replace(recipe.output / path.name)
    staging_directory.rmdir()


class _CompletionMarkerCallback(TrainerCallback):
    """Marks a checkpoint as complete once every rank has written its shard."""

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", COMPLETION_MARKER).touch()


class _DivergenceCallback(TrainerCallback):
    """Stops the run when the weights are no longer finite."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # One parameter suffices, since gradient clipping propagates a NaN to all of them.
        trainable = (value for value in kwargs["model"].parameters() if value.requires_grad)
        _check_finite(islice(trainable, 1))


def _check_finite(parameters: Iterable[torch.Tensor]) -> None:
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise InputError("the weights are no longer finite; lower optimizer.learning_rate")


def _find_complete_checkpoints(progress_directory: Path) -> list[Path]:
    return [path.parent for path in progress_directory.glob(f"checkpoint-*/{COMPLETION_MARKER}")]


def _remove_incomplete_checkpoints(progress_directory: Path) -> None:
    for directory in progress_directory.glob("checkpoint-*"):
        if not (directory / COMPLETION_MARKER).exists():
            shutil.rmtree(directory, ignore_errors=True)
