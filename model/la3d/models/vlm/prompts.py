"""The text and decoding constraints of each prompt type, for training and inference."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from la3d.core.query import MAX_BOXES_PER_SEQUENCE
from la3d.sequence.formats import qwen
from la3d.sequence.formats.base import BOX_GRID_SIZE
from la3d.sequence.formats.decimal_text import TextEncoder
from la3d.sequence.grammar import DecodingConstraints
from la3d.utils.arrays import Array

UNNAMED_LABEL = "object"
DETECT_2D_PROMPT = "Detect all the objects in the image that belong to the category set {}."
QWEN_FORMAT_INSTRUCTION = (
    " For each, give its 2D bounding box and then its 3D bounding box, nearest first. Output JSON: "
    '[{"bbox_2d": [x1, y1, x2, y2], "bbox_3d": [x_center, y_center, z_center, x_size, y_size, '
    'z_size, roll, pitch, yaw], "label": "category"}]'
)

TextPrompt = tuple[str, DecodingConstraints]


@dataclass(frozen=True)
class PromptBuilder:
    """Builds prompts for a model trained by `la3d train`. Coordinates are image fractions."""

    encode: TextEncoder
    max_boxes = MAX_BOXES_PER_SEQUENCE

    def build_phrase_prompt(self, phrase: str) -> TextPrompt:
        """Prompt for every match of `phrase`."""
        return f"Locate in 3D: {phrase}", DecodingConstraints()

    def build_click_prompt(self, point: Array) -> TextPrompt:
        """Prompt for the object at the (2,) `point`."""
        return "Locate the clicked object in 3D.", DecodingConstraints(click=point)

    def build_box_prompt(self, boxes: Array, names: Sequence[str]) -> TextPrompt:
        """Prompt for up to `max_boxes` (n, 4) `boxes`, whose `names` may be empty strings."""
        name_tokens = [self.encode(f" {name.lower() or UNNAMED_LABEL}") for name in names]
        return "Lift each box to 3D.", DecodingConstraints(boxes=boxes, names=name_tokens)


class QwenPromptBuilder(PromptBuilder):
    """Builds prompts for other VLMs, which need the coordinates and the format as text."""

    max_boxes = 1

    def build_phrase_prompt(self, phrase: str) -> TextPrompt:
        text = f"Find every match for this in the image: {phrase}."
        return self._build_prompt(text, phrase, DecodingConstraints())

    def build_click_prompt(self, point: Array) -> TextPrompt:
        text = f"Find the object at the point {_quantize_to_grid(point)}."
        return self._build_prompt(text, UNNAMED_LABEL, DecodingConstraints(click=point))

    def build_box_prompt(self, boxes: Array, names: Sequence[str]) -> TextPrompt:
        name = names[0] or UNNAMED_LABEL
        text = f"Find the {name} in the box {_quantize_to_grid(boxes[0])}."
        return self._build_prompt(text, name, DecodingConstraints(boxes=boxes))

    def _build_prompt(self, text: str, label: str, constraints: DecodingConstraints) -> TextPrompt:
        escaped_label = json.dumps(label, ensure_ascii=False)[1:-1]
        label_tokens = self.encode(qwen.LABEL_PREFIX + escaped_label)
        return text + QWEN_FORMAT_INSTRUCTION, replace(constraints, label=label_tokens)


def _quantize_to_grid(fractions: Array) -> list[int]:
    return list(np.round(fractions * BOX_GRID_SIZE).astype(int).tolist())
