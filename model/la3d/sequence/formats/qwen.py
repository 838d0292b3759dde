"""Qwen3-VL's JSON format for 3D grounding, with a 2D box inserted before each 3D box."""

from collections.abc import Sequence

import numpy as np

from la3d.geometry.box_fitting import fit_translation_to_box_2d
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import euler_angles_to_rotation, rotation_to_euler_angles
from la3d.sequence.formats import compact
from la3d.sequence.formats.base import BoxEstimate, Delimiter, Tokens
from la3d.sequence.formats.decimal_text import DecimalTextFormat, Punctuation, TextEncoder
from la3d.sequence.layout import BOX_2D, Layout
from la3d.utils.arrays import Array

# These strings end at Qwen's token boundaries, so that the model gets its usual tokenization.
PUNCTUATION = Punctuation(
    open_2d='bbox_2d": [',
    open_3d=' "bbox_3d": [',
    close="],",
    after_comma=" ",
    requires_trailing_zeros=False,
)
LABEL_PREFIX = ' "label": "'
NO_OBJECT_TEXTS = ("```json\n[]", "There are none")
DELIMITER_TEXTS = {
    Delimiter.FIRST: ('```json\n[\n\t{"',),
    Delimiter.NEXT: ('"},\n\t{"',),
    Delimiter.END: ('"}\n]',),
}


def parse_bbox_3d(numbers: Array) -> Box3D:
    """Convert (9,) `numbers`: center, extents, and rotations about x, y and z in units of pi."""
    center, extents, angles = np.split(numbers, 3)
    return Box3D(center, extents[::-1], euler_angles_to_rotation(angles[::-1] * np.pi))


class QwenFormat(DecimalTextFormat):
    """The `SequenceFormat` of VLMs that `la3d train` has not trained."""

    def __init__(self, encode: TextEncoder) -> None:
        super().__init__(encode, PUNCTUATION, angle_range=range(-200, 201))
        self.layout = Layout()

    def get_delimiter_tokens(self, delimiter: Delimiter) -> Sequence[Tokens]:
        return [self._encode(text) for text in DELIMITER_TEXTS.get(delimiter, NO_OBJECT_TEXTS)]

    def tokenize_click(self, point: Array) -> Tokens:
        return ()  # the prompt's text contains the point

    def encode_box(self, box_2d: Array, box: Box3D, camera: Camera, is_anchored: bool) -> Array:
        angles = rotation_to_euler_angles(box.rotation)[::-1] / np.pi
        fractions = box_2d / compact.get_image_scale(camera)
        return np.concatenate([fractions, box.center, box.extents, angles])

    def decode_box(
        self, numbers: Array, variances: Array, camera: Camera, is_anchored: bool
    ) -> BoxEstimate:
        box_2d = numbers[BOX_2D] * compact.get_image_scale(camera)
        # The model does not know the intrinsics, so its translation is only an initial estimate.
        box = fit_translation_to_box_2d(parse_bbox_3d(numbers[BOX_2D.stop :]), box_2d, camera)
        return compact.create_uncalibrated_estimate(box_2d, box, camera)
