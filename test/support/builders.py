"""Strategies and small builders that several test files use."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from la3d import Box3D, BoxPrompt, Camera, Detection, Query
from la3d.cli.main import main
from la3d.data import toys
from la3d.data.readers.registry import read_annotations
from la3d.io.images import read_image

RECIPES = Path(__file__).parents[2] / "model" / "recipes"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOTORCYCLE_BOX = (95.0, 75.0, 685.0, 455.0)
VGA = Camera(fx=500, fy=510, cx=322, cy=236, width=640, height=480)
rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def create_box(center=(0, 0, 0), dimensions=(1, 1, 1), rotation_vector=(0, 0, 0)):
    rotation = Rotation.from_rotvec(rotation_vector).as_matrix()
    return Box3D(np.array(center, float), np.array(dimensions, float), rotation)


def create_random_box(rng, center=(0, 0, 0)):
    return create_box(
        center + rng.uniform(-0.5, 0.5, 3), rng.uniform(0.3, 2, 3), rng.normal(0, 2, 3)
    )


def create_detection(box_3d, box_2d=(10, 20, 110, 220), prompt=0):
    return Detection(
        label="chair",
        score=0.5,
        box_2d=np.array(box_2d, float),
        box=box_3d,
        covariance=np.diag([1.0, 2, 3, 4, 5, 6]),
        measured=False,
        prompt=prompt,
    )


def encode_bytes(text):
    """A tokenizer of one token a byte."""
    return tuple(text.encode())


def feed_tokens(grammar, tokens):
    """Feed a grammar these tokens, which must be all of one of its paths."""
    for token in tokens:
        assert token in grammar.allowed
        grammar.accept(token, np.equal(grammar.allowed, token).astype(float))
    assert not grammar.allowed
    return grammar


def run_cli(*arguments):
    """The `la3d` command, in this process. Returns its exit status."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code or 0


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def measure_smoke_error(detector, directory):
    """The median error in log size, on blocks held out from the smoke recipe."""
    errors = []
    annotations = read_annotations(toys.draw(directory, 10, seed=5))
    for image in annotations.images:
        label = image.labels[0]
        prompt = BoxPrompt(
            tuple(label.get_box_2d("trunc")), annotations.categories[label.category_id]
        )
        [detection] = detector.detect(read_image(image.path), image.camera, Query(boxes=[prompt]))
        errors.append(np.abs(np.log(detection.box.dimensions / label.box.dimensions)).max())
    return np.median(errors)
