"""The disk cache of derived files: its location, its checksums, and the process that writes it."""

import fcntl
import os
import runpy
import shutil
import subprocess
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import BinaryIO

from huggingface_hub import cached_assets_path

READ_SIZE = 1 << 20  # bytes
LOCK_NAME = ".writer.lock"
STAGING_NAME = ".staging"


def get_cache_directory(name: str) -> Path:
    """Return the cache `name`, beside the hub's downloads so that HF_HOME moves both."""
    return cached_assets_path("la3d", subfolder=name)


def _compute_checksums(paths: Sequence[Path]) -> bytes:
    """CRC-32, since it runs at every start and has to detect only accidental corruption."""
    lines = []
    for path in paths:
        checksum = 0
        with path.open("rb") as file:
            while chunk := file.read(READ_SIZE):
                checksum = zlib.crc32(chunk, checksum)
            lines.append(f"{checksum:08x} {file.tell()} {path.name}\n")
    return "".join(lines).encode()


def _get_checksum_path(paths: Sequence[Path]) -> Path:
    return paths[0].with_suffix(".crc32")


def verify_entry(paths: Sequence[Path]) -> bool:
    """Whether all of `paths` are readable and match the checksums from `commit_entry`."""
    try:
        return _get_checksum_path(paths).read_bytes() == _compute_checksums(paths)
    except OSError:
        return False


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_entry(staged_paths: Sequence[Path], directory: Path) -> None:
    """Durably move `staged_paths` and their checksums into `directory`.

    Renaming leaves the previous files intact for a process that has them mapped.
    """
    checksum_path = _get_checksum_path(staged_paths)
    checksum_path.write_bytes(_compute_checksums(staged_paths))
    for path in (*staged_paths, checksum_path):
        _fsync_path(path)
        path.replace(directory / path.name)
    _fsync_path(directory)


class CacheWriter:
    """Exclusive write access to `directory`. Use `acquire_writer` to get one."""

    def __init__(self, lock_file: BinaryIO, staging_directory: Path) -> None:
        self._lock_file = lock_file
        self._staging_directory = staging_directory

    def run_module(self, module: str, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
        """Run `python -m module` in a child process that shares the lock and exits with this one.

        Its temporary files are on the cache's filesystem, so that `commit_entry` can rename them.
        """
        read_end, write_end = os.pipe()
        overrides = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TMPDIR": str(self._staging_directory),
        }
        with os.fdopen(read_end, "rb") as stdin, os.fdopen(write_end, "wb"):
            return subprocess.run(
                [sys.executable, "-m", "la3d.utils.disk_cache", module, *arguments],
                env=os.environ | overrides,
                stdin=stdin,
                pass_fds=[self._lock_file.fileno()],
                capture_output=True,
                text=True,
            )


@contextmanager
def acquire_writer(directory: Path) -> Iterator[CacheWriter]:
    """Wait for the lock of `directory`. Raise OSError if it is not writable."""
    staging_directory = directory.absolute() / STAGING_NAME
    with (directory / LOCK_NAME).open("ab") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # held until every inherited descriptor is closed
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed writer
        staging_directory.mkdir()
        try:
            yield CacheWriter(lock_file, staging_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # EOF once the parent has exited, even by SIGKILL
    os._exit(1)


if __name__ == "__main__":  # the child of `run_module`; it monitors the parent during imports too
    Thread(target=_exit_with_parent, daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
