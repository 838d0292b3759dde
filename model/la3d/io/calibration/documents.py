"""Parses YAML, JSON and OpenCV's XML into one structure, whose scalars are strings."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from la3d.errors import BadCameraError
from la3d.utils.arrays import Array

# (pattern, replacement) for the invalid YAML that calibration tools write.
YAML_REPAIRS = (
    (r"^%YAML:.*|^[ \t]*//.*", ""),  # OpenCV's directive, and its comments in JSON
    (r"^A message was lost!!!\s+total count change:\s*\d+\s+total count:\s*\d+", ""),  # ros2 topic
    (r"^(R_rect|Tr_\w+) (?=[-\d])", r"\1: "),  # KITTI's tracking set
    (r"\t", " "),
)


class FormatError(BadCameraError):
    """The file is in none of the accepted formats."""


def normalize_name(name: str) -> str:
    """Remove case and separators, so that `camera_matrix` and `cameraMatrix` compare equal."""
    return re.sub(r"[\s_-]", "", name).lower()


class Fields:
    """A mapping that keeps repeated keys, since those may be of different cameras."""

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        self.items = list(items)

    def find_keys(self, pattern: str) -> list[str]:
        """Return the keys whose normalized name matches `pattern`."""
        return [key for key, _ in self.items if re.fullmatch(pattern, normalize_name(key))]

    def get(self, *keys: str) -> Any:
        """Return the value of the first of `keys` that is present, or None.

        Raises:
            BadCameraError: The key is repeated with different values.
        """
        for key in keys:
            name = normalize_name(key)
            values = [value for item_key, value in self.items if normalize_name(item_key) == name]
            if any(value != values[0] for value in values[1:]):
                raise BadCameraError(f"{key} has several values; keep only the image's camera")
            if values and values[0] not in ("", "null", "~"):
                return values[0]
        return None

    def get_numbers(self, *keys: str, count: int | None = None) -> Array | None:
        """Like `get`, as a 1D array. Raise BadCameraError unless it has `count` finite numbers."""
        key = next((key for key in keys if self.get(key) is not None), None)
        if key is None:
            return None
        value = self.get(key)
        matrix = value if isinstance(value, Fields) else None
        data = matrix.get("data") if matrix else value
        try:
            numbers = np.array(data.split() if isinstance(data, str) else data, float).ravel()
        except (TypeError, ValueError) as error:
            raise BadCameraError(f"{key} must be numbers: {error}") from error
        if not np.isfinite(numbers).all():
            raise BadCameraError(f"{key} must be finite numbers, not {numbers.tolist()}")
        if count is None and matrix and len(numbers):
            count = matrix.get_integer("rows") * matrix.get_integer("cols") or None
        if count is not None and len(numbers) != count:
            raise BadCameraError(f"{key} has {len(numbers)} numbers instead of {count}")
        return numbers

    def get_integer(self, *keys: str) -> int:
        """Like `get`, as a non-negative integer that defaults to 0."""
        numbers = self.get_numbers(*keys, count=1)
        return 0 if numbers is None else convert_integer(numbers[0], keys[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fields) and self.items == other.items


def convert_integer(number: float, key: str) -> int:
    """Convert the value of field `key` to int. Raise BadCameraError unless it is a uint32."""
    if not (0 <= number < 2**32 and number == int(number)):
        raise BadCameraError(f"{key} must be a non-negative integer, not {number:g}")
    return int(number)


class _FieldsLoader(yaml.BaseLoader):
    """Only the base loader ignores OpenCV's tags, and it runs no constructors."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        pairs = self.construct_pairs(node, deep)
        return Fields((key, value) for key, value in pairs if isinstance(key, str))


def _convert_element(element: ElementTree.Element) -> Any:
    if not len(element):
        return (element.text or "").strip().strip('"')
    if all(child.tag == "_" for child in element):
        return [_convert_element(child) for child in element]
    return Fields((child.tag, _convert_element(child)) for child in element)


def _parse_documents(text: str) -> Iterator[Any]:
    if text.startswith("<"):
        yield _convert_element(ElementTree.fromstring(text))
        return
    for pattern, replacement in YAML_REPAIRS:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    for document in yaml.load_all(text, _FieldsLoader):
        yield from document if isinstance(document, list) else [document]


def read_documents(path: Path) -> list[Fields]:
    """Read the documents of `path`, at least one. `topic echo` prints one for each message.

    Raises:
        FormatError: The file is not YAML, JSON or XML that consists of mappings.
    """
    try:
        text = path.read_text("utf-8-sig")
        documents = list(filter(None, _parse_documents(text.lstrip() if "<?xml" in text else text)))
    except (ValueError, LookupError, RecursionError, yaml.YAMLError, SyntaxError) as error:
        raise FormatError(error) from error
    if not documents or not all(isinstance(document, Fields) for document in documents):
        raise FormatError("it has no `key: value` lines")
    return documents
