"""Formats the conversations of 2D pretraining: detection dialogues and general instructions."""

from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

import numpy as np

from la3d.data.annotations import normalize_name
from la3d.data.curation.conversations import format_conversation
from la3d.data.fields import Record, check_record, check_type, get_records, get_string
from la3d.data.readers.coco import AnnotatedImage2D, Box2D
from la3d.data.storage.resumable_writer import LINE_COUNT_KEY
from la3d.io.images import read_image_size
from la3d.utils.report import MISSING, Report, check_condition

MAX_NEGATIVES_PER_DIALOGUE = 10
USER_ROLES = ("human", "user")
ASSISTANT_ROLES = ("gpt", "assistant")


def format_dialogue(
    image: AnnotatedImage2D, output_path: Path, seed: int, report: Report
) -> Iterator[Record]:
    """Yield one conversation that queries the phrases of `image` and absent categories.

    An image whose file is missing, or that has no query, is counted in `report` and skipped.
    """
    if not image.path.is_file():
        report.record_error(MISSING, image.source_location, f"there is no image {image.path}")
        return
    rng = np.random.default_rng([seed, crc32(image.path.name.encode())])
    absent_indices = rng.permutation(len(image.absent))[:MAX_NEGATIVES_PER_DIALOGUE]
    negatives = {normalize_name(image.absent[index]): list[Box2D]() for index in absent_indices}
    queries = list((negatives | image.boxes).items())
    if not queries:
        report.counts["images without a query"] += 1
        return
    turns = []
    for index in rng.permutation(len(queries)):
        text, boxes = queries[index]
        turns.append({"kind": "2d", "text": text, "boxes_2d": np.round(sorted(boxes), 2).tolist()})
    conversation_id = f"{output_path.stem}-{report.counts[LINE_COUNT_KEY]}"
    yield format_conversation(conversation_id, image.path, image.size, turns, output_path)


def _parse_chat_turns(record: Record) -> list[Record]:
    messages = get_records(record, "conversations")
    roles = [get_string(message, "from").lower() for message in messages]
    texts = [get_string(message, "value") for message in messages]
    if len(messages) > 1 and roles[0] == "system":
        roles = roles[1:]
        texts = [f"{texts[0]}\n{texts[1]}", *texts[2:]]
    is_alternating = (
        all(role in USER_ROLES for role in roles[::2])
        and all(role in ASSISTANT_ROLES for role in roles[1::2])
        and len(roles) % 2 == 0
    )
    check_condition(
        roles and is_alternating, "conversations must alternate user and assistant messages"
    )
    return [
        {"kind": "chat", "text": prompt.replace("<image>", "").strip(), "answer": response.strip()}
        for prompt, response in zip(texts[::2], texts[1::2], strict=True)
    ]


def format_instruction(record: Record, image_directory: Path, output_path: Path) -> Record:
    """Convert a LLaVA `record` to a conversation. A system message prefixes the first prompt.

    Raises:
        ValueError: The roles do not alternate, or there are several images.
        OSError: The image in `image_directory` is missing or unreadable.
    """
    turns = _parse_chat_turns(check_record(record))
    file_name = record.get("image")
    if isinstance(file_name, list):
        check_condition(len(file_name) == 1, f"image must list 1 file, not {len(file_name)}")
        [file_name] = file_name
    image_path = None
    size = (0, 0)
    if file_name:
        image_path = image_directory / check_type(file_name, str, "image", "a string")
        size = read_image_size(image_path)
    return format_conversation(str(record.get("id", "")), image_path, size, turns, output_path)
