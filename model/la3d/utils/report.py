"""Counts and reports skipped input, so that none is dropped silently."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from la3d.errors import InputError
from la3d.utils.text import escape_control_characters

MALFORMED = "malformed records"
MISSING = "missing or unreadable files"


class FatalError(InputError):
    """An error that ends the run."""


class Report:
    """Prints each error with its source location. A `strict` one raises at the first."""

    def __init__(self, *, strict: bool = False, silent: bool = False) -> None:
        """`silent` is for a second pass over a file whose errors have been reported."""
        self.counts: Counter[str] = Counter()
        self._strict = strict
        self._silent = silent

    def record_error(self, category: str, source_location: str, cause: object) -> None:
        """Count an error under `category` and print it. If strict, raise FatalError instead."""
        message = escape_control_characters(f"{source_location}: {' '.join(str(cause).split())}")
        if self._strict:
            raise FatalError(message)
        self.counts[category] += 1
        if not self._silent:
            tqdm.write(f"skipped {message}", file=sys.stderr)

    @contextmanager
    def catch_record_errors(self, source_location: str) -> Iterator[None]:
        """Exit a block that fails on a record, and report the error at `source_location`.

        TypeError and AttributeError are bugs, and propagate: readers check types with `fields`.
        """
        try:
            yield
        except FatalError:
            raise
        except KeyError as error:
            self.record_error(MALFORMED, source_location, f"it has no {error}")
        except (ValueError, IndexError, OverflowError) as error:
            self.record_error(MALFORMED, source_location, error)
        except OSError as error:
            self.record_error(MISSING, source_location, error)

    def format_summary(self) -> str:
        """Return one line for each non-zero count."""
        rows = (f"{count:>10,}  {category}" for category, count in self.counts.items() if count)
        return "\n".join(map(escape_control_characters, rows))


def check_condition(condition: Any, message: str) -> None:
    """Raise ValueError with `message` as its message unless `condition` is true."""
    if not condition:
        raise ValueError(message)
