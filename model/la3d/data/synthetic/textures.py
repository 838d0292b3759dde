"""Generates random colors and textures, and simulates camera effects."""

import cv2
import numpy as np

from la3d.utils.arrays import Array

PATTERN_SIZE_PX = 128
PATTERN_NAMES = ("grain", "tiles", "facade", "books")
NAMED_COLORS = {
    "red": (0.75, 0.1, 0.1),
    "orange": (0.95, 0.48, 0.08),
    "yellow": (0.92, 0.85, 0.15),
    "green": (0.15, 0.55, 0.2),
    "blue": (0.12, 0.25, 0.75),
    "purple": (0.45, 0.15, 0.6),
    "pink": (0.95, 0.55, 0.7),
    "brown": (0.4, 0.24, 0.12),
    "black": (0.06, 0.06, 0.06),
    "white": (0.97, 0.97, 0.97),
}


def sample_color(rng: np.random.Generator) -> Array:
    """Sample (3,) RGB from 0 to 1. Most are desaturated, as real surfaces are."""
    tint = rng.normal(0, rng.choice([0.04, 0.15, 0.5]), 3) + (0.06, 0, -0.06)
    return (rng.uniform(0.08, 1) * np.exp(tint)).clip(0, 1)


def generate_pattern(name: str, rng: np.random.Generator) -> Array:
    """Generate a tileable (size, size, 4) uint8 RGBA texture. `name` is in `PATTERN_NAMES`."""
    shape = (PATTERN_SIZE_PX, PATTERN_SIZE_PX)
    smooth_noise = cv2.resize(rng.normal(size=(8, 8)), shape, interpolation=cv2.INTER_CUBIC)
    shade = 0.85 + rng.uniform(0, 0.05) * smooth_noise + rng.normal(0, rng.uniform(0, 0.08), shape)
    image = np.repeat(shade[..., None], 3, axis=2)
    if name == "tiles":
        image[:: rng.choice([16, 32, 64])] *= 0.6
        image[:, :: rng.choice([32, 64, 128])] *= 0.6
    elif name == "facade":
        top, left = rng.integers(20, 45, 2)
        image[top - 4 : 4 - top, left - 4 : 4 - left] = 1
        image[top:-top, left:-left] = 0.3 * sample_color(rng)
    elif name == "books":
        image *= 0.15
        for top in range(0, PATTERN_SIZE_PX, 43):
            for left in range(0, PATTERN_SIZE_PX, 4):
                image[top : top + rng.integers(20, 38), left : left + 3] = sample_color(rng)
    return (np.dstack([image, np.ones_like(shade)]).clip(0, 1) * 255).astype(np.uint8)


def apply_camera_effects(image: Array, rng: np.random.Generator) -> Array:
    """Apply random exposure, white balance, gamma, blur and noise to uint8 RGB `image`."""
    exposure = np.clip(rng.uniform(90, 145) / (image[::8, ::8].mean() + 1), 0.7, 2)
    gains = exposure * np.exp(rng.normal(0, 0.05, 3))
    lookup_table = (np.linspace(0, 1, 256)[:, None] * gains).clip(0, 1) ** rng.uniform(0.8, 1.3)
    image = cv2.LUT(image, (255 * lookup_table[None]).astype(np.uint8))
    image = cv2.GaussianBlur(image, (7, 7), rng.uniform(0.5, 1.8 if rng.random() < 0.2 else 1.1))
    noise = rng.integers(0, rng.integers(2, 12), image.shape, dtype=np.uint8)
    return cv2.add(image, noise)
