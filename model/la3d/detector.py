"""The library's entry point: from an image and a query to 3D boxes."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

import numpy as np
import torch

from la3d.core.detection import Detection, sort_by_range
from la3d.core.frame import Frame
from la3d.core.query import DEFAULT_THRESHOLD, BoxPrompt, Query
from la3d.decoding.generation import decode_sequences
from la3d.errors import InputError
from la3d.geometry.camera import Camera
from la3d.models.base import Model, ParsedPhrase, Prompt
from la3d.models.loading import load_model
from la3d.postprocessing.detections import create_detection
from la3d.postprocessing.spatial_filters import has_relation, select_detection
from la3d.runtime.devices import release_memory, resolve_device
from la3d.sequence.grammar import Grammar
from la3d.utils.arrays import Array
from la3d.utils.cancellation import raise_if_cancelled

TRUNCATION_MESSAGE = (
    "the model repeated itself or reached its limit of objects, so some may be missing"
)

_DetectionGenerator = Generator[Detection, None, bool]
"""Yields detections, and returns whether decoding was truncated."""


@dataclass(frozen=True, eq=False)
class _EncodedImage:
    image: Array
    """A private copy, since camera drivers refill their buffers."""
    features: Any


class DetectionStream(Iterator[Detection]):
    """Detections in the order in which they are decoded.

    Attributes:
        interpretations: How each of the query's phrases was interpreted.
        truncated: Whether the model was stopped early, so that objects may be missing. It is
            set when the stream ends.
    """

    def __init__(self, generator: _DetectionGenerator, interpretations: Sequence[str] = ()) -> None:
        self._generator = generator
        self.interpretations = list(interpretations)
        self.truncated = False

    def __next__(self) -> Detection:
        try:
            return next(self._generator)
        except StopIteration as stop:
            self.truncated |= bool(stop.value)
            raise


class Detector:
    """Runs queries on images. It caches the last image's features, and is thread safe."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._encoded_image: _EncodedImage | None = None
        self._encoder_lock = Lock()

    @classmethod
    def load(cls, model: str = "edge", device: str = "auto", precision: str = "auto") -> "Detector":
        """Load a model, downloading it if necessary.

        Args:
            model: `edge`, or the directory or hub name of a checkpoint or a `transformers` VLM.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            precision: `auto`, `full`, `fp8` or `int4`.

        Raises:
            InputError: The model cannot be loaded, or cannot run on `device` at `precision`.
        """
        return cls(load_model(model, resolve_device(device), precision))

    @property
    def setup(self) -> str:
        """The device and the precision, such as `cpu in int8`."""
        return f"{self.model.device} in {self.model.precision}"

    def interpret_phrase(self, phrase: str) -> str:
        """Describe how `phrase` is interpreted. Raise InvalidQueryError if it is unsupported."""
        return self.model.parse_phrase(phrase).interpretation

    def detect(
        self,
        image: Array,
        camera: Camera,
        query: Query | str,
        *,
        depth: Array | None = None,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> list[Detection]:
        """Return the detections for `query` in the optical frame, sorted by range.

        Args:
            image: (height, width, 3) uint8 RGB.
            camera: The calibration of `image`.
            query: A Query, or phrases separated by commas.
            depth: (height, width) float metres, aligned with `image`; 0 or NaN where missing.
            threshold: The minimum confidence of a phrase's match, from 0 to 1. Each click and
                each box gives a detection regardless.

        Raises:
            InputError: An argument is invalid, or contradicts another.
        """
        stream = self.stream(image, camera, query, depth=depth, threshold=threshold)
        detections = sort_by_range(stream)
        if stream.truncated:
            logging.getLogger("la3d").warning(TRUNCATION_MESSAGE)
        return detections

    def stream(
        self,
        image: Array,
        camera: Camera,
        query: Query | str,
        *,
        depth: Array | None = None,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> DetectionStream:
        """Like `detect`, but yield each detection as it is decoded.

        Validation and 2D grounding run in the call, so InputError is raised by the call. The
        caller may overwrite `image` and `depth` as soon as it returns.
        """
        if not 0 <= threshold <= 1:
            raise InputError(f"threshold must be from 0 to 1, not {threshold:g}")
        frame = Frame.from_image(image, camera, None if depth is None else depth.copy())
        query = frame.undistort_query(Query.from_text(query) if isinstance(query, str) else query)
        phrases = [self.model.parse_phrase(phrase) for phrase in query.phrases]
        encoded_image = self._encode_image(frame.image)
        frame = replace(frame, image=encoded_image.image)
        features = encoded_image.features
        prompts = self._build_prompts(features, frame, query, phrases, threshold)
        detections = self._decode_detections(prompts, frame, query, threshold)
        filtered = self._filter_detections(detections, features, frame, phrases, threshold)
        return DetectionStream(filtered, [phrase.interpretation for phrase in phrases])

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every stage once, so that the first query is as fast as later ones."""
        self.model.warm_up()
        image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
        query = Query(phrases=["striped sculpture"], boxes=[BoxPrompt((100, 100, 300, 300))])
        next(self.stream(image, Camera.from_fov(60, 640, 480), query))
        release_memory()

    def _encode_image(self, image: Array) -> _EncodedImage:
        with self._encoder_lock, torch.inference_mode():
            if self._encoded_image is None or not np.array_equal(image, self._encoded_image.image):
                raise_if_cancelled()
                image = image.copy()
                self._encoded_image = _EncodedImage(image, self.model.encode_image(image))
            return self._encoded_image

    def _build_prompts(
        self,
        features: Any,
        frame: Frame,
        query: Query,
        phrases: Sequence[ParsedPhrase],
        threshold: float,
    ) -> list[Prompt]:
        with self._encoder_lock, torch.inference_mode():
            return list(self.model.build_prompts(features, frame, query, phrases, threshold))

    def _decode_detections(
        self, prompts: list[Prompt], frame: Frame, query: Query, threshold: float
    ) -> _DetectionGenerator:
        model = self.model
        grammars = [Grammar(prompt.constraints, model.format) for prompt in prompts]
        prefixes = [prompt.prefix for prompt in prompts]
        for index, decoded in decode_sequences(
            model.transformer, model.compute_logits, prefixes, grammars
        ):
            if decoded.probability >= threshold:
                yield create_detection(model, decoded, prompts[index], frame, query)
        return any(grammar.truncated for grammar in grammars)

    def _filter_detections(
        self,
        detections: _DetectionGenerator,
        features: Any,
        frame: Frame,
        phrases: Sequence[ParsedPhrase],
        threshold: float,
    ) -> _DetectionGenerator:
        """Apply relations and selectors. Only the phrases that have one wait for all decoding."""
        deferred: dict[int, list[Detection]] = {
            index: [] for index, phrase in enumerate(phrases) if phrase.relation or phrase.selector
        }
        stream = DetectionStream(detections)
        for detection in stream:
            if detection.prompt in deferred:
                deferred[detection.prompt].append(detection)
            else:
                yield detection
        is_truncated = stream.truncated

        references: dict[str, list[Detection]] = {}
        for index, matches in deferred.items():
            phrase = phrases[index]
            if matches and (reference := phrase.reference):
                if reference.text not in references:
                    stream = self._stream_reference(reference, features, frame, threshold)
                    references[reference.text] = select_detection(list(stream), reference.selector)
                    is_truncated |= stream.truncated
                candidates = references[reference.text]
                matches = [m for m in matches if has_relation(m, phrase.relation, candidates)]
            yield from select_detection(matches, phrase.selector)
        return is_truncated

    def _stream_reference(
        self, reference: ParsedPhrase, features: Any, frame: Frame, threshold: float
    ) -> DetectionStream:
        # Among many low-confidence reference objects, one would satisfy any relation.
        threshold = max(threshold, DEFAULT_THRESHOLD)
        query = Query(phrases=[reference.text])
        prompts = self._build_prompts(features, frame, query, [reference], threshold)
        return DetectionStream(self._decode_detections(prompts, frame, query, threshold))
