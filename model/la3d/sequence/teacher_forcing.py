"""Training targets: the path through the grammar that encodes ground-truth objects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.sequence.formats.base import Delimiter, GrammarRule, NumberField, SequenceFormat, Tokens
from la3d.sequence.grammar import DecodedObject, DecodingConstraints, Grammar
from la3d.sequence.layout import Layout
from la3d.utils.arrays import Array


def order_objects(
    layout: Layout, boxes_2d: Array, depths: Array, rng: np.random.Generator
) -> list[int]:
    """Return the indices that put (n, 4) `boxes_2d` at (n,) `depths` in `layout.order`."""
    sort_keys = {
        "near_to_far": depths,
        "left_to_right": boxes_2d[:, 0],
        "random": rng.random(len(depths)),
    }
    return list(np.argsort(sort_keys[layout.order], kind="stable"))


class TargetSequence(Grammar):
    """A teacher-forced sequence. Its rules never yield, so it is complete after construction.

    Attributes:
        loss_mask: Whether each of `tokens` is a prediction target; False if the prompt fixes it.
    """

    def __init__(
        self,
        constraints: DecodingConstraints,
        sequence_format: SequenceFormat,
        object_numbers: Sequence[Array],
        is_2d_only: bool = False,
    ) -> None:
        """`object_numbers` holds 13 numbers for each object, or 4 if `is_2d_only`."""
        self.loss_mask: list[bool] = []
        self._object_numbers = object_numbers
        self._is_2d_only = is_2d_only
        # A clustered layout returns to each object for its 3D box.
        self._numbers_by_object: dict[DecodedObject, Array] = {}
        super().__init__(replace(constraints, max_objects=len(object_numbers) + 1), sequence_format)

    @classmethod
    def from_boxes(
        cls,
        constraints: DecodingConstraints,
        sequence_format: SequenceFormat,
        boxes: Sequence[tuple[Array, Box3D]],
        camera: Camera,
    ) -> "TargetSequence":
        """Encode `boxes`: each object's (4,) 2D box in the pixels of `camera`, and its 3D box."""
        is_anchored = constraints.has_2d_anchor(sequence_format.layout)
        object_numbers = [
            sequence_format.encode_box(box_2d, box, camera, is_anchored) for box_2d, box in boxes
        ]
        return cls(constraints, sequence_format, object_numbers)

    def _parse_continuation(self) -> GrammarRule[float]:
        has_next_object = self._opened_count < len(self._object_numbers)
        if has_next_object:
            delimiter = self._get_opening_delimiter()
        elif self._opened_count:
            delimiter = Delimiter.END
        else:
            delimiter = Delimiter.NO_2D_BOX if self._is_2d_only else Delimiter.NO_OBJECT
        tokens = self._format.get_delimiter_tokens(delimiter)[0]
        yield from self._force_tokens(tokens, is_target=True)
        return float(has_next_object)

    def _parse_number(self, decoded: DecodedObject, number_field: NumberField) -> GrammarRule[None]:
        latest_numbers = self._object_numbers[self._opened_count - 1]
        numbers = self._numbers_by_object.setdefault(decoded, latest_numbers)
        tokens = self._format.tokenize_number(number_field, numbers[number_field.field_index])
        yield from self._force_tokens(tokens, is_target=True)

    def _force_tokens(self, tokens: Tokens, is_target: bool = False) -> GrammarRule[None]:
        self.tokens += tokens
        self.loss_mask += [is_target] * len(tokens)
        yield from ()

    def _is_duplicate(self, decoded: DecodedObject, previous: list[DecodedObject]) -> bool:
        return False

    def _get_box_chain(self) -> list[list[int]]:
        return [self._format.layout.fields_2d] if self._is_2d_only else super()._get_box_chain()
