"""Writing files so that an interrupted run leaves nothing half written."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from la3d.errors import InputError

# safetensors, SQLite and torch raise their own error types, with the cause only in the text.
WRITE_FAILURE_TEXTS = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    "database or disk is full",
    "disk I/O error",
    "PytorchStreamWriter failed writing",
)


class WriteError(OSError):
    """A failed write. The system's own error does not name the file."""

    def __init__(self, destination: object, cause: BaseException | None = None) -> None:
        reason = getattr(cause, "strerror", None) or cause
        super().__init__(f"cannot write {destination}: {reason}" if cause else destination)
        self.errno = getattr(cause, "errno", None)


@contextmanager
def name_write_errors(destination: object) -> Iterator[None]:
    """Raise WriteError for `destination` if the block fails for lack of disk space."""
    try:
        yield
    except (InputError, WriteError):
        raise
    except Exception as error:
        for cause in (error, error.__context__):  # a writer's cleanup can fail in turn
            if any(text in str(cause) for text in WRITE_FAILURE_TEXTS):
                raise WriteError(destination, cause) from error
        raise


def check_output_is_new(path: Path) -> None:
    """Raise InputError if `path` exists."""
    if path.exists():
        raise InputError(f"{path} exists already; delete it, or choose another --out")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with name_write_errors(path):
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def get_relative_path(path: Path, file: Path) -> str:
    """Return `path` relative to the directory of `file`, so that the two can be moved together."""
    directory = _resolve_directory(path.parent.absolute())
    return os.path.relpath(directory / path.name, _resolve_directory(file.parent.absolute()))


_resolve_directory = lru_cache(1024)(Path.resolve)
