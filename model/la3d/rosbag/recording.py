"""Reads the messages of a ROS 1 or ROS 2 bag, including split, truncated and corrupt ones."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from rosbags import rosbag1, rosbag2
from rosbags.serde import SerdeError

from la3d.errors import InputError
from la3d.ros_conversions.geometry import Message
from la3d.rosbag import recovery
from la3d.rosbag.recovery import SerializedMessage
from la3d.rosbag.typestore import load_typestore
from la3d.utils.filesystem import name_write_errors
from la3d.utils.report import Report
from la3d.utils.text import escape_control_characters

METADATA_FILE_NAME = "metadata.yaml"
STORAGE_SUFFIXES = (".mcap", ".db3", ".bag", ".bag.active", ".mcap.zstd", ".db3.zstd")
TF_TYPE = "tf2_msgs/msg/TFMessage"
TYPE_ALIASES = {"tf/msg/tfMessage": TF_TYPE}
UNREADABLE_FILE_MESSAGE = "the file is missing, or has no read permission"
DAMAGED_FILES = "bag files damaged or missing"
SKIPPED_MESSAGES = "messages skipped"


def normalize_topic(topic: str) -> str:
    """Return `topic` with one leading slash and no trailing one."""
    return "/" + topic.strip("/")


def _get_topic_key(topic: str, message_type: str) -> tuple[str, str]:
    return normalize_topic(topic), TYPE_ALIASES.get(message_type, message_type)


@dataclass(frozen=True)
class _StorageFile:
    path: Path
    is_ros1: bool
    has_index: bool
    start_time_ns: int
    topics: set[tuple[str, str]]
    """The name and message type of each topic that has messages."""


def _create_reader(path: Path, is_ros1: bool) -> rosbag1.Reader | rosbag2.Reader:
    return rosbag1.Reader(path) if is_ros1 else rosbag2.Reader(path)


def _list_storage_files(source: Path) -> list[Path]:
    """List the storage files. An interrupted recording has no metadata, or an empty one."""
    directory = source.parent if source.name == METADATA_FILE_NAME else source
    if not directory.is_dir():
        return [source]
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        metadata = yaml.safe_load((directory / METADATA_FILE_NAME).read_bytes())
        names = metadata["rosbag2_bagfile_information"]["relative_file_paths"]
        paths = [directory / Path(name).name for name in names]
        if any(path.exists() for path in paths):
            return paths
    paths = sorted(path for path in directory.iterdir() if path.name.endswith(STORAGE_SUFFIXES))
    if not paths:
        raise InputError(f"cannot read the bag {directory}: it has no .mcap, .db3 or .bag file")
    # An interrupted compression leaves the original beside its partial copy.
    return [path for path in paths if path.suffix != ".zstd" or path.with_suffix("") not in paths]


def _deserialize_message(data: bytes, message_type: str, is_ros1: bool) -> Message:
    """Return a ROS 2 message. ROS 1's types have the same layout, except for `header.seq`."""
    typestore = load_typestore()
    cdr: bytes | memoryview
    if is_ros1:
        cdr = typestore.ros1_to_cdr(data, message_type)
    else:
        cdr = recovery.decompress_message(data)
    message: Message = typestore.deserialize_cdr(cdr, message_type)
    # ROS 1 allows a frame id to start with a slash, which tf2 rejects.
    for stamped in message.transforms if message_type == TF_TYPE else [message]:
        stamped.header.frame_id = stamped.header.frame_id.lstrip("/")
        if message_type == TF_TYPE:
            stamped.child_frame_id = stamped.child_frame_id.lstrip("/")
    return message


class Recording:
    """Reads TF and stamped messages. Reports each damaged file and message once."""

    def __init__(self, source: Path, temporary_directory: Path, report: Report) -> None:
        self._report = report
        self._reported_locations: set[str] = set()
        errors: dict[Path, object] = {}
        self._files: list[_StorageFile] = []
        for path in _list_storage_files(source):
            if not (path.is_file() and os.access(path, os.R_OK)):
                errors[path] = UNREADABLE_FILE_MESSAGE
            elif file := self._open_file(path, temporary_directory, errors):
                self._files.append(file)
        self._files.sort(key=lambda file: file.start_time_ns)
        self.topics = {topic for file in self._files for topic in file.topics}
        if errors and not self.topics:
            path, cause = next(iter(errors.items()))
            raise InputError(f"cannot read the bag {path}: no message is readable ({cause})")
        for path, cause in errors.items():
            self._report_damage(path, cause)

    @staticmethod
    def _open_file(
        source: Path, temporary_directory: Path, errors: dict[Path, object]
    ) -> _StorageFile | None:
        path = source
        if recovery.read_magic(source) == recovery.ZSTD_MAGIC:
            path = temporary_directory / source.stem
            with name_write_errors(path):
                if not recovery.decompress_file(source, path):
                    errors[source] = "its zstd stream is incomplete"
        is_ros1 = recovery.read_magic(path) == recovery.ROS1_MAGIC
        write_ahead_log = path.with_name(f"{path.name}-wal")
        if write_ahead_log.exists() and write_ahead_log.stat().st_size:  # rosbags would ignore it
            errors[source] = "the database was not closed"
        else:
            try:
                with _create_reader(path, is_ros1) as reader:
                    topics = {
                        _get_topic_key(connection.topic, connection.msgtype)
                        for connection in reader.connections
                        if connection.msgcount
                    }
                    return _StorageFile(path, is_ros1, True, reader.start_time, topics)
            except Exception as error:  # rosbags passes on any error of its parsers and codecs
                errors.setdefault(source, error)
        start_times: dict[tuple[str, str], int] = {}
        for message in recovery.scan_messages(path):
            start_times.setdefault(
                _get_topic_key(message.topic, message.message_type), message.time_ns
            )
        if not start_times:
            return None
        return _StorageFile(path, is_ros1, False, min(start_times.values()), set(start_times))

    def _report_once(self, category: str, location: str, cause: object) -> None:
        if location not in self._reported_locations:
            self._reported_locations.add(location)
            self._report.record_error(
                category, *map(escape_control_characters, (location, str(cause)))
            )

    def _report_damage(self, path: Path, cause: object) -> None:
        explanation = f"the file is truncated or corrupt ({cause}); its readable messages are used"
        location = f"the unreadable part of {path.name}"
        if cause is UNREADABLE_FILE_MESSAGE:
            location = str(path)
            explanation = UNREADABLE_FILE_MESSAGE
        self._report_once(DAMAGED_FILES, location, explanation)

    def _read_file(
        self, file: _StorageFile, topics: Collection[tuple[str, str]]
    ) -> Iterator[SerializedMessage]:
        last_time_ns = -1
        if file.has_index:
            try:
                # A reader for each iterator: those of an unchunked MCAP share one file position.
                with _create_reader(file.path, file.is_ros1) as reader:
                    connections = [
                        connection
                        for connection in reader.connections
                        if _get_topic_key(connection.topic, connection.msgtype) in topics
                    ]
                    for connection, last_time_ns, data in reader.messages(connections):
                        key = _get_topic_key(connection.topic, connection.msgtype)
                        yield SerializedMessage(*key, last_time_ns, data)
                return
            except Exception as error:  # as in `_open_file`
                self._report_damage(file.path, error)
        for message in recovery.scan_messages(file.path):
            key = _get_topic_key(message.topic, message.message_type)
            if key in topics and message.time_ns > last_time_ns:
                yield SerializedMessage(*key, message.time_ns, message.data)

    def list_topics(self, message_types: Collection[str]) -> list[str]:
        """Return the sorted names of the topics that have messages of `message_types`."""
        return sorted({name for name, message_type in self.topics if message_type in message_types})

    def read_messages(
        self, topic: str, message_types: Collection[str]
    ) -> Iterator[tuple[int, Message | InputError]]:
        """Yield each record time in ns on `topic`, with the message or the error in reading it."""
        keys = {(topic, message_type) for message_type in message_types}
        for file in (file for file in self._files if file.topics & keys):
            for _, message_type, time_ns, data in self._read_file(file, keys):
                try:
                    message = _deserialize_message(data, message_type, file.is_ros1)
                except (SerdeError, IndexError, *recovery.PARSE_ERRORS) as error:
                    message = InputError(f"the message is truncated or corrupt ({error})")
                yield time_ns, message

    def read_valid_messages(
        self, topic: str, message_types: Collection[str]
    ) -> Iterator[tuple[int, Message]]:
        """Like `read_messages`, but report and skip each unreadable message."""
        for time_ns, message in self.read_messages(topic, message_types):
            if isinstance(message, InputError):
                self._report_once(SKIPPED_MESSAGES, f"{topic} at {time_ns / 1e9:.3f} s", message)
            else:
                yield time_ns, message


@contextmanager
def open_recording(source: Path, report: Report) -> Iterator[Recording]:
    """Open a bag for reading.

    Args:
        source: The bag's directory, its metadata file, or one storage file.
        report: Receives the damaged files and skipped messages.

    Raises:
        InputError: `source` has no storage file, or is damaged and has no readable message.
    """
    with TemporaryDirectory() as temporary_directory:
        yield Recording(source, Path(temporary_directory), report)
