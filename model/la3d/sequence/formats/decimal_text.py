"""Numbers as decimal text, decoded one digit at a time within each field's range."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from la3d.sequence.formats.base import (
    BOX_GRID_SIZE,
    GrammarRule,
    NumberField,
    Tokens,
    choose_token_run,
)
from la3d.sequence.layout import BOX_2D

TextEncoder = Callable[[str], tuple[int, ...]]

DIGITS = "0123456789"
LATERAL_RANGE_CM = range(-99_999, 100_000)
DEPTH_RANGE_CM = range(1, 100_000)
SIZE_RANGE_CM = range(1, 10_000)


@dataclass(frozen=True, kw_only=True)
class Punctuation:
    """The text around the numbers of a box."""

    open_2d: str
    open_3d: str
    close: str
    after_comma: str
    requires_trailing_zeros: bool


def _is_valid_prefix(text: str, valid_range: range, decimals: int) -> bool:
    """Return whether a number of `valid_range`, in units of 10**-`decimals`, starts with `text`."""
    low = valid_range[0]
    high = valid_range[-1]
    if text[0] == "-":
        low, high = -high, -low
        if high <= 0:
            return False
    integer, point, fraction = text.lstrip("-").partition(".")
    # The possible numbers of digits that are still to come.
    if point:
        digit_counts = [decimals - len(fraction)] if decimals and "." not in fraction else []
    elif integer[0] == "0":
        digit_counts = [decimals] if integer == "0" else []
    else:
        digit_counts = list(range(decimals, len(str(high))))
    return any(
        low // 10**count <= int(integer + fraction) <= high // 10**count
        for count in digit_counts
        if count >= 0
    )


@lru_cache(4096)
def _get_continuations(
    text: str, valid_range: range, decimals: int, requires_trailing_zeros: bool
) -> list[str]:
    """Return the strings that may follow `text`. The empty string ends the number."""
    candidates = [*DIGITS, "."] if text else [*DIGITS, *("-" + digit for digit in DIGITS)]
    suffixes = [
        suffix for suffix in candidates if _is_valid_prefix(text + suffix, valid_range, decimals)
    ]
    if requires_trailing_zeros:
        is_complete = len(text.partition(".")[2]) == decimals
    else:
        is_complete = not text.endswith(".")
    if text and is_complete and round(float(text) * 10**decimals) in valid_range:
        suffixes.append("")
    return suffixes


def _get_quantization(field: NumberField) -> tuple[int, int]:
    """Return the quantization steps in a value of 1, and the number of decimals in the text."""
    return (BOX_GRID_SIZE, 0) if field.field_index < BOX_2D.stop else (100, 2)


class DecimalTextFormat:
    """The number methods of a `SequenceFormat` whose tokens are text."""

    def __init__(self, encode: TextEncoder, punctuation: Punctuation, angle_range: range) -> None:
        """`angle_range` is in hundredths of the format's unit of angle."""
        self._encode = encode
        self._punctuation = punctuation
        self._field_ranges = [
            *[range(BOX_GRID_SIZE + 1)] * 4,
            *[LATERAL_RANGE_CM] * 2,
            DEPTH_RANGE_CM,
            *[SIZE_RANGE_CM] * 3,
            *[angle_range] * 3,
        ]

    def tokenize_number(self, field: NumberField, value: float) -> Tokens:
        prefix, terminator = self._get_punctuation(field)
        scale, decimals = _get_quantization(field)
        valid_range = self._field_ranges[field.field_index]
        quantized = min(max(round(value * scale), valid_range[0]), valid_range[-1])
        text = f"{quantized / 10**decimals:.{decimals}f}"
        split = 2 if text[0] == "-" else 1
        pieces = [prefix + text[:split], *text[split:], terminator]
        return [token for piece in pieces for token in self._encode(piece)]

    def get_token_ranges(self, field_indices: list[int]) -> list[range]:
        return []

    def decode_number(
        self, field: NumberField, grid_range: range | None
    ) -> GrammarRule[tuple[float, float]]:
        prefix, terminator = self._get_punctuation(field)
        scale, decimals = _get_quantization(field)
        valid_range = grid_range or self._field_ranges[field.field_index]
        requires_trailing_zeros = self._punctuation.requires_trailing_zeros
        text = ""
        while True:
            suffixes = _get_continuations(text, valid_range, decimals, requires_trailing_zeros)
            # The prefix is tokenized with the sign and first digit, since tokenizers merge them.
            options = {self._encode((prefix + suffix) or terminator): suffix for suffix in suffixes}
            suffix, _ = yield from choose_token_run(options)
            if not suffix:
                return float(text) * 10**decimals / scale, 0.0
            text += suffix
            prefix = ""

    def _get_punctuation(self, field: NumberField) -> tuple[str, str]:
        """Return the text before and after the number of `field`."""
        punctuation = self._punctuation
        opening = punctuation.open_2d if field.field_index < BOX_2D.stop else punctuation.open_3d
        prefix = opening if field.is_first else punctuation.after_comma
        terminator = punctuation.close if field.is_last else ","
        return prefix, terminator
