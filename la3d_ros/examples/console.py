"""An interactive terminal client that sends phrases and prints their detections."""

import readline
from contextlib import suppress
from pathlib import Path

from rclpy.publisher import Publisher
from std_msgs.msg import String

from la3d.core.query import split_phrases
from la3d.errors import InputError
from la3d.ros_conversions.detections import result_to_detections
from la3d.utils.text import escape_control_characters
from la3d.visualization.tables import format_detection_table
from la3d_ros.examples.action_client import LocateClient, open_locate_client

HISTORY_PATH = Path("~/.ros/la3d_history").expanduser()
MAX_HISTORY_LINES = 1000
HELP_TEXT = (
    "Type what to locate. `/watch PHRASES` starts a continuous query, `/stop` ends it, "
    "and Ctrl-D exits."
)


def _set_continuous_query(text: str, publisher: Publisher) -> str:
    if not publisher.get_subscription_count():
        return f"error: {publisher.topic_name} has no subscriber"
    publisher.publish(String(data=text))
    return f"Watching for {escape_control_characters(text)}" if text else "Not watching"


def _run_single_query(text: str, client: LocateClient) -> str:
    result = client.locate_phrases(split_phrases(text))
    message = escape_control_characters(result.message)
    if result.status not in (result.OK, result.TRUNCATED):
        return f"error: {message}"
    interpretations = escape_control_characters("; ".join(result.readings))
    table = format_detection_table(result_to_detections(result))
    return "\n".join(filter(None, (interpretations, table, message)))


def _execute_line(line: str, client: LocateClient, watch_publisher: Publisher) -> str:
    command, _, argument = line.partition(" ")
    if command.lower() == "/watch":
        return _set_continuous_query(argument, watch_publisher)
    if command.lower() == "/stop":
        return _set_continuous_query("", watch_publisher)
    return HELP_TEXT if line.startswith("/") else _run_single_query(line, client)


def main() -> None:
    """Execute lines from standard input until it ends."""
    HISTORY_PATH.parent.mkdir(parents=True, exist_ok=True)
    HISTORY_PATH.touch(0o600)
    readline.read_history_file(HISTORY_PATH)
    readline.set_history_length(MAX_HISTORY_LINES)
    print(HELP_TEXT)
    with open_locate_client("la3d_console") as client, suppress(EOFError):
        watch_publisher = client.node.create_publisher(String, "la3d/watch", 1)
        while True:
            try:
                if line := input("locate> ").strip():
                    readline.write_history_file(HISTORY_PATH)
                    print(_execute_line(line, client, watch_publisher))
            except (InputError, ConnectionError) as error:
                print(f"error: {error}")
            except KeyboardInterrupt:
                print()
    print()


if __name__ == "__main__":
    main()
