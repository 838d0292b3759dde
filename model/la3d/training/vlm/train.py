"""The VLM training run, on one device or under torchrun."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainingArguments, set_seed

from la3d.data import toys
from la3d.data.curation import stages
from la3d.errors import InputError
from la3d.models.vlm import checkpoint
from la3d.models.vlm.network import Vlm
from la3d.runtime.devices import get_fastest_dtype
from la3d.training.recipe import MixtureEntry, VlmRecipe
from la3d.training.trainer import (
    create_training_arguments,
    get_progress_directory,
    get_world_size,
    prepare_output_directory,
    publish_checkpoint,
    run_trainer,
)
from la3d.training.vlm import zero3
from la3d.training.vlm.loss import VlmLoss
from la3d.training.vlm.mixture import Mixture
from la3d.training.vlm.model_setup import add_adapters, enable_flash_attention, load_initial_model
from la3d.training.vlm.packing import Collator, Packer
from la3d.training.vlm.tokenization import ConversationTokenizer, Example
from la3d.utils.report import Report

SAMPLED_PACK_COUNT = 200  # for estimating the number of steps in one pass


class _IdentityDataset(Dataset[Example]):
    """Returns its index, since the batch sampler (a `Packer`) yields examples as indices."""

    def __getitem__(self, example: Example) -> Example:
        return example


class _PackTrainer(Trainer):
    """A Trainer whose batches are packs, and whose checkpoints omit frozen parameters."""

    packer: Packer

    def get_train_dataloader(self) -> Any:
        return self.get_resumed_dataloader(None, 0)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Each rank packs its own shard of the mixture, so the loader is not sharded again."""
        return DataLoader(
            _IdentityDataset(),
            batch_sampler=islice(self.packer, num_batches, None),
            collate_fn=self.data_collator,
            num_workers=self.args.dataloader_num_workers,
            # Python 3.14's default start method pickles the collator, whose caches prevent that.
            multiprocessing_context="fork" if self.args.dataloader_num_workers else None,
            generator=torch.Generator(),  # checkpoints store the global generator's state
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        packs = list(islice(epoch_iterator, num_batches))
        for pack in packs:
            self.packer.report.counts.update(pack.pop("error_counts"))
        sample_count = torch.cat([pack["loss_weights"] for pack in packs]).sum().round().to(device)
        return packs, self.accelerator.reduce(sample_count, "sum").clamp(min=1)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Save only the trainable parameters, and tied ones once."""
        parameters = self._get_trainable_parameters()
        super()._save(output_dir, {name: value.detach() for name, value in parameters.items()})

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.is_deepspeed_enabled:  # ZeRO-3 saves its own shards
            super().save_model(output_dir, _internal_call)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing_keys = self._get_trainable_parameters().keys() & set(load_result.missing_keys)
        if missing_keys:
            raise InputError(f"the checkpoint to resume from lacks the tensor {min(missing_keys)}")

    def _get_trainable_parameters(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.model.named_parameters() if value.requires_grad}


def _create_toy_conversations(recipe: VlmRecipe) -> MixtureEntry:
    directory = get_progress_directory(recipe) / "toys"
    entries_path = directory / "entries.jsonl"
    conversations_path = directory / "conversations.jsonl"
    if not entries_path.exists():
        stages.curate_labels(toys.draw(directory, recipe.data.toys, recipe.seed), entries_path)
    if not conversations_path.exists():
        stages.package_conversations(
            entries_path, conversations_path, lambda names: np.eye(len(names)), seed=recipe.seed
        )
    return MixtureEntry(file=conversations_path)


def _create_packer(recipe: VlmRecipe, vlm: Vlm, arguments: TrainingArguments) -> Packer:
    entries = list(recipe.data.mixture)
    with arguments.main_process_first(local=False):
        if recipe.data.toys:
            entries.append(_create_toy_conversations(recipe))
    return Packer(
        mixture=Mixture(entries, recipe.data.fraction, recipe.seed),
        tokenizer=ConversationTokenizer(vlm.chat, vlm.format),
        max_tokens=recipe.data.pack_tokens,
        seed=recipe.seed,
        report=Report(),
        rank=arguments.process_index,
        world_size=get_world_size(),
    )


def _estimate_steps_per_pass(packer: Packer, packs_per_step: int) -> int:
    """Extrapolate from the first packs, since an exact count would tokenize the whole mixture."""
    sample_packer = replace(packer, report=Report(silent=True), rank=0, world_size=1)
    examples_per_pack = np.mean([len(pack) for pack in islice(sample_packer, SAMPLED_PACK_COUNT)])
    return math.ceil(len(packer.mixture) / examples_per_pack / packs_per_step)


def train_vlm(recipe: VlmRecipe, device: torch.device) -> Report:
    """Run or resume `recipe` on `device`, and write the checkpoint to `recipe.output`.

    Returns:
        The counts of the skipped conversations and turns, over all ranks.

    Raises:
        InputError: The recipe, its data or its output directory is invalid, or training diverged.
    """
    if recipe.zero3 and "LOCAL_RANK" not in os.environ:
        raise InputError("zero3=true needs a launch by torchrun; for one process, add zero3=false")
    prepare_output_directory(recipe, [entry.file for entry in recipe.data.mixture])
    set_seed(recipe.seed)

    lora_rank = recipe.model.lora_rank
    uses_bfloat16 = get_fastest_dtype(device) == torch.bfloat16
    # Weights that the Trainer updates must be float32. DeepSpeed keeps its own float32 copy.
    dtype = get_fastest_dtype(device) if recipe.zero3 or lora_rank else torch.float32
    # Once TrainingArguments with ZeRO-3 exist, transformers would construct the model in shards.
    vlm = load_initial_model(recipe, dtype)
    adapters = add_adapters(vlm, lora_rank) if lora_rank else None
    uses_flash_attention = uses_bfloat16 and enable_flash_attention(vlm, device)
    if recipe.gradient_checkpointing:
        vlm.hf_model.gradient_checkpointing_enable()  # its new name is not in Python 3.10's release

    world_size = get_world_size()
    accumulation_steps = math.ceil(recipe.data.step_tokens / (world_size * recipe.data.pack_tokens))
    packs_per_step = world_size * accumulation_steps
    arguments = create_training_arguments(
        recipe,
        device,
        bf16=uses_bfloat16,
        gradient_accumulation_steps=accumulation_steps,
        dataloader_num_workers=recipe.data.workers,
        deepspeed=zero3.create_config(vlm) if recipe.zero3 else None,
    )
    packer = _create_packer(recipe, vlm, arguments)
    arguments.max_steps = recipe.optimizer.steps or _estimate_steps_per_pass(packer, packs_per_step)
    loss = VlmLoss(vlm)
    if recipe.zero3:
        zero3.register_output_head(loss)
    collator = Collator(vlm.chat, vlm.hf_model.config.image_token_id)
    trainer = _PackTrainer(model=loss, args=arguments, data_collator=collator)
    trainer.packer = packer
    trainer.model_accepts_loss_kwargs = True
    attention_name = "FlashAttention 2" if uses_flash_attention else "SDPA"
    trainer.accelerator.print(
        f"{arguments.max_steps} steps of {packs_per_step} packs, on {world_size} x {device.type} "
        f"in {'bfloat16' if uses_bfloat16 else 'float32'}, with {attention_name}"
    )
    run_trainer(trainer)

    report = Report()
    for counts in gather_object([packer.report.counts]):
        report.counts.update(counts)
    with zero3.gather_parameters(loss) if recipe.zero3 else nullcontext():
        if trainer.is_world_process_zero():
            if adapters:
                adapters.merge_and_unload()
            publish_checkpoint(recipe, vlm, partial(checkpoint.save_checkpoint, vlm))
    return report
