"""Streams records out of JSON files that are too large for memory."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

from la3d.data.fields import Record, check_record, check_type
from la3d.errors import InputError
from la3d.utils.progress import show_progress
from la3d.utils.report import Report

T = TypeVar("T")
MAX_RECORD_CHARACTERS = 2**22


class _JsonScanner:
    """Decodes one value at a time. Streaming parsers reject a file with the NaN Python writes."""

    def __init__(self, file: TextIO, progress_bar: Any) -> None:
        self._file = file
        self._progress_bar = progress_bar
        self._buffer = ""
        self._offset = 0
        self._decode_value = json.JSONDecoder().raw_decode

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end."""
        while True:
            if len(self._buffer) - self._offset < MAX_RECORD_CHARACTERS:
                self._fill_buffer()
            character = self._buffer[self._offset : self._offset + 1]
            if not character.isspace():
                return character
            self._offset += 1

    def consume_character(self, expected: str) -> None:
        """Advance past the character `expected`. Raise ValueError if another is next."""
        actual = self.peek_character()
        if actual != expected:
            raise ValueError(f"expected {expected}, not {actual or 'the end of the file'}")
        self._offset += 1

    def read_value(self) -> Any:
        """Decode the next JSON value."""
        self.peek_character()
        value, self._offset = self._decode_value(self._buffer, self._offset)
        return value

    def iterate_members(self, opening: str, closing: str) -> Iterator[int]:
        """Yield the index of each member of a list or an object. The caller reads the member."""
        self.consume_character(opening)
        if self.peek_character() != closing:
            index = 0
            yield index
            while self.peek_character() == ",":
                self.consume_character(",")
                index += 1
                yield index
        self.consume_character(closing)

    def iterate_keys(self) -> Iterator[str]:
        """Yield each key of an object. The caller reads its value."""
        for _ in self.iterate_members("{", "}"):
            key = check_type(self.read_value(), str, "a key", "a string")
            self.consume_character(":")
            yield key

    def _fill_buffer(self) -> None:
        if chunk := self._file.read(4 * MAX_RECORD_CHARACTERS):
            self._buffer = self._buffer[self._offset :] + chunk
            self._offset = 0
            self._progress_bar.update(len(chunk))


def iterate_json_lists(path: Path) -> Iterator[tuple[str, str, Any]]:
    """Yield (key, source location, item) for each item in the lists of a JSON object.

    A file that is a top-level list has the empty key.

    Raises:
        InputError: The file is not valid JSON.
    """
    source_location = str(path)
    progress_bar = show_progress(
        None, f"Reading {path.name}", total=path.stat().st_size, unit="B", unit_scale=True
    )
    with path.open(encoding="utf-8-sig") as file, progress_bar:
        scanner = _JsonScanner(file, progress_bar)
        try:
            keys = [""] if scanner.peek_character() == "[" else scanner.iterate_keys()
            for key in keys:
                if scanner.peek_character() != "[":
                    scanner.read_value()
                    continue
                for index in scanner.iterate_members("[", "]"):
                    source_location = f"{path}: {key}[{index}]"
                    yield key, source_location, scanner.read_value()
            if scanner.peek_character():
                raise ValueError("extra data after the top-level value")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{source_location}: invalid JSON at or after it: {cause}") from error


def iterate_json_lines(
    path: Path, parse_record: Callable[[Record], T], report: Report
) -> Iterator[T]:
    """Yield `parse_record` of each line of `path`. Invalid lines are recorded in `report`."""
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            parsed = []
            if line.strip():
                with report.catch_record_errors(f"{path}:{line_number}"):
                    parsed.append(parse_record(check_record(json.loads(line))))
            yield from parsed
