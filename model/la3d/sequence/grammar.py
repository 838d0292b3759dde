"""The grammar of a Chain-of-Sight sequence: which tokens may come next.

With the default layout:

    sequence = [click] (no_object | object+ end)
    object   = (<proposal k> | opening [name]) x1 y1 x2 y2  center  size  rotation  [label]

Each production is a generator (a `GrammarRule`) that yields the allowed tokens and is sent the
selected one. `yield from` therefore reads as "parse this next".
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from la3d.geometry.iou import compute_iou_2d
from la3d.sequence.formats.base import (
    BOX_GRID_SIZE,
    Delimiter,
    GrammarRule,
    NumberField,
    SequenceFormat,
    Tokens,
    choose_token_run,
)
from la3d.sequence.layout import BOX_2D, CENTER, FIELD_COUNT, Layout
from la3d.utils.arrays import Array

MAX_OBJECTS = 100
MAX_DUPLICATES = 2  # one more truncates the sequence
DUPLICATE_IOU_THRESHOLD = 0.9
DUPLICATE_CENTER_TOLERANCE = 0.02  # in the format's units, for layouts without a 2D box


@dataclass(frozen=True, kw_only=True, eq=False)
class DecodingConstraints:
    """What the prompt fixes before decoding. Coordinates are fractions of the image size.

    Attributes:
        proposals: (n, 4) 2D boxes to lift once each, in the order that the decoder selects.
        origins: (n, 13) offsets to add to each proposal's decoded numbers.
        boxes: (n, 4) 2D boxes to lift in this order.
        names: The tokens that precede each of `boxes`.
        click: (2,) point that the only object's 2D box must contain.
        label: The tokens that follow every object.
        max_objects: The limit when none of `proposals`, `boxes` and `click` is set.
    """

    proposals: Array | None = None
    origins: Array | None = None
    boxes: Array | None = None
    names: Sequence[Tokens] = ()
    click: Array | None = None
    label: Tokens = ()
    max_objects: int = MAX_OBJECTS

    def has_2d_anchor(self, layout: Layout) -> bool:
        """Return whether each 2D box precedes its 3D box, as a given 2D box always does."""
        return self.proposals is not None or self.boxes is not None or layout.chain == "2d_3d"


@dataclass(eq=False)
class DecodedObject:
    """The numbers of one object, in its format's units.

    Attributes:
        source_index: Its index in the constraints' `proposals` or `boxes`, if any.
        probability: The probability that the sequence continued with this object.
        numbers: (13,) values; NaN for the fields that the layout omits.
        variances: (13,) variances of `numbers`.
    """

    source_index: int | None = None
    probability: float = 1.0
    numbers: Array = field(default_factory=lambda: np.full(FIELD_COUNT, np.nan))
    variances: Array = field(default_factory=lambda: np.zeros(FIELD_COUNT))

    def is_duplicate_of(self, other: "DecodedObject") -> bool:
        """Compare the 2D boxes, or the 3D centers if there is no 2D box."""
        if np.isnan(self.numbers[BOX_2D]).any():
            tolerance = DUPLICATE_CENTER_TOLERANCE
            return bool(np.allclose(self.numbers[CENTER], other.numbers[CENTER], atol=tolerance))
        iou = compute_iou_2d(self.numbers[None, BOX_2D], other.numbers[None, BOX_2D])
        return bool(iou > DUPLICATE_IOU_THRESHOLD)


class Grammar:
    """Parses one sequence, token by token. Every path through it terminates.

    Attributes:
        tokens: The tokens accepted so far.
        objects: The objects completed so far, without duplicates.
        allowed: The tokens that may come next; empty once the sequence has ended.
        lookahead: The allowed tokens of the steps after `allowed`, as far as they do not depend
            on the tokens selected before them.
        truncated: Whether the sequence was ended by `max_objects` or by MAX_DUPLICATES.
    """

    def __init__(self, constraints: DecodingConstraints, sequence_format: SequenceFormat) -> None:
        self.tokens: list[int] = []
        self.objects: list[DecodedObject] = []
        self.lookahead: Sequence[range] = ()
        self.truncated = False
        self._constraints = constraints
        self._format = sequence_format
        self._opened_count = 0  # of objects, including duplicates
        self._rule = self._parse_sequence()
        self.allowed: Tokens = next(self._rule, ())

    def accept(self, token: int, probabilities: Array) -> None:
        """Advance by `token`, one of `allowed`. `probabilities` is aligned with `allowed`."""
        self.tokens.append(token)
        try:
            self.allowed = self._rule.send((token, probabilities))
        except StopIteration:
            self.allowed = ()

    # One production for each type of prompt.

    def _parse_sequence(self) -> GrammarRule[None]:
        constraints = self._constraints
        if constraints.proposals is not None:
            return self._parse_proposals(constraints.proposals)
        if constraints.boxes is not None:
            return self._parse_box_prompt(constraints.boxes)
        if constraints.click is not None:
            return self._parse_click_prompt(constraints.click)
        return self._parse_unconstrained()

    def _parse_proposals(self, proposals: Array) -> GrammarRule[None]:
        remaining_indices = list(range(len(proposals)))
        pending_objects = []
        while remaining_indices:
            index, _ = yield tuple(remaining_indices)  # token k selects proposal k
            remaining_indices.remove(index)
            decoded = yield from self._force_box_2d(index, proposals[index])
            if self._format.layout.serialization == "clustered":
                pending_objects.append(decoded)
            else:
                yield from self._lift_object(decoded)
        for decoded in pending_objects:
            yield from self._lift_object(decoded)
        yield from self._force_delimiter(Delimiter.END)

    def _parse_box_prompt(self, boxes: Array) -> GrammarRule[None]:
        for index, box_2d in enumerate(boxes):
            yield from self._force_delimiter(self._get_opening_delimiter())
            self._opened_count += 1
            if self._constraints.names:
                yield from self._force_tokens(self._constraints.names[index])
            decoded = yield from self._force_box_2d(index, box_2d)
            yield from self._lift_object(decoded)
        yield from self._force_delimiter(Delimiter.END)

    def _parse_click_prompt(self, click: Array) -> GrammarRule[None]:
        yield from self._force_tokens(self._format.tokenize_click(click))
        yield from self._force_delimiter(Delimiter.FIRST)
        self._opened_count += 1
        decoded = DecodedObject()
        yield from self._parse_boxes(decoded, self._get_box_chain())
        yield from self._finish_object(decoded)
        yield from self._force_delimiter(Delimiter.END)

    def _parse_unconstrained(self) -> GrammarRule[None]:
        chain = self._get_box_chain()
        is_clustered = self._format.layout.serialization == "clustered"
        unique_objects: list[DecodedObject] = []
        while probability := (yield from self._parse_continuation()):
            self._opened_count += 1
            decoded = DecodedObject(probability=probability)
            yield from self._parse_boxes(decoded, chain[:1] if is_clustered else chain)
            if not self._is_duplicate(decoded, unique_objects):
                unique_objects.append(decoded)
                if not is_clustered:
                    self.objects.append(decoded)
            yield from self._force_tokens(self._constraints.label)
            has_too_many_duplicates = self._opened_count - len(unique_objects) > MAX_DUPLICATES
            if has_too_many_duplicates or self._opened_count == self._constraints.max_objects:
                self.truncated = True
                yield from self._force_delimiter(Delimiter.END)
                break
        if is_clustered:
            for decoded in unique_objects:
                yield from self._parse_boxes(decoded, chain[1:])
                self.objects.append(decoded)

    # The parts of an object.

    def _parse_continuation(self) -> GrammarRule[float]:
        """Open another object and return its probability, or end the sequence and return 0."""
        opening = self._get_opening_delimiter()
        ending = Delimiter.END if self._opened_count else Delimiter.NO_OBJECT
        options = {
            tuple(tokens): delimiter
            for delimiter in (opening, ending)
            for tokens in self._format.get_delimiter_tokens(delimiter)
        }
        selected, probability = yield from choose_token_run(options)
        return probability if selected is opening else 0.0

    def _force_box_2d(self, source_index: int, box_2d: Array) -> GrammarRule[DecodedObject]:
        decoded = DecodedObject(source_index=source_index)
        decoded.numbers[BOX_2D] = box_2d
        for number_field in _create_fields(self._format.layout.fields_2d):
            value = box_2d[number_field.field_index]
            yield from self._force_tokens(self._format.tokenize_number(number_field, value))
        return decoded

    def _lift_object(self, decoded: DecodedObject) -> GrammarRule[None]:
        """Parse the 3D box of an object whose 2D box was given."""
        yield from self._parse_boxes(decoded, [self._format.layout.fields_3d])
        if self._constraints.origins is not None:
            decoded.numbers += self._constraints.origins[decoded.source_index]
        yield from self._finish_object(decoded)

    def _finish_object(self, decoded: DecodedObject) -> GrammarRule[None]:
        self.objects.append(decoded)
        yield from self._force_tokens(self._constraints.label)

    def _parse_boxes(self, decoded: DecodedObject, chain: list[list[int]]) -> GrammarRule[None]:
        for field_indices in chain:
            # A 2D box has no lookahead, since the ranges of x2 and y2 depend on x1 and y1.
            is_3d = field_indices[0] >= BOX_2D.stop
            token_ranges = self._format.get_token_ranges(field_indices) if is_3d else []
            for position, number_field in enumerate(_create_fields(field_indices)):
                self.lookahead = token_ranges[position + 1 :]
                yield from self._parse_number(decoded, number_field)

    def _parse_number(self, decoded: DecodedObject, number_field: NumberField) -> GrammarRule[None]:
        index = number_field.field_index
        grid_range = None
        if index < BOX_2D.stop:
            grid_range = _get_edge_range(index, decoded.numbers, self._constraints.click)
        value, variance = yield from self._format.decode_number(number_field, grid_range)
        decoded.numbers[index] = value
        decoded.variances[index] = variance

    def _force_delimiter(self, delimiter: Delimiter) -> GrammarRule[None]:
        yield from self._force_tokens(self._format.get_delimiter_tokens(delimiter)[0])

    def _force_tokens(self, tokens: Tokens) -> GrammarRule[None]:
        for token in tokens:
            yield (token,)

    def _is_duplicate(self, decoded: DecodedObject, previous: list[DecodedObject]) -> bool:
        return any(map(decoded.is_duplicate_of, previous))

    def _get_opening_delimiter(self) -> Delimiter:
        return Delimiter.NEXT if self._opened_count else Delimiter.FIRST

    def _get_box_chain(self) -> list[list[int]]:
        """Return the field indices of each of an object's boxes, in sequence order."""
        layout = self._format.layout
        field_indices = {"2d": layout.fields_2d, "3d": layout.fields_3d}
        return [field_indices[name] for name in layout.chain.split("_")]


def _create_fields(indices: list[int]) -> list[NumberField]:
    return [NumberField(index, index == indices[0], index == indices[-1]) for index in indices]


def _get_edge_range(index: int, numbers: Array, click: Array | None) -> range:
    """Return the grid values of edge `index` for which x1 < x2, y1 < y2 and `click` is inside."""
    click_value = None if click is None else int(click[index % 2] * BOX_GRID_SIZE)
    if index < 2:
        stop = BOX_GRID_SIZE - 1
        return range(stop if click_value is None else min(click_value + 1, stop))
    opposite_value = int(numbers[index - 2] * BOX_GRID_SIZE + 1e-6)
    return range(max(opposite_value + 1, click_value or 0), BOX_GRID_SIZE + 1)
