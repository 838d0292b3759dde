"""Locate anything in 3D from one camera."""

from typing import TYPE_CHECKING

from la3d.core.detection import Detection
from la3d.core.query import BoxPrompt, Query
from la3d.errors import InputError
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera

if TYPE_CHECKING:
    from la3d.detector import Detector

__all__ = ["Box3D", "BoxPrompt", "Camera", "Detection", "Detector", "InputError", "Query"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, and crashes a process that has a GL context.
    if name == "Detector":
        from la3d.detector import Detector

        return Detector
    raise AttributeError(f"module 'la3d' has no attribute {name!r}")
