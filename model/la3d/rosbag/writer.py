"""Writes the output bag: the results, interleaved with the source bag's transforms."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from heapq import merge
from pathlib import Path
from tempfile import TemporaryDirectory

from rosbags.interfaces import (
    Connection,
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

from la3d.ros_conversions.geometry import Message
from la3d.rosbag.recording import TF_TYPE, Recording
from la3d.rosbag.transforms import STATIC_TF_TOPIC
from la3d.rosbag.typestore import load_typestore
from la3d.utils.filesystem import name_write_errors

TF_TOPICS = ("/tf", STATIC_TF_TOPIC)
INFINITE_DURATION = QosTime(sec=9223372036, nsec=854775807)
LATCHED_QOS = Qos(
    history=QosHistory.KEEP_LAST,
    depth=100,
    reliability=QosReliability.RELIABLE,
    durability=QosDurability.TRANSIENT_LOCAL,
    deadline=INFINITE_DURATION,
    lifespan=INFINITE_DURATION,
    liveliness=QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=INFINITE_DURATION,
    avoid_ros_namespace_conventions=False,
)


def _read_transforms(source: Recording, topic: str) -> Iterator[tuple[str, int, Message]]:
    for time_ns, message in source.read_valid_messages(topic, [TF_TYPE]):
        yield topic, time_ns, message


class DetectionBagWriter:
    """Writes messages in time order, and copies the transforms of `source` for viewers."""

    def __init__(self, writer: Writer, source: Recording, output_directory: Path) -> None:
        self._writer = writer
        self._connections: dict[str, Connection] = {}
        self._output_directory = output_directory
        streams = (_read_transforms(source, topic) for topic in TF_TOPICS)
        self._transforms = iter(merge(*streams, key=lambda entry: entry[1]))
        self._next_transform = next(self._transforms, None)

    def write_message(self, topic: str, time_ns: int, message: Message) -> None:
        """Write the source's transforms up to the record time `time_ns`, and then `message`."""
        while self._next_transform and self._next_transform[1] <= time_ns:
            self._append_message(*self._next_transform)
            self._next_transform = next(self._transforms, None)
        self._append_message(topic, time_ns, message)

    def _append_message(self, topic: str, time_ns: int, message: Message) -> None:
        data = load_typestore().serialize_cdr(message, message.__msgtype__)
        with name_write_errors(self._output_directory):
            self._writer.write(self._get_connection(topic, message.__msgtype__), time_ns, data)

    def _get_connection(self, topic: str, message_type: str) -> Connection:
        if topic not in self._connections:
            is_latched = topic.endswith(("tf_static", "markers"))
            self._connections[topic] = self._writer.add_connection(
                topic,
                message_type,
                typestore=load_typestore(),
                offered_qos_profiles=[LATCHED_QOS] if is_latched else [],
            )
        return self._connections[topic]


@contextmanager
def open_output_bag(
    output_directory: Path, source: Recording, use_mcap: bool
) -> Iterator[DetectionBagWriter]:
    """Open a new bag, which is moved to `output_directory` only when it is complete.

    Args:
        output_directory: The bag's directory, which must not exist.
        source: The recording whose transforms are copied.
        use_mcap: Whether to write zstd-compressed MCAP instead of SQLite.

    Raises:
        WriteError: The bag cannot be written.
    """
    name = output_directory.name
    with ExitStack() as directory_stack, ExitStack() as writer_stack:
        with name_write_errors(output_directory):
            output_directory.parent.mkdir(parents=True, exist_ok=True)
            temporary_directory = TemporaryDirectory(
                prefix=f".{name}.", dir=output_directory.parent
            )
            temporary_bag = Path(directory_stack.enter_context(temporary_directory), name)
            storage = StoragePlugin.MCAP if use_mcap else StoragePlugin.SQLITE3
            writer = Writer(temporary_bag, version=8, storage_plugin=storage)
            if use_mcap:
                writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
            writer_stack.enter_context(writer)
        yield DetectionBagWriter(writer, source, output_directory)
        with name_write_errors(output_directory):
            writer_stack.close()
            temporary_bag.rename(output_directory)
