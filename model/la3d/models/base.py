"""The interface between a model and the detector, which depends on no particular model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from la3d.core.frame import Frame
from la3d.core.query import Query
from la3d.decoding.backend import Transformer
from la3d.decoding.generation import Prefix
from la3d.sequence.formats.base import BoxEstimate, SequenceFormat
from la3d.sequence.grammar import DecodingConstraints
from la3d.utils.arrays import Array

WARM_UP_IMAGE_SHAPES = ((480, 640), (720, 1280))  # height and width in pixels


@dataclass(frozen=True, kw_only=True)
class ParsedPhrase:
    """A model's interpretation of one phrase."""

    text: str
    """The phrase as it was given. It labels the detections."""
    interpretation: str
    """A description for the user."""
    selector: str = ""
    """A key of `SELECTORS`, if only one of the matches is meant."""
    relation: str = ""
    """A key of `RELATIONS`, which a match must have to a match of `reference`."""
    reference: "ParsedPhrase | None" = None
    """The reference object. It has no relation of its own."""
    details: Any = None
    """Model-specific data for `build_prompts`."""


@dataclass(frozen=True, kw_only=True)
class PromptTarget:
    """The label and the origin of a decoded box."""

    label: str
    confidence: float
    prompt_index: int
    """An index into the query's phrases, then its clicks, then its boxes."""
    accepts_depth: bool = True
    """False if the depth image implies an implausible size."""


@dataclass(frozen=True, eq=False)
class Prompt:
    """One sequence to decode."""

    prefix: Prefix
    constraints: DecodingConstraints
    targets: list[PromptTarget]
    """One for each given 2D box, or a single one for all objects if none is given."""


class Model(Protocol):
    """A model that turns an image and a query into prompts for the decoding loop.

    Attributes:
        device: The device of its weights.
        precision: The precision of most of its weights, such as `int8`.
        transformer: Its language model, as the decoding loop runs it.
        format: The encoding of boxes as its tokens.
        is_depth_conditioned: Whether it takes the depth image as an input.
    """

    device: torch.device
    precision: str
    transformer: Transformer
    format: SequenceFormat
    is_depth_conditioned: bool

    @property
    def language_model(self) -> Any:
        """The `transformers` module. In a VLM, its layers may be `DecoderLayer`s."""

    def compute_log_depth_variance(self, estimate: BoxEstimate, /) -> float:
        """Return the log depth variance of `estimate`, plus the error that the decoder omits."""

    def warm_up(self) -> None:
        """Prepare for the input shapes that a single query would not exercise."""

    def compute_logits(self, hidden: Tensor, allowed: Sequence[int]) -> Tensor:
        """Return the logits of the ascending `allowed` tokens for a (width,) `hidden` state."""

    def encode_image(self, image: Array) -> Any:
        """Return the features of a (height, width, 3) uint8 RGB `image`, for `build_prompts`."""

    def parse_phrase(self, phrase: str) -> ParsedPhrase:
        """Interpret `phrase`. Raise InvalidQueryError if the model does not support it."""

    def build_prompts(
        self,
        features: Any,
        frame: Frame,
        query: Query,
        phrases: Sequence[ParsedPhrase],
        threshold: float,
        /,
    ) -> Iterator[Prompt]:
        """Yield the sequences to decode for `query`.

        Args:
            features: The result of `encode_image` for the image of `frame`.
            frame: The undistorted image, camera and depth.
            query: The query, in the pixels of `frame`.
            phrases: The result of `parse_phrase` for each of the query's phrases.
            threshold: Matches with a lower confidence may be omitted.
        """
