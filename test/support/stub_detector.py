"""A detector without a model, for tests of the commands around it."""

from la3d import Detector
from la3d.core.frame import Frame
from la3d.errors import BadImageError
from support.builders import create_box, create_detection

REJECTED_PIXEL_VALUE = 255


class DetectionList(list):
    """Serves as the result of both `detect` and `stream`."""

    truncated = False
    interpretations = ()


class StubDetector:
    """Returns one box at (0, 0, 3), and rejects an image of REJECTED_PIXEL_VALUE."""

    def __init__(self):
        self.frames = []

    def interpret_phrase(self, phrase):
        return phrase

    def detect(self, image, camera, query, depth=None, threshold=0):
        frame = Frame.from_image(image, camera, depth)
        if image.min() == REJECTED_PIXEL_VALUE:
            raise BadImageError("the depth is in the wrong unit")
        self.frames.append(frame)
        return DetectionList([create_detection(create_box((0, 0, 3)))])

    stream = detect


def install_stub_detector(monkeypatch):
    """Make `Detector.load` return a StubDetector, and return that instance."""
    detector = StubDetector()
    monkeypatch.setattr(Detector, "load", lambda *_: detector)
    return detector
