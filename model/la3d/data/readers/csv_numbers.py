"""Parses a spreadsheet's numbers, whichever decimal and thousands separators it uses."""

import math
import re

DECIMAL_MARKS = {".", ","}
# One mark before three digits is a decimal or a thousands separator, depending on the locale.
AMBIGUOUS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
GROUPED_PATTERN = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<separator>[.,'\u2019\s])\d{3}(?:\1\d{3})*(?!\1)([.,]\d*)?"
)
FRACTION_PATTERN = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")


def _normalize_sign(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-")


def _remove_grouping(text: str) -> str:
    grouped = GROUPED_PATTERN.fullmatch(text)
    return text.replace(grouped["separator"], "") if grouped else text


def find_decimal_mark(cell: str) -> str:
    """Return the decimal mark of `cell`, or an empty string if it has none or is ambiguous."""
    text = _normalize_sign(cell)
    if AMBIGUOUS_PATTERN.fullmatch(text):
        return ""
    fraction = FRACTION_PATTERN.fullmatch(_remove_grouping(text))
    return fraction[1] if fraction else ""


def parse_number(cell: str, column: str, decimal_marks: set[str], in_pixels: bool) -> float:
    """Parse one numeric cell.

    Args:
        cell: The cell's text.
        column: The column's name, for error messages.
        decimal_marks: The decimal marks of the file's unambiguous cells.
        in_pixels: Whether the unit is pixels. Only such values are expected to reach 1000.

    Raises:
        ValueError: `cell` is not a finite number, or its separator is ambiguous.
    """
    text = _normalize_sign(cell)
    if ambiguous := AMBIGUOUS_PATTERN.fullmatch(text):
        mark = ambiguous[1]
        is_default = mark == "." and not decimal_marks and not in_pixels
        if in_pixels and decimal_marks == DECIMAL_MARKS - {mark}:
            text = text.replace(mark, "")
        elif decimal_marks != {mark} and not is_default:
            raise ValueError(
                f"{column} is {cell!r}, where {mark!r} may be a decimal or a thousands separator; "
                f"write {text.replace(mark, '')} or {text.replace(mark, '.')}0"
            )
    else:
        text = _remove_grouping(text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{column} is {cell!r}, which is not a finite number")
    return number
