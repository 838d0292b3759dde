"""Loads the detector on first use, so that a command rejects bad input without waiting for it."""

from collections.abc import Callable
from functools import cache

import la3d
from la3d.core.query import Query


def create_detector_loader(
    model: str, device: str, precision: str, query: Query
) -> Callable[[], "la3d.Detector"]:
    """Return a function that loads the model once, and validates the phrases of `query`."""

    @cache
    def get_detector() -> "la3d.Detector":
        detector = la3d.Detector.load(model, device, precision)
        for phrase in query.phrases:
            detector.interpret_phrase(phrase)  # a rejected phrase ends the run
        return detector

    return get_detector
