"""Selects a dataset's categories and its held-out scenes."""

import re
from collections.abc import Iterable
from hashlib import sha256

from la3d.data.annotations import normalize_name
from la3d.errors import InputError

# Omni3D's 50 evaluated categories (Brazil et al. 2023).
BASE_CATEGORIES = """barrier, bathtub, bed, bicycle, bin, blinds, bookcase, books, bottle, box, bus,
    cabinet, camera, car, cereal box, chair, clothes, counter, cup, curtain, cyclist, desk, door,
    floor mat, lamp, laptop, machine, mirror, motorcycle, night stand, oven, pedestrian, picture,
    pillow, refrigerator, shelves, shoes, sink, sofa, stationery, stove, table, television, toilet,
    towel, traffic cone, trailer, truck, van, window"""
# The 22 categories that OVMono3D holds out (Yao et al. 2024).
NOVEL_CATEGORIES = """bag, board, cart, computer, drawers, dresser, fireplace, keyboard,
    kitchen pan, microwave, monitor, painting, phone, podium, potted plant, printer, rack,
    soundsystem, tissues, toys, tram, tray"""
CATEGORY_GROUPS = {"base": BASE_CATEGORIES, "novel": NOVEL_CATEGORIES}


def _parse_names(text: str) -> set[str]:
    return {normalize_name(name) for name in re.split("[,;]", text) if name.strip(" _")}


def select_categories(selection: str, dataset_names: Iterable[str]) -> set[str]:
    """Return the normalized `dataset_names` that `selection` includes.

    Args:
        selection: `all`, `base`, `novel`, or comma-separated category names.
        dataset_names: The dataset's category names.

    Raises:
        InputError: A listed name is not in the dataset, or the result is empty.
    """
    available_names = set(map(normalize_name, dataset_names))
    group = selection.strip().lower()
    if group == "all":
        return available_names
    requested_names = _parse_names(CATEGORY_GROUPS.get(group, selection))
    unknown_names = requested_names - available_names
    if unknown_names and group not in CATEGORY_GROUPS:
        raise InputError(f"the dataset has no category {min(unknown_names)!r}")
    selected_names = requested_names & available_names
    if not selected_names:
        raise InputError(f"the dataset has none of the categories {selection!r}")
    return selected_names


def select_held_out_scenes(scenes: Iterable[str], fraction: float, seed: int) -> set[str]:
    """Select `fraction` of the distinct `scenes`. Raise InputError if that is none or all."""
    shuffled = sorted(set(scenes), key=lambda scene: sha256(f"{seed} {scene}".encode()).digest())
    held_out_count = round(fraction * len(shuffled))
    if not 0 < held_out_count < len(shuffled):
        raise InputError(
            f"a held-out fraction of {fraction:g} of {len(shuffled)} scenes leaves one split empty"
        )
    return set(shuffled[:held_out_count])
