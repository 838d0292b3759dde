"""The `paper` format: `[x1,y1,x2,y2][x,y,z,w,h,l,a,b,c]` as text, with two decimals.

The center is in metres, so a model is valid only for intrinsics like those of its training set.
"""

from collections.abc import Sequence

import numpy as np

from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import (
    compute_heading,
    euler_angles_to_rotation,
    rotation_about_axis,
    rotation_to_euler_angles,
)
from la3d.sequence.formats import compact
from la3d.sequence.formats.base import BoxEstimate, Delimiter, NumberField, Tokens
from la3d.sequence.formats.decimal_text import DecimalTextFormat, Punctuation, TextEncoder
from la3d.sequence.layout import CENTER, DIMENSIONS, ROTATION, YAW, Layout
from la3d.utils.arrays import Array

PUNCTUATION = Punctuation(
    open_2d="[", open_3d="[", close="]", after_comma="", requires_trailing_zeros=True
)
DELIMITER_TEXTS = {Delimiter.FIRST: " ", Delimiter.NEXT: ",", Delimiter.NO_2D_BOX: "None"}


def normalize_angles(radians: Array) -> Array:
    """Map `radians` from [-pi, pi] to [0, 1]."""
    return radians / (2 * np.pi) + 0.5


class PaperFormat(DecimalTextFormat):
    """A `SequenceFormat` that adds only the control tokens of `compact`, from `first_token` on."""

    def __init__(self, layout: Layout, first_token: int, encode: TextEncoder) -> None:
        super().__init__(encode, PUNCTUATION, angle_range=range(101))
        self.layout = layout
        self._compact_format = compact.CompactFormat(layout, first_token)

    def get_delimiter_tokens(self, delimiter: Delimiter) -> Sequence[Tokens]:
        if delimiter in DELIMITER_TEXTS:
            return [self._encode(DELIMITER_TEXTS[delimiter])]
        return self._compact_format.get_delimiter_tokens(delimiter)

    def tokenize_click(self, point: Array) -> Tokens:
        x_tokens = self.tokenize_number(NumberField(0, is_first=True, is_last=False), point[0])
        y_tokens = self.tokenize_number(NumberField(1, is_first=False, is_last=True), point[1])
        return [self._compact_format.first_token + compact.CLICK, *x_tokens, *y_tokens]

    def encode_box(self, box_2d: Array, box: Box3D, camera: Camera, is_anchored: bool) -> Array:
        angles = rotation_to_euler_angles(box.rotation)
        if self.layout.is_yaw_only:
            angles[0] = compute_heading(box.rotation)
        fractions = box_2d / compact.get_image_scale(camera)
        return np.concatenate([fractions, box.center, box.dimensions, normalize_angles(angles)])

    def decode_box(
        self, numbers: Array, variances: Array, camera: Camera, is_anchored: bool
    ) -> BoxEstimate:
        angles = (numbers - 0.5) * 2 * np.pi
        if self.layout.is_yaw_only:
            rotation = rotation_about_axis(1, angles[YAW])
        else:
            rotation = euler_angles_to_rotation(angles[ROTATION])
        box = Box3D(numbers[CENTER], numbers[DIMENSIONS], rotation)
        box_2d = compact.get_box_2d(numbers, box, camera)
        return compact.create_uncalibrated_estimate(box_2d, box, camera)
