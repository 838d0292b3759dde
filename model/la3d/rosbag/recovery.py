"""Reads a storage file sequentially when `rosbags` rejects it as truncated or corrupt."""

import sqlite3
import struct
import sys
import zlib
from bz2 import BZ2Decompressor
from collections.abc import Iterator
from contextlib import closing, suppress
from io import SEEK_END, BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lz4.frame import LZ4FrameDecompressor

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MCAP_MAGIC = b"\x89MCAP0\r\n"
MCAP_SCHEMA_OPCODE = 3
MCAP_CHANNEL_OPCODE = 4
MCAP_MESSAGE_OPCODE = 5
MCAP_CHUNK_OPCODE = 6
ROS1_MAGIC = b"#ROSBAG V2.0\n"
ROS1_MESSAGE_OPCODE = b"\x02"
ROS1_CHUNK_OPCODE = b"\x05"
ROS1_CONNECTION_OPCODE = b"\x07"
SQLITE_MAGIC = b"SQLite format 3\0"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_ROW_STEP = 2**20  # rows to skip at a time past corrupt SQLite pages
DECOMPRESSORS = {
    b"bz2": BZ2Decompressor,
    b"lz4": LZ4FrameDecompressor,
    b"zstd": zstd.ZstdDecompressor,
}
# bz2 raises OSError for corrupt data, and lz4 raises RuntimeError.
PARSE_ERRORS = (EOFError, KeyError, OSError, RuntimeError, ValueError, struct.error, zstd.ZstdError)


class SerializedMessage(NamedTuple):
    """A message as it is stored."""

    topic: str
    message_type: str
    time_ns: int
    """The record time."""
    data: bytes


class _Cursor:
    """Reads length-prefixed fields. A corrupt length never allocates more than the file's size."""

    def __init__(self, source: BinaryIO | bytes, offset: int = 0) -> None:
        self._file = BytesIO(source) if isinstance(source, bytes) else source
        self._size = self._file.seek(0, SEEK_END)
        self._file.seek(offset)

    @property
    def remaining_size(self) -> int:
        return self._size - self._file.tell()

    def read_integer(self, size: int) -> int:
        if size > self.remaining_size:
            raise EOFError
        return int.from_bytes(self._file.read(size), "little")

    def read_field(self, prefix_size: int = 4, allow_partial: bool = False) -> bytes:
        size = self.read_integer(prefix_size)
        if size > self.remaining_size and not allow_partial:
            raise EOFError
        return self._file.read(min(size, self.remaining_size))


def _decompress_chunk(compression: bytes, data: bytes) -> bytes:
    """Decompress incrementally, which also returns the start of a truncated chunk."""
    if compression in (b"", b"none"):
        return data
    return DECOMPRESSORS[compression]().decompress(data)


def _read_mcap_records(cursor: _Cursor) -> Iterator[tuple[int, bytes]]:
    with suppress(EOFError):
        while opcode := cursor.read_integer(1):  # a power cut can leave a tail of zeros
            content = cursor.read_field(8, allow_partial=opcode == MCAP_CHUNK_OPCODE)
            if opcode != MCAP_CHUNK_OPCODE:
                yield opcode, content
                continue
            with suppress(*PARSE_ERRORS):
                size, checksum = struct.unpack_from("<QI", content, 16)
                chunk = _Cursor(content, 28)
                data = _decompress_chunk(
                    chunk.read_field(), chunk.read_field(8, allow_partial=True)
                )
                if len(data) < size or checksum in (0, zlib.crc32(data)):
                    yield from _read_mcap_records(_Cursor(data))


def _scan_mcap(file: BinaryIO) -> Iterator[SerializedMessage]:
    schemas: dict[int, str] = {}
    channels: dict[int, tuple[str, str]] = {}
    for opcode, content in _read_mcap_records(_Cursor(file, len(MCAP_MAGIC))):
        with suppress(*PARSE_ERRORS):
            record = _Cursor(content)
            record_id = record.read_integer(2)
            if opcode == MCAP_SCHEMA_OPCODE:
                schemas[record_id] = record.read_field().decode()
            elif opcode == MCAP_CHANNEL_OPCODE:
                message_type = schemas[record.read_integer(2)]
                channels[record_id] = record.read_field().decode(), message_type
            elif opcode == MCAP_MESSAGE_OPCODE:
                (time_ns,) = struct.unpack_from("<q", content, 6)
                yield SerializedMessage(*channels[record_id], time_ns, content[22:])


def _parse_ros1_header(data: bytes) -> dict[bytes, bytes]:
    cursor = _Cursor(data)
    fields = {}
    while cursor.remaining_size:
        name, _, value = cursor.read_field().partition(b"=")
        fields[name] = value
    return fields


def _read_ros1_records(cursor: _Cursor) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    with suppress(EOFError):
        while header := _parse_ros1_header(cursor.read_field()):
            is_chunk = header.get(b"op") == ROS1_CHUNK_OPCODE
            # An unfinished chunk has the length 0. If uncompressed, its records simply follow.
            content = cursor.read_field(allow_partial=is_chunk)
            if not is_chunk:
                yield header, content
                continue
            with suppress(*PARSE_ERRORS):
                data = _decompress_chunk(header[b"compression"], content)
                yield from _read_ros1_records(_Cursor(data))


def _scan_ros1(file: BinaryIO) -> Iterator[SerializedMessage]:
    connections: dict[bytes, tuple[str, str]] = {}
    for header, content in _read_ros1_records(_Cursor(file, len(ROS1_MAGIC))):
        with suppress(*PARSE_ERRORS):
            if header[b"op"] == ROS1_CONNECTION_OPCODE:
                message_type = _parse_ros1_header(content)[b"type"].decode().replace("/", "/msg/")
                connections[header[b"conn"]] = header[b"topic"].decode(), message_type
            elif header[b"op"] == ROS1_MESSAGE_OPCODE:
                seconds, nanoseconds = struct.unpack("<II", header[b"time"])
                time_ns = seconds * 10**9 + nanoseconds
                yield SerializedMessage(*connections[header[b"conn"]], time_ns, content)


def _scan_sqlite(path: Path) -> Iterator[SerializedMessage]:
    uri = f"{path.absolute().as_uri()}?mode=ro"
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(uri, uri=True)) as database:
        # Without this, SQLite rejects a file that is shorter than its header says.
        database.execute("PRAGMA writable_schema = ON")
        topics = {row[0]: row[1:] for row in database.execute("SELECT id, name, type FROM topics")}
        query = "SELECT id, topic_id, timestamp, data FROM messages WHERE id >= ? ORDER BY id"
        next_id = 0
        row_step = 1
        while row_step <= MAX_ROW_STEP:
            with suppress(sqlite3.DatabaseError):
                for row_id, topic_id, time_ns, data in database.execute(query, (next_id,)):
                    if row_id < next_id:  # only a corrupt page is out of order
                        break
                    next_id = row_id + 1
                    row_step = 1
                    if topic_id in topics and isinstance(time_ns, int) and isinstance(data, bytes):
                        topic, message_type = topics[topic_id]
                        yield SerializedMessage(topic, message_type, time_ns, data)
                else:
                    return
            next_id += row_step  # resume after the unreadable rows
            row_step *= 2


def read_magic(path: Path) -> bytes:
    """Return the signature at the start of `path`, or empty bytes for an unknown format."""
    with path.open("rb") as file:
        prefix = file.read(len(SQLITE_MAGIC))
    signatures = (MCAP_MAGIC, ROS1_MAGIC, SQLITE_MAGIC, ZSTD_MAGIC)
    return next(filter(prefix.startswith, signatures), b"")


def scan_messages(path: Path) -> Iterator[SerializedMessage]:
    """Yield every readable message of `path` in file order, and skip the rest silently."""
    magic = read_magic(path)
    if magic == SQLITE_MAGIC:
        yield from _scan_sqlite(path)
    elif magic in (MCAP_MAGIC, ROS1_MAGIC):
        with path.open("rb") as file:
            yield from _scan_mcap(file) if magic == MCAP_MAGIC else _scan_ros1(file)


def decompress_message(data: bytes) -> bytes:
    """Undo rosbag2's per-message compression. CDR never starts with zstd's signature."""
    return zstd.decompress(data) if data.startswith(ZSTD_MAGIC) else data


def decompress_file(source: Path, destination: Path) -> bool:
    """Undo rosbag2's per-file compression as far as possible. Return whether it was complete."""
    with zstd.open(source, "rb") as compressed, destination.open("wb") as file:
        try:
            while block := compressed.read1():
                file.write(block)
        except (EOFError, zstd.ZstdError):
            return False
    return True
