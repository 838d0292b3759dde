"""Trains `edge`, from scratch or from a checkpoint, on synthetic scenes and a user's labels."""

import math
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer, set_seed

from la3d.errors import InputError
from la3d.models.edge.checkpoint import (
    SHIPPED_DIRECTORY,
    Checkpoint,
    load_checkpoint,
    load_shipped_embeddings,
    save_checkpoint,
)
from la3d.models.edge.grounding.patch_box_head import PatchBoxHead
from la3d.models.edge.grounding.vocabulary import get_known_names
from la3d.models.edge.lifting.network import EdgeNetwork
from la3d.models.loading import resolve_model_directory
from la3d.runtime.devices import get_fastest_dtype
from la3d.training.edge.dataset import EdgeBatches
from la3d.training.edge.feature_cache import encode_shards
from la3d.training.edge.loss import EdgeLoss
from la3d.training.edge.name_augmentation import NameSampler, embed_phrases, get_known_attributes
from la3d.training.edge.patch_boxes import PatchBoxBatches, PatchBoxLoss, encode_patch_shards
from la3d.training.edge.user_labels import encode_user_labels
from la3d.training.recipe import EdgeRecipe
from la3d.training.trainer import (
    create_training_arguments,
    get_progress_directory,
    get_world_size,
    prepare_output_directory,
    publish_checkpoint,
    run_trainer,
)
from la3d.utils.report import Report


def train_edge(recipe: EdgeRecipe, device: torch.device) -> Report:
    """Run `recipe` on `device`, and write the checkpoint to `recipe.output`.

    Every stage resumes after an interruption.

    Returns:
        The counts and the errors from reading the user's labels.

    Raises:
        InputError: An input is invalid, the output belongs to another run, or there are several
            processes.
    """
    if (world_size := get_world_size()) > 1:
        raise InputError(f"`edge` trains in one process, not {world_size}; run it without torchrun")
    initial_checkpoint = None
    if recipe.start:
        initial_checkpoint = load_checkpoint(resolve_model_directory(recipe.start), trainable=True)
    data = recipe.data
    prepare_output_directory(recipe, [data.labels] if data.labels else [])

    report = Report()
    label_paths: list[Path] = []
    user_names: list[str] = []
    if data.labels:
        label_paths, user_names = encode_user_labels(
            data.labels, get_progress_directory(recipe), data.label_views, device, report
        )
    scene_paths = encode_shards(_generate_shards(recipe, has_pixels=True), device)
    layout_paths = encode_shards(_generate_shards(recipe, has_pixels=False), device)

    if initial_checkpoint:
        network = initial_checkpoint.network
        names = initial_checkpoint.names
    else:
        names = get_known_names()
        network = _create_network(recipe, names, device)
    if recipe.outliner.steps:
        patch_box_head = _train_patch_box_head(recipe, device)
    else:
        patch_box_head = (initial_checkpoint or load_checkpoint(SHIPPED_DIRECTORY)).patch_box_head
    checkpoint = Checkpoint(network, patch_box_head, names, recipe.sequence)

    name_sampler = NameSampler(
        user_names, checkpoint.embeddings, network.expectations, data.folder, device
    )
    loss = EdgeLoss(network.requires_grad_(), recipe.sequence, _supports_bfloat16(device))
    batches = EdgeBatches(scene_paths, layout_paths, label_paths, name_sampler, recipe)
    _minimize_loss(loss, batches, recipe, device)
    publish_checkpoint(recipe, checkpoint.modules, partial(save_checkpoint, checkpoint))
    return report


def _supports_bfloat16(device: torch.device) -> bool:
    return get_fastest_dtype(device) == torch.bfloat16


def _generate_shards(recipe: EdgeRecipe, has_pixels: bool) -> list[Path]:
    """Return the annotation files of the rendered scenes, or of those without pixels."""
    data = recipe.data
    if not data.scenes:
        return []
    from la3d.data.synthetic.generate import generate_scenes  # fine-tuning needs no renderer

    count = data.scenes if has_pixels else data.layouts
    return generate_scenes(
        data.folder, count, assets=data.assets, seed=data.seed, pixels=has_pixels
    )


def _create_network(recipe: EdgeRecipe, names: list[str], device: torch.device) -> EdgeNetwork:
    """Create a network with random weights, and fit its size prior to the known `names`."""
    embeddings = embed_phrases(names, load_shipped_embeddings(), recipe.data.folder, device)
    set_seed(recipe.seed)
    network = EdgeNetwork(recipe.model, len(names), trainable=True)
    network.expectations.fit(embeddings, get_known_attributes())
    return network


def _train_patch_box_head(recipe: EdgeRecipe, device: torch.device) -> PatchBoxHead:
    shards = _generate_shards(recipe, has_pixels=True)
    shard_count = math.ceil(recipe.data.outline_share * len(shards))
    feature_paths = encode_patch_shards(shards[:shard_count], device)
    set_seed(recipe.seed)
    head = PatchBoxHead()
    loss = PatchBoxLoss(head, _supports_bfloat16(device))
    batches = PatchBoxBatches(feature_paths, recipe.outliner.steps, recipe.seed)
    output_directory = get_progress_directory(recipe) / "outliner"
    head_recipe = replace(recipe, output=output_directory, optimizer=recipe.outliner)
    _minimize_loss(loss, batches, head_recipe, device)
    return head


def _minimize_loss(loss: nn.Module, batches: Any, recipe: EdgeRecipe, device: torch.device) -> None:
    arguments = create_training_arguments(recipe, device)
    arguments.max_steps = len(batches)
    trainer = Trainer(
        model=loss, args=arguments, train_dataset=batches, data_collator=itemgetter(0)
    )
    trainer.model_accepts_loss_kwargs = False  # its keyword arguments are the decoder's inputs
    run_trainer(trainer)
