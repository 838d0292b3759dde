"""Downloads and loads the hub encoders, pinned so that upstream changes cannot alter results."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from la3d.errors import InputError
from la3d.models.checkpoint_io import load_weights
from la3d.utils.arrays import Array

# A source is a hub repository and a revision.
DETR = ("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b")
DINO = ("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
SIGLIP = ("google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed")
SOURCES = (DETR, DINO, SIGLIP)
FILES = ("config.json", "model.safetensors")
TOKENIZER_FILES = ("spiece.model", "tokenizer_config.json", "special_tokens_map.json")

# The RGB mean and standard deviation, for values from 0 to 1.
IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SIGLIP_STATISTICS = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def download_encoder(source: tuple[str, str]) -> Path:
    """Return the local directory of `source`. Cached files need no network.

    Raises:
        InputError: A file is not cached, and the hub is unreachable.
    """
    repository, revision = source
    file_names = FILES + (TOKENIZER_FILES if source == SIGLIP else ())
    try:
        paths = [hf_hub_download(repository, name, revision=revision) for name in file_names]
    except OSError as error:
        repositories = ", ".join(name for name, _ in SOURCES)
        raise InputError(
            f"`edge` needs {repositories} from the Hugging Face hub (1.1 GB), and cannot download "
            f"{repository}: run `la3d fetch` once with network access ({type(error).__name__})"
        ) from error
    return Path(paths[0]).parent


def read_class_names(source: Any) -> list[str]:
    """Return a detector's class names by index. `source` is as for `load_encoder`."""
    if isinstance(source, tuple):
        config = json.loads((download_encoder(source) / "config.json").read_bytes())
        names = {int(index): name for index, name in config["id2label"].items()}
    else:
        names = source.id2label
    return [names[index] for index in range(len(names))]


def load_encoder(model_class: Any, source: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Load a frozen `transformers` model.

    Args:
        model_class: Its class.
        source: A hub repository and revision, or a `transformers` config for random weights.
        device: The device of its weights.
        dtype: The dtype of its weights.
    """
    if isinstance(source, tuple):
        model = load_weights(model_class, str(download_encoder(source)), dtype=dtype)
    else:
        model = model_class(source).to(dtype)
    return model.to(device).eval().requires_grad_(False)


@cache
def _scale_to_uint8_range(statistics: Any, device: torch.device) -> Tensor:
    return torch.tensor(statistics, device=device) * 255


def normalize_images(images: list[Array], statistics: Any, device: torch.device) -> Tensor:
    """Convert uint8 RGB `images` to a (n, 3, height, width) batch, normalized by `statistics`."""
    mean, std = _scale_to_uint8_range(statistics, device)
    batch = torch.from_numpy(np.stack(images)).to(device)
    return ((batch - mean) / std).permute(0, 3, 1, 2)
