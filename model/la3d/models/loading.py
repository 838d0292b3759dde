"""Resolution of a model name to a directory, and loading of the model in it."""

import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from la3d.decoding.quantization import QUANTIZED_PROJECTIONS
from la3d.errors import InputError
from la3d.models.base import Model
from la3d.models.checkpoint_io import MANIFEST_FILE_NAME, catch_loading_errors, read_manifest
from la3d.models.edge import checkpoint as edge_checkpoint
from la3d.models.edge.encoders.onnx_session import HAS_INT8
from la3d.models.edge.grounding.image_features import Encoders
from la3d.models.edge.model import EdgeModel
from la3d.runtime.devices import get_inference_dtype, has_fp8, has_int4
from la3d.runtime.precision import PRECISIONS

CONFIG_FILE_NAME = "config.json"
MODEL_FILE_PATTERNS = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


def _is_model_directory(directory: Path) -> bool:
    """Return whether `directory` has a la3d checkpoint, or a VLM that `transformers` supports."""
    if (directory / MANIFEST_FILE_NAME).exists():
        return True
    if not (directory / CONFIG_FILE_NAME).exists():
        return False
    from transformers.models.auto import modeling_auto  # a slow import that `edge` does not need

    with catch_loading_errors(directory):
        model_type = json.loads((directory / CONFIG_FILE_NAME).read_bytes())["model_type"]
        return model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _download_model(name: str) -> Path:
    """Download the configuration, and then the weights only if the model is supported."""
    directory = Path(snapshot_download(name, allow_patterns=[MANIFEST_FILE_NAME, CONFIG_FILE_NAME]))
    if _is_model_directory(directory):
        snapshot_download(name, allow_patterns=MODEL_FILE_PATTERNS, ignore_patterns=["*/*"])
    return directory


def resolve_model_directory(name: str) -> Path:
    """Return the local directory of `name`: `edge`, a directory, or a hub name to download.

    Raises:
        InputError: The model does not exist, cannot be downloaded, or is not supported.
    """
    directory = edge_checkpoint.SHIPPED_DIRECTORY if name == "edge" else Path(name).expanduser()
    if not directory.is_dir():
        message = f"the model {name!r} is not `edge`, a directory, or available on the hub"
        if name.count("/") != 1:
            raise InputError(message)
        try:
            directory = _download_model(name)
        except (OSError, HFValidationError) as error:
            raise InputError(message) from error
    if not _is_model_directory(directory):
        raise InputError(
            f"{name} has no {MANIFEST_FILE_NAME}, nor the {CONFIG_FILE_NAME} of a "
            "`transformers` VLM"
        )
    return directory


def is_edge_checkpoint(directory: Path) -> bool:
    """Return whether `directory` has the manifest of an `edge` model."""
    has_manifest = (directory / MANIFEST_FILE_NAME).exists()
    return has_manifest and read_manifest(directory)["model"] == "edge"


def load_model(name: str, device: torch.device, precision: str) -> Model:
    """Load the model `name` (see `resolve_model_directory`) at one of PRECISIONS.

    Raises:
        InputError: The model cannot be loaded, or cannot run on `device` at `precision`.
    """
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if precision == "fp8" and not has_fp8(device):
        raise InputError(f"fp8 needs Triton and an Ada, Hopper or later GPU; device is {device}")
    if precision == "int4" and not has_int4(device):
        raise InputError(f"int4 needs an Ampere or later GPU; device is {device}")
    directory = resolve_model_directory(name)
    dtype = get_inference_dtype(device)
    if is_edge_checkpoint(directory):
        if precision in QUANTIZED_PROJECTIONS:
            raise InputError(f"precision {precision} is for VLMs, not for `edge`")
        if HAS_INT8 and device.type == "cpu" and precision == "auto":
            dtype = torch.int8
        checkpoint = edge_checkpoint.load_checkpoint(directory)
        return EdgeModel(checkpoint, Encoders.load(device, dtype), device)
    # At module level, these imports would slow the startup of `edge`.
    from la3d.models.vlm.checkpoint import load_checkpoint
    from la3d.models.vlm.model import VlmModel

    return VlmModel(load_checkpoint(directory, dtype), device, precision)
