"""Writes JSON lines so that an interrupted run resumes, and leaves no partial output file."""

import json
import os
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from la3d.data.fields import Record
from la3d.errors import InputError
from la3d.utils.filesystem import check_output_is_new, write_atomically
from la3d.utils.progress import show_progress
from la3d.utils.report import MISSING, Report

T = TypeVar("T")
CHECKPOINT_INTERVAL_S = 2
MAX_INITIAL_MISSING_FILES = 50  # this many before the first line mean a wrong image directory
LINE_COUNT_KEY = "lines written"


def _summarize_files(path: Path) -> list[object]:
    """Return the resolved path, total size and latest modification time of its label files."""
    files = sorted(path.rglob("*.txt")) + sorted(path.glob("*.json")) if path.is_dir() else [path]
    file_stats = [file.stat() for file in files]
    total_size = sum(file_stat.st_size for file_stat in file_stats)
    modified_ns = max((file_stat.st_mtime_ns for file_stat in file_stats), default=0)
    return [str(path.resolve()), total_size, modified_ns]


def compute_fingerprint(*settings: Any) -> str:
    """Return a string that changes with `settings`, and with the files of any Path among them."""
    return json.dumps(
        [_summarize_files(value) if isinstance(value, Path) else value for value in settings]
    )


class ResumableWriter:
    """Writes to a hidden file beside `path`, and renames it when it is complete.

    Args:
        path: The output file.
        fingerprint: From `compute_fingerprint`. A run resumes only if its fingerprint is equal.

    Raises:
        InputError: `path` exists.
    """

    def __init__(self, path: Path, fingerprint: str) -> None:
        check_output_is_new(path)
        self._path = path
        self._fingerprint = fingerprint
        self._partial_path = path.with_name(f".{path.name}.unfinished")
        self._checkpoint_path = path.with_name(f".{path.name}.progress")
        self._lock_path = path.with_name(f".{path.name}.lock")

    def write_records(
        self,
        items: Iterable[T],
        item_count: int | None,
        convert_item: Callable[[T, Report], Iterable[Record]],
        input_report: Report,
    ) -> Report:
        """Write the records of each item that an earlier run has not completed.

        Args:
            items: The input, in the same order on every run.
            item_count: The progress bar's total, if known.
            convert_item: Returns an item's records, and updates the report that it receives.
            input_report: The report of the reader that yields `items`.

        Returns:
            The counts of all runs, including those of `input_report`.

        Raises:
            InputError: Another process is writing the file, the checkpoint has another
                fingerprint, or there is no record.
        """
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock_path, timeout=0).acquire()
        except Timeout:
            raise InputError(f"another process is writing {self._path}") from None
        with lock:
            report = self._append_records(items, item_count, convert_item, input_report)
            report.counts.update(input_report.counts)
            if report.counts[LINE_COUNT_KEY]:
                self._partial_path.replace(self._path)
            for path in (self._partial_path, self._checkpoint_path, self._lock_path):
                path.unlink(missing_ok=True)
        if not report.counts[LINE_COUNT_KEY]:
            summary = ", ".join(f"{count} {key}" for key, count in report.counts.items() if count)
            hint = "; --images sets the image directory" if report.counts[MISSING] else ""
            raise InputError(f"there is nothing to write: {summary or 'the input is empty'}{hint}")
        return report

    def _load_checkpoint(self) -> dict[str, Any]:
        if not (self._checkpoint_path.exists() and self._partial_path.exists()):
            counts = {LINE_COUNT_KEY: 0}
            return {"settings": self._fingerprint, "items": 0, "bytes": 0, "counts": counts}
        checkpoint: dict[str, Any] = json.loads(self._checkpoint_path.read_bytes())
        if checkpoint["settings"] != self._fingerprint:
            raise InputError(
                f"{self._partial_path} is the partial output of other settings or inputs; "
                "delete it, or choose another --out"
            )
        return checkpoint

    def _save_checkpoint(self, completed_count: int, byte_count: int, report: Report) -> None:
        checkpoint = {
            "settings": self._fingerprint,
            "items": completed_count,
            "bytes": byte_count,
            "counts": report.counts,
        }
        with write_atomically(self._checkpoint_path) as temporary_path:
            temporary_path.write_text(json.dumps(checkpoint), "utf-8")

    def _append_records(
        self,
        items: Iterable[T],
        item_count: int | None,
        convert_item: Callable[[T, Report], Iterable[Record]],
        input_report: Report,
    ) -> Report:
        checkpoint = self._load_checkpoint()
        checkpoint_time_s = monotonic()
        completed_count = checkpoint["items"]
        report = Report()
        report.counts.update(checkpoint["counts"])
        with self._partial_path.open("ab") as file:
            file.truncate(checkpoint["bytes"])
            remaining_items = islice(items, completed_count, None)
            for item in show_progress(
                remaining_items, self._path.name, total=item_count, initial=completed_count
            ):
                for record in convert_item(item, report):
                    file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")
                    report.counts[LINE_COUNT_KEY] += 1
                completed_count += 1
                if not report.counts[LINE_COUNT_KEY]:
                    missing_count = report.counts[MISSING] + input_report.counts[MISSING]
                    if missing_count >= MAX_INITIAL_MISSING_FILES:
                        break
                elif monotonic() > checkpoint_time_s + CHECKPOINT_INTERVAL_S:
                    file.flush()
                    os.fsync(file.fileno())
                    checkpoint_time_s = monotonic()
                    self._save_checkpoint(completed_count, os.fstat(file.fileno()).st_size, report)
        return report
