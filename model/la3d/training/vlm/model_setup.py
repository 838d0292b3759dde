"""Loading a recipe's initial model and preparing it for training."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from la3d.errors import InputError
from la3d.models import checkpoint_io
from la3d.models.loading import is_edge_checkpoint, resolve_model_directory
from la3d.models.vlm import checkpoint
from la3d.models.vlm.network import Vlm
from la3d.models.vlm.paper_model import compose_model
from la3d.training.recipe import VlmRecipe


def load_initial_model(recipe: VlmRecipe, dtype: torch.dtype) -> Vlm:
    """Return `model.start` or `model.compose` with the recipe's layout, or raise InputError."""
    settings = recipe.model
    layout = recipe.sequence
    if settings.start is None:
        assert settings.compose
        with checkpoint_io.catch_loading_errors("model.compose"):
            return Vlm(*compose_model(settings.compose, dtype), layout)
    directory = resolve_model_directory(settings.start)
    if is_edge_checkpoint(directory):
        raise InputError(
            f"model.start={settings.start} is not a VLM; fine-tune it with a recipe of kind=edge"
        )
    initial_vlm = checkpoint.load_checkpoint(directory, dtype, **settings.processor)
    vlm = Vlm(initial_vlm.hf_model, initial_vlm.chat.processor, layout)
    if initial_vlm.layout and initial_vlm.layout.format == layout.format:
        vlm.added = initial_vlm.added
    return vlm


def add_adapters(vlm: Vlm, rank: int) -> Any:
    """Add LoRA adapters of `rank` to the decoder, and return peft's `LoraModel`.

    Only the adapters, the projector and the added tokens remain trainable.
    """
    from peft import LoraConfig, LoraModel

    hf_model = vlm.hf_model
    decoder = hf_model.get_decoder()
    pretrained = (decoder, hf_model.get_encoder(modality="image"), hf_model.get_output_embeddings())
    frozen = {parameter for module in pretrained for parameter in module.parameters()}
    projector = [parameter for parameter in hf_model.parameters() if parameter not in frozen]
    targets = [name for name, module in decoder.named_modules() if isinstance(module, nn.Linear)]
    hf_model.requires_grad_(False)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    adapters = LoraModel(decoder, config, "default")
    for parameter in projector:
        parameter.requires_grad_(True)
    for parameter in vlm.parameters():
        if parameter.requires_grad:  # bfloat16 would round small updates to zero
            parameter.data = parameter.data.float()
    return adapters


def enable_flash_attention(vlm: Vlm, device: torch.device) -> bool:
    """Use FlashAttention 2 on CUDA if the `flash-attn` extra is installed; return whether it is.

    The fallback is PyTorch's SDPA, which separates a pack's samples with a dense mask.
    """
    is_available = device.type == "cuda" and find_spec("flash_attn") is not None
    if is_available:
        vlm.hf_model.set_attn_implementation("flash_attention_2")
    return is_available
