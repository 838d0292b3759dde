"""Progress bars that do not flood a log file."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from la3d.utils.text import escape_control_characters

T = TypeVar("T")


def show_progress(items: Iterable[T] | None, description: str, **options: Any) -> "tqdm[T]":
    """Wrap `items` in a bar, which updates rarely unless stderr is a terminal."""
    interval_s = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        items,
        escape_control_characters(description),
        mininterval=interval_s,
        delay=max(interval_s, 1),
        **options,
    )
