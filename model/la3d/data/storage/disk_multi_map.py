"""Groups records by key in a temporary file, because an image's labels may be in any order."""

import marshal
from array import array
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any

from la3d.data.fields import Record


class DiskMultiMap:
    """A map from a key to its records. Only their file offsets are in memory."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115  (closed in __del__)
        self._file_size = 0
        # For each key, the offset and the size in bytes of each record, interleaved.
        self._spans: dict[Any, array[int]] = defaultdict(lambda: array("q"))

    def __del__(self) -> None:
        with suppress(OSError):  # on a full disk, the failed write has already been reported
            self._file.close()

    def add(self, key: Any, source_location: str, record: Record) -> None:
        """Append `record` to the records of `key`."""
        data = marshal.dumps((source_location, record))
        self._spans[key].extend((self._file_size, len(data)))
        self._file_size += self._file.write(data)

    def get(self, key: Any) -> Iterator[tuple[str, Record]]:
        """Yield (source location, record) for `key`. Call it only after the last `add`."""
        spans = self._spans.get(key, ())
        for offset, size in zip(spans[::2], spans[1::2], strict=True):
            self._file.seek(offset)
            yield marshal.loads(self._file.read(size))

    def find_orphans(self, valid_keys: Container[Any]) -> Iterator[tuple[Any, str]]:
        """Yield (key, source location) for each record whose key is not in `valid_keys`."""
        for key in self._spans:
            if key not in valid_keys:
                for source_location, _ in self.get(key):
                    yield key, source_location
