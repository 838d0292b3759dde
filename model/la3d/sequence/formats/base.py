"""The interface of a sequence format, which maps boxes to numbers and numbers to tokens."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.sequence.layout import Layout
from la3d.utils.arrays import Array

BOX_GRID_SIZE = 1000  # quantization steps of a 2D box's edge across the image

T = TypeVar("T")
Tokens = Sequence[int]
GrammarRule = Generator[Tokens, tuple[int, Array], T]
"""Yields the allowed tokens, and is sent the selected token and the probabilities of them all."""


class Delimiter(Enum):
    """A structural element of a sequence."""

    FIRST = auto()
    """Opens the first object."""
    NEXT = auto()
    """Opens each later object."""
    END = auto()
    NO_OBJECT = auto()
    NO_2D_BOX = auto()
    """The empty response in 2D pretraining."""


class NumberField(NamedTuple):
    """One of an object's 13 numbers, and whether it is the first or last of its 2D or 3D box."""

    field_index: int
    is_first: bool
    is_last: bool


@dataclass(frozen=True, eq=False)
class BoxEstimate:
    """A decoded box with its uncertainty.

    Attributes:
        box_2d: (4,) corners in pixels.
        box: The 3D box in the optical frame.
        covariance: (6, 6): the center in metres, then rotations about the camera's axes in radians.
    """

    box_2d: Array
    box: Box3D
    covariance: Array

    @property
    def log_depth_variance(self) -> float:
        """The variance of the center's log depth, to first order."""
        return float(self.covariance[2, 2] / self.box.center[2] ** 2)

    def rescale(self, log_scale: float, log_depth_variance: float) -> "BoxEstimate":
        """Scale by exp(`log_scale`) about the camera, and set the variance of the log depth.

        The box's projection does not change.
        """
        box = self.box
        scale = np.exp(log_scale)
        covariance = self.covariance.copy()
        variance_change = log_depth_variance - self.log_depth_variance
        covariance[:3, :3] += variance_change * np.outer(box.center, box.center)
        covariance[:3, :3] *= scale**2
        scaled_box = Box3D(scale * box.center, scale * box.dimensions, box.rotation)
        return BoxEstimate(self.box_2d, scaled_box, covariance)


class SequenceFormat(Protocol):
    """An encoding of objects as tokens. `is_anchored` means that the 2D box precedes the 3D box."""

    @property
    def layout(self) -> Layout:
        """The order of objects and of their fields."""

    def get_delimiter_tokens(self, delimiter: Delimiter) -> Sequence[Tokens]:
        """Return the accepted tokenizations of `delimiter`. Training uses the first."""

    def tokenize_click(self, point: Array) -> Tokens:
        """Return the tokens that open the response to a click at `point`, in image fractions."""

    def tokenize_number(self, field: NumberField, value: float) -> Tokens:
        """Return the tokens of `value`, limited to the range of `field`."""

    def get_token_ranges(self, field_indices: list[int]) -> list[range]:
        """Return each field's tokens if a number is a single token, else an empty list."""

    def decode_number(
        self, field: NumberField, grid_range: range | None
    ) -> GrammarRule[tuple[float, float]]:
        """Parse a value and its variance. `grid_range` limits a 2D box's edge, in grid steps."""

    def encode_box(self, box_2d: Array, box: Box3D, camera: Camera, is_anchored: bool) -> Array:
        """Return the (13,) numbers of `box` and its (4,) `box_2d` in pixels."""

    def decode_box(
        self, numbers: Array, variances: Array, camera: Camera, is_anchored: bool
    ) -> BoxEstimate:
        """Invert `encode_box`. `numbers` is NaN for the fields that the layout omits."""


def choose_token_run(options: Mapping[tuple[int, ...], T]) -> GrammarRule[tuple[T, float]]:
    """Parse one key of the prefix-free `options`, and return its value and its probability."""
    runs = list(options)
    probability = 1.0
    position = 0
    while len(runs[0]) > position:
        allowed = sorted({run[position] for run in runs})
        token, probabilities = yield allowed
        probability *= float(probabilities[allowed.index(token)])
        runs = [run for run in runs if run[position] == token]
        position += 1
    return options[runs[0]], probability
