"""Queries: phrases, clicks and 2D boxes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from la3d.errors import InvalidQueryError
from la3d.geometry.boxes_2d import get_box_sizes
from la3d.geometry.camera import Camera

MAX_PHRASES = 100
MAX_PHRASE_LENGTH = 200  # characters
MAX_REGIONS = 300  # clicks and boxes together
MIN_BOX_SIDE_PX = 1.0
MAX_BOXES_PER_SEQUENCE = 8  # of a trained VLM
DEFAULT_THRESHOLD = 0.3


def _normalize_phrase(phrase: str) -> str:
    if len(phrase) > MAX_PHRASE_LENGTH:
        raise InvalidQueryError(
            f"a phrase has {len(phrase)} characters; the limit is {MAX_PHRASE_LENGTH}"
        )
    printable = "".join(c if c.isprintable() else " " for c in phrase)
    if not any(character.isalnum() for character in printable):
        raise InvalidQueryError("a phrase is empty: it has no letter or digit")
    return " ".join(printable.split())


def split_phrases(text: str) -> list[str]:
    """Split at commas, semicolons and line ends. Raise InvalidQueryError if `text` is too long."""
    limit = MAX_PHRASES * MAX_PHRASE_LENGTH
    if len(text) > limit:
        raise InvalidQueryError(f"the text has {len(text)} characters; the limit is {limit}")
    parts = [part.strip() for line in text.splitlines() for part in re.split("[,;]", line)]
    return list(filter(None, parts)) or [""]


@dataclass(frozen=True)
class BoxPrompt:
    """A 2D box to lift to 3D."""

    box: tuple[float, float, float, float]
    """x1 y1 x2 y2, in pixels."""
    name: str = ""
    """The object's name. If empty, the model predicts it."""
    score: float = 1.0
    """The confidence of the detector that gave the box, from 0 to 1. It scales the result's."""
    id: str = ""
    """Copied to the result."""


@dataclass(frozen=True, kw_only=True)
class Query:
    """Any mix of phrases, clicks and boxes, in the pixels of the image given with it.

    Raises:
        InvalidQueryError: It is empty, exceeds a limit, or has an empty phrase.
    """

    phrases: Sequence[str] = ()
    clicks: Sequence[tuple[float, float]] = ()
    boxes: Sequence[BoxPrompt] = ()

    def __post_init__(self) -> None:
        if isinstance(self.phrases, str):
            raise InvalidQueryError("phrases must be a list; Query.from_text takes one string")
        for description, count, limit in (
            ("phrases", len(self.phrases), MAX_PHRASES),
            ("clicks and boxes", len(self.clicks) + len(self.boxes), MAX_REGIONS),
        ):
            if count > limit:
                raise InvalidQueryError(
                    f"the query has {count} {description}; the limit is {limit}"
                )
        if not (len(self.phrases) or len(self.clicks) or len(self.boxes)):
            raise InvalidQueryError("the query is empty: it has no phrase, click or box")
        for prompt in self.boxes:
            if not 0 <= prompt.score <= 1:
                raise InvalidQueryError(f"a box's score must be from 0 to 1, not {prompt.score:g}")
        boxes = [
            replace(prompt, name=_normalize_phrase(prompt.name) if prompt.name.strip() else "")
            for prompt in self.boxes
        ]
        object.__setattr__(self, "phrases", tuple(map(_normalize_phrase, self.phrases)))
        object.__setattr__(self, "boxes", tuple(boxes))

    @classmethod
    def from_text(cls, text: str) -> "Query":
        """Create a query of the phrases in `text`, split at commas, semicolons and line ends."""
        return cls(phrases=split_phrases(text))

    def check_bounds(self, camera: Camera) -> None:
        """Raise InvalidQueryError for a click or a box that is outside the image of `camera`."""
        image = f"the {camera.width}x{camera.height} image"
        for u, v in self.clicks:
            if not (0 <= u < camera.width and 0 <= v < camera.height):
                raise InvalidQueryError(f"the click at ({u:g}, {v:g}) is outside {image}")
        for prompt in self.boxes:
            x1, y1, x2, y2 = prompt.box
            box = f"the box ({x1:g}, {y1:g}, {x2:g}, {y2:g})"
            if not (all(map(math.isfinite, prompt.box)) and x1 < x2 and y1 < y2):
                raise InvalidQueryError(f"{box} must be finite, with x1 < x2 and y1 < y2")
            if get_box_sizes(camera.clip_boxes(np.array(prompt.box))).min() < MIN_BOX_SIDE_PX:
                raise InvalidQueryError(f"{box} covers less than a pixel of {image}")
