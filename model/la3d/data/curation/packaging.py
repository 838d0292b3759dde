"""Stage II: converts an image's entries to conversations of one prompt and one response."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import numpy as np

from la3d.core.query import MAX_BOXES_PER_SEQUENCE
from la3d.data.curation.conversations import format_conversation
from la3d.data.curation.entries import BOX_LIST_FIELDS, Entry
from la3d.data.curation.negatives import MAX_NEGATIVES_PER_IMAGE, NegativeSampler
from la3d.data.fields import Record
from la3d.geometry.boxes_2d import get_box_areas, get_box_centers, get_box_sizes
from la3d.utils.report import Report

NAMED_BOX_PROBABILITY = 0.8
CLICK_OFFSET_STD = 0.15  # fraction of the box's size
MAX_CLICK_OFFSET = 0.45  # fraction of the box's size
MAX_OCCLUDER_AREA_RATIO = 4  # a nearer box above this ratio is a support, such as a table
POSITIVE_COUNT_KEY = "conversations with objects"
NEGATIVE_COUNT_KEY = "conversations with none"

_ObjectReference = tuple[Entry, int]
"""An entry, and the index of one of its objects."""


def _list_objects(entries: list[Entry]) -> list[_ObjectReference]:
    return [(entry, index) for entry in entries for index in range(len(entry.boxes_2d))]


def _format_turn(prompt_type: str, objects: list[_ObjectReference], **prompt: object) -> Record:
    boxes = {key: [entry.record[key][index] for entry, index in objects] for key in BOX_LIST_FIELDS}
    return {"kind": prompt_type, **prompt, **boxes}


def _generate_text_turns(entries: list[Entry]) -> Iterator[Record]:
    for entry in entries:
        yield _format_turn("text", _list_objects([entry]), text=entry.category)
        for index, phrases in enumerate(entry.expressions):
            for phrase in phrases:
                yield _format_turn("text", [(entry, index)], text=phrase)


def _generate_box_turns(entries: list[Entry], rng: np.random.Generator) -> Iterator[Record]:
    """Shuffle the objects, because a user's box prompts are unordered."""
    objects = _list_objects(entries)
    shuffled = [objects[index] for index in rng.permutation(len(objects))]
    for start in range(0, len(shuffled), MAX_BOXES_PER_SEQUENCE):
        batch = shuffled[start : start + MAX_BOXES_PER_SEQUENCE]
        names = [
            entry.category if rng.random() < NAMED_BOX_PROBABILITY else "" for entry, _ in batch
        ]
        yield _format_turn("box", batch, names=names)


def _generate_click_turns(entries: list[Entry], rng: np.random.Generator) -> Iterator[Record]:
    """Yield one click for each category, unless it is also in a nearer or smaller box."""
    boxes = np.concatenate([entry.boxes_2d for entry in entries])
    depths = np.concatenate([entry.boxes.center[:, 2] for entry in entries])
    areas = get_box_areas(boxes)
    for entry in entries:
        index = int(rng.integers(len(entry.boxes_2d)))
        target_box = entry.boxes_2d[index]
        target_area = get_box_areas(target_box)
        offset = rng.normal(0, CLICK_OFFSET_STD, 2).clip(-MAX_CLICK_OFFSET, MAX_CLICK_OFFSET)
        click = get_box_centers(target_box) + get_box_sizes(target_box) * offset
        contains_click = ((boxes[:, :2] <= click) & (click <= boxes[:, 2:])).all(axis=1)
        is_nearer = depths < entry.boxes.center[index, 2]
        is_occluder = is_nearer & (areas < MAX_OCCLUDER_AREA_RATIO * target_area)
        if not (contains_click & (is_occluder | (areas < target_area))).any():
            yield _format_turn("click", [(entry, index)], click=click.round(1).tolist())


@dataclass(frozen=True, kw_only=True)
class ConversationBuilder:
    """Builds Stage II records, with a random generator seeded for each image."""

    prompt_types: Collection[str]
    negative_sampler: NegativeSampler | None
    negative_fraction: float
    """The maximum fraction of all conversations that query an absent category."""
    seed: int
    output_path: Path

    def build_conversations(self, entries: list[Entry], report: Report) -> Iterator[Record]:
        """Yield the conversations of one image's `entries`.

        The running counts in `report` determine the ids and the number of negatives, so that a
        resumed run writes the same file.
        """
        first_entry = entries[0]
        rng = np.random.default_rng([self.seed, crc32(first_entry.record["image"].encode())])
        turns: list[Record] = []
        if "text" in self.prompt_types:
            turns += _generate_text_turns(entries)
        if "box" in self.prompt_types:
            turns += _generate_box_turns(entries, rng)
        if "click" in self.prompt_types:
            turns += _generate_click_turns(entries, rng)

        counts = report.counts
        first_index = counts[POSITIVE_COUNT_KEY] + counts[NEGATIVE_COUNT_KEY]
        counts[POSITIVE_COUNT_KEY] += len(turns)
        fraction = self.negative_fraction
        negative_limit = int(counts[POSITIVE_COUNT_KEY] * fraction / (1 - fraction))
        negative_count = min(negative_limit - counts[NEGATIVE_COUNT_KEY], MAX_NEGATIVES_PER_IMAGE)
        if self.negative_sampler and negative_count:
            present_names = first_entry.annotated_names
            absent_names = self.negative_sampler.sample_names(present_names, negative_count, rng)
            turns += [_format_turn("text", [], text=name) for name in absent_names]
            counts[NEGATIVE_COUNT_KEY] += len(absent_names)

        size = first_entry.camera.width, first_entry.camera.height
        for index, turn in enumerate(turns, first_index):
            conversation_id = f"{self.output_path.stem}-{index}"
            record = format_conversation(
                conversation_id, first_entry.image_path, size, [turn], self.output_path
            )
            yield record | {"K": first_entry.record["K"]}
