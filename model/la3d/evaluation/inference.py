"""Runs the pipeline on the images of an annotated dataset."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from la3d.core.detection import Detection
from la3d.core.query import MAX_PHRASES, Query
from la3d.core.sensor_frame import SensorFrame
from la3d.data.annotations import AnnotatedImage, Annotations
from la3d.data.fields import Record
from la3d.detector import Detector
from la3d.errors import InputError, InvalidQueryError
from la3d.evaluation.prompts import QueryBuilder
from la3d.io.images import read_aligned_depth, read_image
from la3d.pipeline import Pipeline
from la3d.utils.progress import show_progress
from la3d.utils.report import Report

SKIPPED_IMAGES = "images skipped"


@dataclass(frozen=True, eq=False)
class ImageDetection:
    """A detection with the dataset's ids for its image and its category."""

    image_id: int
    category_id: int
    detection: Detection

    def to_json(self) -> Record:
        """Return the record for a prediction file."""
        ids = {"image_id": self.image_id, "category_id": self.category_id}
        return ids | self.detection.to_json()


def check_inputs(annotations: Annotations, optional_inputs: Collection[str]) -> None:
    """Reject what would fail for every image, before the model loads.

    Raises:
        InputError: No image file exists, or one of `optional_inputs` is unknown or unavailable.
    """
    images = annotations.images
    if images and not any(image.path and image.path.is_file() for image in images):
        raise InputError(
            f"{images[0].source_location}: there is no image {images[0].path or 'path'}"
        )
    is_available = {
        "depth": any(image.depth_path for image in images),
        "gravity": any(image.camera.gravity for image in images),
        "height": any(image.camera.height_above_ground for image in images),
    }
    for name in optional_inputs:
        if name not in is_available:
            raise InputError(f"cannot use {name!r}; choose from {', '.join(is_available)}")
        if not is_available[name]:
            raise InputError(f"cannot use {name}: no image in the annotations has it")
    if "height" in optional_inputs and "gravity" not in optional_inputs:
        raise InputError("--use height requires gravity as well")


def _read_frame(image: AnnotatedImage, optional_inputs: Collection[str]) -> SensorFrame:
    if image.path is None:
        raise InputError("it has no image path")
    camera = image.camera
    if "gravity" not in optional_inputs:
        camera = replace(camera, gravity=None, height_above_ground=None)
    elif "height" not in optional_inputs:
        camera = replace(camera, height_above_ground=None)
    pixels = read_image(image.path)
    depth = None
    if "depth" in optional_inputs and image.depth_path:
        depth = read_aligned_depth(image.depth_path, image.path)
    return SensorFrame(image=pixels, camera=camera, depth=depth)


def _build_queries(
    detector: Detector, query_builder: QueryBuilder, image: AnnotatedImage, report: Report
) -> Iterator[tuple[Query, list[int]]]:
    """Yield each query with its prompts' category ids. Report and omit rejected phrases."""
    accepted_phrases = []
    for phrase, category_id in query_builder.build_phrases(image):
        try:
            detector.interpret_phrase(phrase)
            accepted_phrases.append((phrase, category_id))
        except InvalidQueryError as error:
            report.record_error("phrases rejected", image.source_location, error)
    for start in range(0, len(accepted_phrases), MAX_PHRASES):
        phrases, category_ids = zip(*accepted_phrases[start : start + MAX_PHRASES], strict=True)
        yield Query(phrases=phrases), list(category_ids)
    yield from query_builder.build_region_queries(image)


def _predict_image(
    detector: Detector,
    image: AnnotatedImage,
    frame: SensorFrame,
    query_builder: QueryBuilder,
    threshold: float,
    report: Report,
) -> list[ImageDetection]:
    pipeline = Pipeline(detector)
    detections = []
    try:
        for query, category_ids in _build_queries(detector, query_builder, image, report):
            output = pipeline.process_frame(frame, query, threshold=threshold)
            for detection in output.detections:
                detections.append(
                    ImageDetection(image.id, category_ids[detection.prompt], detection)
                )
            if output.truncated:
                report.counts["truncated results"] += 1
    except (InputError, FloatingPointError) as error:
        raise InputError(f"{image.path}: {error}") from error
    return detections


def run_inference(
    detector: Detector,
    annotations: Annotations,
    query_builder: QueryBuilder,
    optional_inputs: Collection[str],
    threshold: float,
    report: Report,
) -> Iterator[ImageDetection]:
    """Yield the detections for each image.

    Args:
        detector: The model to run.
        annotations: The dataset.
        query_builder: Derives each image's queries from its labels.
        optional_inputs: Any of `depth`, `gravity` and `height`, as `check_inputs` accepts them.
        threshold: The minimum confidence of a phrase's match, from 0 to 1.
        report: Receives the skipped images and rejected phrases. Their labels get no detections,
            and so score as false negatives.

    Raises:
        InputError: Every image failed.
    """
    processed_count = 0
    for image in show_progress(annotations.images, "Predicting", unit="image"):
        try:
            frame = _read_frame(image, optional_inputs)
            detections = _predict_image(detector, image, frame, query_builder, threshold, report)
        except (InputError, OSError) as error:
            report.record_error(SKIPPED_IMAGES, image.source_location, error)
            continue
        processed_count += 1
        yield from detections
    if annotations.images and not processed_count:
        raise InputError(f"none of the {len(annotations.images)} images can be used")
