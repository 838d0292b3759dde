"""A VLM checkpoint: a `transformers` model directory, with `la3d.json` and `la3d.safetensors`."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from safetensors.torch import save as serialize
from transformers import AutoModelForImageTextToText, AutoProcessor

from la3d.models import checkpoint_io
from la3d.models.vlm import paper_model  # noqa: F401  (registers the paper's model)
from la3d.models.vlm.network import Vlm

ADDED_TOKENS_FILE_NAME = "la3d.safetensors"


def save_checkpoint(vlm: Vlm, directory: Path) -> None:
    """Write `vlm`, which must have a layout, to `directory`."""
    assert vlm.layout
    with checkpoint_io.silence_transformers():
        vlm.hf_model.save_pretrained(directory)
    vlm.chat.processor.save_pretrained(directory)
    (directory / ADDED_TOKENS_FILE_NAME).write_bytes(serialize(vlm.added.state_dict()))
    checkpoint_io.write_manifest(directory, "vlm", vlm.layout)


def load_hf_model(directory: Path, dtype: torch.dtype, **processor_options: Any) -> tuple[Any, Any]:
    """Return the `transformers` model in `directory`, and its processor with `processor_options`.

    Raises:
        InputError: A file is invalid, or the processor lacks one of the options.
    """
    with checkpoint_io.catch_loading_errors(directory), checkpoint_io.silence_transformers():
        processor = AutoProcessor.from_pretrained(directory, trust_remote_code=False)
        for key, value in processor_options.items():
            owners = [part for part in (processor, processor.image_processor) if hasattr(part, key)]
            if not owners:
                raise ValueError(f"the processor has no setting {key!r}")
            for owner in owners:
                setattr(owner, key, value)
        model_class = AutoModelForImageTextToText
        return checkpoint_io.load_weights(model_class, str(directory), dtype=dtype), processor


def load_checkpoint(directory: Path, dtype: torch.dtype, **processor_options: Any) -> Vlm:
    """Like `load_hf_model`, but return a `Vlm`. Without a manifest, its layout is None."""
    with checkpoint_io.catch_loading_errors(directory):
        layout = None
        if (directory / checkpoint_io.MANIFEST_FILE_NAME).exists():
            layout = checkpoint_io.get_layout(checkpoint_io.read_manifest(directory))
        vlm = Vlm(*load_hf_model(directory, dtype, **processor_options), layout)
        if layout:
            vlm.added.load_state_dict(load_file(directory / ADDED_TOKENS_FILE_NAME))
        return vlm
