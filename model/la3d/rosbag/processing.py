"""Runs the pipeline on a bag's camera frames, and writes the results to a new bag."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from la3d.core.frame import Frame
from la3d.core.query import Query
from la3d.detector import Detector
from la3d.errors import InputError
from la3d.pipeline import Pipeline, PipelineOutput
from la3d.postprocessing.tracking import Tracker
from la3d.ros_conversions.camera_frame import CameraFrame, CameraOptions
from la3d.ros_conversions.camera_info import infer_image_state
from la3d.ros_conversions.detections import create_detection_arrays
from la3d.ros_conversions.geometry import Message, create_view_transform
from la3d.ros_conversions.images import create_image_message
from la3d.ros_conversions.markers import create_markers
from la3d.rosbag.reader import CameraReader, CameraTopics, RecordedFrame
from la3d.rosbag.recording import DAMAGED_FILES, SKIPPED_MESSAGES, Recording, open_recording
from la3d.rosbag.topics import (
    IMAGE_TYPES,
    RAW_IMAGE_TYPES,
    get_base_topic,
    require_topic,
    select_image_topic,
    select_info_topic,
)
from la3d.rosbag.transforms import STATIC_TF_TOPIC, StaticTransforms
from la3d.rosbag.typestore import create_message
from la3d.rosbag.writer import DetectionBagWriter, open_output_bag
from la3d.utils.filesystem import check_output_is_new
from la3d.utils.progress import show_progress
from la3d.utils.report import Report
from la3d.utils.text import escape_control_characters
from la3d.visualization.drawing import draw_detections

PROCESSED_IMAGES = "images processed"
SKIPPED_IMAGES = "images skipped"
VIEW_FRAME_ID = "la3d_view"


@dataclass(frozen=True, kw_only=True)
class BagOptions:
    """The options of `la3d bag`."""

    source: Path
    output_directory: Path
    query: Query
    image_topic: str
    """Empty to select the bag's only camera."""
    camera_info_topic: str
    """Empty to use the one in the image topic's namespace."""
    depth_topic: str
    """Empty to run without depth."""
    camera_options: CameraOptions
    intrinsics: tuple[float, ...] | None
    """(fx, fy, cx, cy) in pixels, which replace the CameraInfo."""
    period_s: float
    """The minimum interval between processed images."""
    threshold: float
    use_mcap: bool
    """Whether the output is MCAP instead of SQLite."""


class _SkippedImageLog:
    """Reports consecutive images that fail with the same error in one line."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._times_s: list[float] = []
        self.last_error = "it has no readable message"

    def add_image(self, time_ns: int, error: Exception) -> None:
        if str(error) != self.last_error:
            self.flush()
        self.last_error = str(error)
        self._times_s.append(time_ns / 1e9)

    def flush(self) -> None:
        if not self._times_s:
            return
        image_count = len(self._times_s)
        first_time_s = self._times_s[0]
        location = f"the image at {first_time_s:.3f} s"
        if image_count > 1:
            location = (
                f"{image_count} images from {first_time_s:.3f} s to {self._times_s[-1]:.3f} s"
            )
        message = escape_control_characters(self.last_error)
        self._report.record_error(SKIPPED_IMAGES, location, message)
        self._report.counts[SKIPPED_IMAGES] += image_count - 1
        self._times_s.clear()


def _select_topics(options: BagOptions, recording: Recording) -> CameraTopics:
    image_topic = options.image_topic or select_image_topic(recording)
    image_topic = require_topic(recording, image_topic, IMAGE_TYPES, "--image")
    info_topic = ""
    if not options.intrinsics:
        info_topic = select_info_topic(recording, image_topic, options.camera_info_topic)
    depth_topic = ""
    if options.depth_topic:
        depth_topic = require_topic(recording, options.depth_topic, RAW_IMAGE_TYPES, "--depth")
    return CameraTopics(image=image_topic, info=info_topic, depth=depth_topic)


def _create_camera_frame(
    recorded_frame: RecordedFrame | InputError,
    intrinsics: tuple[float, ...] | None,
    camera_options: CameraOptions,
    transforms: StaticTransforms,
) -> CameraFrame:
    """Convert and validate a frame, so that an invalid bag is rejected before the model loads."""
    if isinstance(recorded_frame, InputError):
        raise recorded_frame
    camera_frame = CameraFrame.from_messages(
        recorded_frame.image,
        intrinsics or recorded_frame.info,
        camera_options,
        recorded_frame.depth,
        transforms.lookup_neighbors,
    )
    sensor_frame = camera_frame.sensor_frame
    Frame.from_image(sensor_frame.image, sensor_frame.camera, sensor_frame.depth)
    return camera_frame


def _write_view_transform(writer: DetectionBagWriter, time_ns: int, header: Message) -> None:
    transform = create_view_transform(create_message, header, VIEW_FRAME_ID)
    message = create_message("tf2_msgs/TFMessage", transforms=[transform])
    writer.write_message(STATIC_TF_TOPIC, time_ns, message)


def _write_detections(
    writer: DetectionBagWriter, time_ns: int, camera_frame: CameraFrame, output: PipelineOutput
) -> None:
    header = camera_frame.header
    sensor_frame = camera_frame.sensor_frame
    array_3d, array_2d = create_detection_arrays(create_message, output.detections, header)
    image = draw_detections(sensor_frame.image, sensor_frame.camera, output.camera_detections)
    for topic, message in (
        ("detections", array_3d),
        ("detections_2d", array_2d),
        ("markers", create_markers(create_message, output.detections, header)),
        ("annotated", create_image_message(create_message, image, header)),
    ):
        writer.write_message(f"/la3d/{topic}", time_ns, message)


def _process_recording(
    options: BagOptions, recording: Recording, get_detector: Callable[[], Detector], report: Report
) -> None:
    topics = _select_topics(options, recording)
    base_topic = get_base_topic(recording, topics.image)
    image_state = infer_image_state(base_topic, options.camera_options.image_state)
    camera_options = replace(options.camera_options, image_state=image_state)
    frames = CameraReader(recording, topics, camera_options.frame_id).read_frames(options.period_s)
    transforms = StaticTransforms(recording)
    tracker = Tracker()
    skipped_images = _SkippedImageLog(report)
    with open_output_bag(options.output_directory, recording, options.use_mcap) as writer:
        # Only a terminal gets the bar, so that redirected stderr holds nothing but errors.
        for time_ns, frame in show_progress(frames, "Locating", unit="image", disable=None):
            try:
                camera_frame = _create_camera_frame(
                    frame, options.intrinsics, camera_options, transforms
                )
            except InputError as error:
                skipped_images.add_image(time_ns, error)
                continue
            # Outside the `try`: an error in loading the model ends the run.
            pipeline = Pipeline(get_detector(), tracker)
            stamp_s = camera_frame.sensor_frame.stamp_s or time_ns / 1e9
            sensor_frame = replace(camera_frame.sensor_frame, stamp_s=stamp_s)
            try:
                output = pipeline.process_frame(
                    sensor_frame, options.query, threshold=options.threshold
                )
            except (InputError, FloatingPointError) as error:
                skipped_images.add_image(time_ns, error)
                continue
            skipped_images.flush()
            if not report.counts[PROCESSED_IMAGES]:
                _write_view_transform(writer, time_ns, camera_frame.header)
            _write_detections(writer, time_ns, camera_frame, output)
            report.counts["boxes"] += len(output.detections)
            report.counts["truncated results"] += output.truncated
            report.counts[PROCESSED_IMAGES] += 1
        if not report.counts[PROCESSED_IMAGES]:
            raise InputError(f"no image on {topics.image} can be used: {skipped_images.last_error}")
        skipped_images.flush()


def has_skipped_input(report: Report) -> bool:
    """Return whether `process_bag` skipped an image, a message or part of a file."""
    return any(report.counts[key] for key in (SKIPPED_IMAGES, SKIPPED_MESSAGES, DAMAGED_FILES))


def process_bag(options: BagOptions, get_detector: Callable[[], Detector]) -> Report:
    """Run the query on a bag, and return the counts of processed and skipped input.

    Args:
        options: The input, the output and the query.
        get_detector: Returns the detector. It is called for each valid frame, and not before.

    Raises:
        InputError: The output exists, or the bag has no usable image.
    """
    check_output_is_new(options.output_directory)
    report = Report()
    with open_recording(options.source, report) as recording:
        _process_recording(options, recording, get_detector, report)
    return report
