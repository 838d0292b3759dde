"""Reproducible images and prompts for benchmarks."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
import torch
from skimage import data

from la3d.core.categories import load_categories
from la3d.core.frame import Frame
from la3d.core.query import DEFAULT_THRESHOLD, BoxPrompt, Query
from la3d.decoding.generation import decode_sequences
from la3d.geometry.camera import Camera
from la3d.models.base import Model, Prompt
from la3d.sequence.grammar import Grammar
from la3d.utils.arrays import Array

SAMPLES = (
    ("stereo_motorcycle", ("motorcycle", "bench", "cardboard box")),
    ("coffee", ("cup", "spoon", "saucer")),
    ("astronaut", ("person", "tie", "helmet")),
    ("stereo_motorcycle", ("bicycle", "motorcycle", "shelf")),
    ("chelsea", ("dog", "cat", "pillow")),
)
"""The names of scikit-image's sample images, each with its phrases."""


@dataclass(frozen=True, eq=False)
class BenchmarkImage:
    """A calibrated RGB image, with phrases to query."""

    image: Array
    camera: Camera
    phrases: tuple[str, str, str]
    """Two of COCO's classes, and one name that is not among them."""


@cache
def _load_sample_image(name: str) -> Array:
    image = getattr(data, name)()
    return image[0] if isinstance(image, tuple) else image  # the left image of a stereo pair


def create_benchmark_image(index: int, width: int = 640, height: int = 480) -> BenchmarkImage:
    """Return a crop of a sample image. `index` selects the sample, and seeds crop and camera."""
    rng = np.random.default_rng(index)
    name, phrases = SAMPLES[index % len(SAMPLES)]
    top, bottom, left, right = rng.integers(1, 40, 4)
    crop = _load_sample_image(name)[top:-bottom, left:-right]
    camera = Camera.from_fov(rng.uniform(45, 80), width, height)
    return BenchmarkImage(cv2.resize(crop, (width, height)), camera, phrases)


@torch.inference_mode()
def create_random_prompts(model: Model, box_count: int, rng: np.random.Generator) -> list[Prompt]:
    """Return prompts for `box_count` named boxes on noise, which decodes as fast as any image."""
    camera = Camera.from_fov(rng.uniform(40, 90), 640, 480)
    frame = Frame.from_image(rng.integers(0, 256, (480, 640, 3), np.uint8), camera, None)
    corners = rng.uniform(0, 300, (box_count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 180, (box_count, 2))]).tolist()
    names = rng.choice(list(load_categories()), box_count).tolist()
    query = Query(boxes=[BoxPrompt(*pair) for pair in zip(boxes, names, strict=True)])
    features = model.encode_image(frame.image)
    return list(model.build_prompts(features, frame, query, [], DEFAULT_THRESHOLD))


def decode_tokens(model: Model, prompts: list[Prompt]) -> list[list[int]]:
    """Return the tokens that `decode_sequences` generates for each prompt."""
    grammars = [Grammar(prompt.constraints, model.format) for prompt in prompts]
    prefixes = [prompt.prefix for prompt in prompts]
    list(decode_sequences(model.transformer, model.compute_logits, prefixes, grammars))
    return [grammar.tokens for grammar in grammars]
