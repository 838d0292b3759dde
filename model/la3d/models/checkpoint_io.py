"""Checkpoint manifests, and safe loading of `transformers` weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils import logging

from la3d.errors import InputError
from la3d.sequence.layout import LAYOUT_CHOICES, Layout

MANIFEST_FILE_NAME = "la3d.json"
MANIFEST_VERSION = 1
MODEL_TYPES = ("edge", "vlm")
MAX_CAUSE_CHARACTERS = 300


def write_manifest(directory: Path, model_type: str, layout: Layout, **details: Any) -> None:
    """Write the manifest of a checkpoint in `directory`. `details` are additional JSON keys."""
    manifest = {"version": MANIFEST_VERSION, "model": model_type, **asdict(layout), **details}
    (directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest) + "\n", "utf-8")


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest in `directory`. Raise InputError if it is invalid or unsupported."""
    with catch_loading_errors(directory):
        manifest = dict(json.loads((directory / MANIFEST_FILE_NAME).read_bytes()))
        model_type = manifest["model"]
        version = manifest["version"]
        if model_type not in MODEL_TYPES or version != MANIFEST_VERSION:
            raise ValueError(f"this release cannot read model and version {(model_type, version)}")
        return manifest


def get_layout(manifest: dict[str, Any]) -> Layout:
    """Return the layout in `manifest`, with defaults for missing keys."""
    return Layout(**{name: manifest[name] for name in LAYOUT_CHOICES if name in manifest})


@contextmanager
def catch_loading_errors(source: object) -> Iterator[None]:
    """Convert the errors that invalid model files cause to an InputError that names `source`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_CAUSE_CHARACTERS]
        raise InputError(f"cannot load a model from {source}: {cause}") from error


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide the progress bars and logs of loading and saving weights, but not of downloads."""
    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(
        lambda factory, args, options: factory(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)
        logging.set_verbosity(previous_verbosity)


def load_weights(model_class: Any, name: str, **options: Any) -> Any:
    """Call `model_class.from_pretrained(name, **options)` with safetensors and no remote code.

    Raises:
        ValueError: The checkpoint lacks weights, which would otherwise stay random.
    """
    with silence_transformers():
        model, loading_info = model_class.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ValueError(f"{name} lacks {len(missing_keys)} weights, such as {missing_keys[0]}")
    return model
