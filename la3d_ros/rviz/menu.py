"""RViz's context menu of preset and recent phrases."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from geometry_msgs.msg import Vector3
from rclpy.node import Node
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import InteractiveMarker, InteractiveMarkerControl, Marker

from la3d.utils.text import escape_control_characters

HAS_INTERACTIVE_MARKERS = find_spec("interactive_markers") is not None  # the ROS wheels lack it
if HAS_INTERACTIVE_MARKERS:
    from interactive_markers.interactive_marker_server import InteractiveMarkerServer
    from interactive_markers.menu_handler import MenuHandler

MAX_RECENT_PHRASES = 8
MARKER_NAME = "menu"
MARKER_DIAMETER_M = 0.12


def _create_menu_marker(frame_id: str) -> InteractiveMarker:
    """Create a blue sphere at the origin of `frame_id`."""
    sphere = Marker(
        type=Marker.SPHERE,
        color=ColorRGBA(r=0.2, g=0.6, b=1.0, a=1.0),
        scale=Vector3(x=MARKER_DIAMETER_M, y=MARKER_DIAMETER_M, z=MARKER_DIAMETER_M),
    )
    control = InteractiveMarkerControl(
        interaction_mode=InteractiveMarkerControl.MENU, always_visible=True, markers=[sphere]
    )
    return InteractiveMarker(
        header=Header(frame_id=frame_id),
        name=MARKER_NAME,
        scale=2 * MARKER_DIAMETER_M,
        controls=[control],
    )


class PhraseMenu:
    """An interactive marker with a menu. The executor thread owns it and runs its callbacks."""

    def __init__(
        self,
        node: Node,
        submit_phrase: Callable[[str], None],
        set_continuous_text: Callable[[str], None],
    ) -> None:
        topic = f"{node.get_fully_qualified_name()}/menu"
        self._server = InteractiveMarkerServer(node, topic) if HAS_INTERACTIVE_MARKERS else None
        self._submit_phrase = submit_phrase
        self._set_continuous_text = set_continuous_text
        self._recent_phrases: list[str] = []
        self._published_state: tuple[list[str], str] | None = None

    def add_recent_phrases(self, phrases: Sequence[str]) -> None:
        """Prepend the new ones of `phrases`. Known ones keep their order, for a stable menu."""
        new_phrases = [
            phrase for phrase in dict.fromkeys(phrases) if phrase not in self._recent_phrases
        ]
        self._recent_phrases = [*new_phrases, *self._recent_phrases][:MAX_RECENT_PHRASES]

    def update_entries(self, presets: Sequence[str], frame_id: str) -> None:
        """Publish the menu in `frame_id`, if its phrases or its frame have changed."""
        phrases = list(filter(None, dict.fromkeys([*presets, *self._recent_phrases])))
        if not self._server or self._published_state == (phrases, frame_id):
            return
        self._published_state = (phrases, frame_id)
        handler = MenuHandler()

        def add_entry(title: str, on_select: Callable[[], None], parent: Any = None) -> Any:
            safe_title = escape_control_characters(title)
            return handler.insert(safe_title, parent, callback=lambda _: on_select())

        for phrase in phrases:
            add_entry(phrase, partial(self._submit_phrase, phrase))
        submenu = add_entry("Keep watching for", lambda: None)
        for phrase in phrases:
            add_entry(phrase, partial(self._set_continuous_text, phrase), submenu)
        add_entry("Stop watching", partial(self._set_continuous_text, ""))
        self._server.insert(_create_menu_marker(frame_id))
        handler.apply(self._server, MARKER_NAME)
        self._server.applyChanges()
