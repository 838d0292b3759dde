"""The file format of VLM training data. Boxes are numeric, so it suits every sequence format."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from la3d.data.curation.entries import check_version, parse_boxes
from la3d.data.fields import (
    Record,
    check_record,
    check_strings,
    get_array,
    get_integer,
    get_list,
    get_records,
    get_string,
)
from la3d.data.readers.omni3d import parse_camera
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.utils.arrays import Array
from la3d.utils.filesystem import get_relative_path
from la3d.utils.report import check_condition

CONVERSATION_FORMAT_VERSION = 1
PROMPT_TYPES_3D = ("text", "box", "click")


@dataclass(frozen=True, kw_only=True, eq=False)
class Turn:
    """A prompt and its target response."""

    prompt_type: str
    """`text`, `box` or `click` for 3D boxes; `2d` for 2D boxes; `chat` for free text."""
    text: str = ""
    names: tuple[str, ...] = ()
    """For `box` prompts: one name for each box, which may be empty."""
    click: Array | None = None
    """(2,) pixels."""
    boxes_2d: Array
    """(n, 4) pixels."""
    boxes: Box3D | None = None
    answer: str = ""
    """The response of a `chat` turn."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Conversation:
    """The turns about one image, or about none."""

    image: Path | None
    size: tuple[int, int]
    """The image's (width, height) in pixels."""
    camera: Camera | None
    turns: list[Turn]


def format_conversation(
    conversation_id: str,
    image_path: Path | None,
    size: tuple[int, int],
    turns: list[Record],
    output_path: Path,
) -> Record:
    """Return a record for `output_path`. `size` is the image's (width, height) in pixels."""
    record: Record = {"version": CONVERSATION_FORMAT_VERSION, "id": conversation_id}
    if image_path:
        record["image"] = get_relative_path(image_path, output_path)
        record["width"], record["height"] = size
    record["turns"] = turns
    return record


def _parse_turn(record: Record) -> Turn:
    prompt_type = record["kind"]
    if prompt_type == "chat":
        text = get_string(record, "text")
        answer = get_string(record, "answer")
        return Turn(prompt_type=prompt_type, text=text, answer=answer, boxes_2d=np.zeros((0, 4)))
    if prompt_type == "2d":
        boxes_2d = get_array(record, "boxes_2d", len(get_list(record, "boxes_2d")), 4)
        check_condition(np.isfinite(boxes_2d).all(), "boxes_2d is not finite")
        return Turn(prompt_type=prompt_type, text=get_string(record, "text"), boxes_2d=boxes_2d)
    check_condition(prompt_type in PROMPT_TYPES_3D, f"unknown kind {prompt_type!r}")
    boxes_2d, boxes = parse_boxes(record)
    if prompt_type == "text":
        text = get_string(record, "text")
        return Turn(prompt_type=prompt_type, text=text, boxes_2d=boxes_2d, boxes=boxes)
    if prompt_type == "box":
        names = check_strings(record["names"], "names")
        check_condition(0 < len(boxes_2d) == len(names), "names must have one item for each box")
        return Turn(prompt_type=prompt_type, names=tuple(names), boxes_2d=boxes_2d, boxes=boxes)
    click = get_array(record, "click", 2)
    is_valid = len(boxes_2d) == 1 and np.isfinite(click).all()
    check_condition(is_valid, "a click turn must have a finite click and exactly one box")
    return Turn(prompt_type=prompt_type, click=click, boxes_2d=boxes_2d, boxes=boxes)


def parse_conversation(record: Record, source_path: Path) -> Conversation:
    """Parse one line of the file `source_path`, to which its image path is relative.

    Raises:
        KeyError: A required field is missing.
        ValueError: A field is invalid, or the version is unsupported.
    """
    check_version(check_record(record), CONVERSATION_FORMAT_VERSION)
    turns = [_parse_turn(turn) for turn in get_records(record, "turns")]
    check_condition(turns, "turns is empty")
    if all(turn.prompt_type == "chat" for turn in turns) and "image" not in record:
        return Conversation(image=None, size=(0, 0), camera=None, turns=turns)
    return Conversation(
        image=source_path.parent / get_string(record, "image"),
        size=(get_integer(record, "width"), get_integer(record, "height")),
        camera=parse_camera(record) if any(turn.boxes for turn in turns) else None,
        turns=turns,
    )
