"""Runs a Typer application: each error is one line, and no control character is printed."""

import sys
from contextlib import redirect_stdout, suppress
from typing import Any, NoReturn, TextIO

import typer

from la3d.errors import InputError
from la3d.utils.filesystem import WriteError, name_write_errors
from la3d.utils.text import escape_control_characters

EXTRAS_BY_MODULE = {
    "accelerate": "train",
    "deepspeed": "zero3",
    "moderngl": "train",
    "omegaconf": "train",
    "openai": "train",
    "peft": "train",
    "skimage": "demo",
    "trimesh": "train",
}


class _EscapingOutput:
    """Standard output, on which the only control character is the line feed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        escaped = "\n".join(map(escape_control_characters, text.split("\n")))
        if not escaped:  # Typer probes the stream with an empty write, and ignores its error
            return 0
        try:
            self._stream.write(escaped)
            self._stream.flush()
        except OSError as error:
            with suppress(OSError):
                self._stream.close()  # or Python flushes it again at exit, and prints that error
            raise WriteError("standard output", error) from error
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def print_error(message: object) -> None:
    """Print `message` to stderr as one line."""
    print("error:", escape_control_characters(" ".join(str(message).split())), file=sys.stderr)


def _exit_with_error(message: object, status: int = 1) -> NoReturn:
    print_error(message)
    sys.exit(status)


def run_application(application: typer.Typer, name: str, arguments: list[str]) -> NoReturn:
    """Run `application` as `name`. Exit with 2 for a usage error and 1 for an input error."""
    output: Any = _EscapingOutput(sys.stdout)
    try:
        with redirect_stdout(output), name_write_errors("a cache or temporary file"):
            sys.exit(application(arguments or ["--help"], prog_name=name, standalone_mode=False))
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), 2)
    except (InputError, OSError) as error:
        _exit_with_error(error)
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS_BY_MODULE:
            raise
        extra = EXTRAS_BY_MODULE[error.name]
        _exit_with_error(
            f"the module {error.name} is required: run pip install '.[{extra}]' in the checkout"
        )
