"""Runs one request through the pipeline, and converts the outcome to a Result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from la3d_ros.msg import Query, Result
from std_msgs.msg import Header

from la3d.core.detection import Detection
from la3d.core.sensor_frame import SensorFrame
from la3d.detector import TRUNCATION_MESSAGE
from la3d.errors import BadCameraError, BadImageError, InputError, InvalidQueryError
from la3d.geometry.poses import Pose
from la3d.pipeline import Pipeline, PipelineOutput, TargetFrame
from la3d.ros_conversions.camera_frame import CameraFrame
from la3d.ros_conversions.detections import create_detection_arrays
from la3d.utils.text import escape_control_characters
from la3d_ros.camera.subscriber import NoFrameError
from la3d_ros.conversions import create_message, message_to_query
from la3d_ros.processing.request import BusyError, CancelledError, QueryRequest
from la3d_ros.transforms import NoTransformError, TransformProvider

MAX_EXCEPTION_TEXT_LENGTH = 500
STATUS_BY_ERROR_TYPE: dict[type, int] = {
    InvalidQueryError: Result.INVALID_QUERY,
    NoFrameError: Result.NO_FRAME,
    BadCameraError: Result.BAD_CAMERA,
    BadImageError: Result.BAD_CAMERA,
    BusyError: Result.BUSY,
    CancelledError: Result.CANCELLED,
}

FeedbackCallback = Callable[[Header, Detection], None]
"""Receives each detection as it is decoded, in the header's frame, on the worker thread."""


@dataclass(frozen=True, kw_only=True, eq=False)
class QueryOutput:
    """Everything that is published for a successful request."""

    result: Result
    pipeline_output: PipelineOutput
    sensor_frame: SensorFrame
    target_frame_id: str


def create_error_result(
    error: Exception, query: Query, header: Header | None = None, queue_time_s: float = 0.0
) -> Result:
    """Create the Result that reports `error`. `header` is the image's, if that is known."""
    is_input_error = isinstance(error, InputError)
    message = str(error) if is_input_error else repr(error)[:MAX_EXCEPTION_TEXT_LENGTH]
    return Result(
        header=header or Header(),
        query=query,
        status=STATUS_BY_ERROR_TYPE.get(type(error), Result.FAILED),
        message=escape_control_characters(message),
        queue_time=queue_time_s,
    )


class _OptionalPoseLookup:
    """Looks up the image's pose in an optional frame. A failure only adds a warning."""

    def __init__(
        self, transforms: TransformProvider, header: Header, frame_id: str, consequence: str
    ) -> None:
        self.warning = ""
        self._transforms = transforms
        self._header = header
        self._frame_id = frame_id
        self._consequence = consequence

    def lookup_pose(self) -> Pose | None:
        if not self._frame_id:
            return None
        try:
            return self._transforms.lookup_pose(self._header, self._frame_id)
        except NoTransformError as error:
            self.warning = f"{self._consequence}: {error}"
            return None


def process_request(
    request: QueryRequest,
    frame: CameraFrame,
    pipeline: Pipeline,
    transforms: TransformProvider,
    start_time_s: float,
    on_feedback: FeedbackCallback | None = None,
) -> QueryOutput:
    """Run `request` on `frame`.

    Args:
        request: Its `query` already holds the pixel of any click.
        frame: The request's converted frame.
        pipeline: The pipeline to run.
        transforms: Provides the poses in `ground_frame` and `target_frame`.
        start_time_s: When the request left the queue, on the monotonic clock.
        on_feedback: Called with each detection as it is decoded.

    Raises:
        InputError: The query or the frame is invalid, or the request was cancelled.
    """
    parameters = request.parameters
    header = frame.header
    ground = _OptionalPoseLookup(
        transforms, header, parameters.ground_frame, "gravity and height were not used"
    )
    target = _OptionalPoseLookup(
        transforms, header, parameters.target_frame, "nothing was published in the target frame"
    )
    sensor_frame = frame.sensor_frame
    if ground_pose := ground.lookup_pose():
        sensor_frame = sensor_frame.with_ground(ground_pose)

    query = None
    if request.source_boxes != ():  # a 2D detector's empty output is a valid query
        query = message_to_query(request.query, request.source_boxes or ())
    output = pipeline.process_frame(
        sensor_frame,
        query,
        threshold=parameters.threshold,
        target_frame=TargetFrame(parameters.target_frame, target.lookup_pose),
        on_detection=partial(on_feedback, header) if on_feedback else None,
    )

    warnings = [ground.warning, TRUNCATION_MESSAGE if output.truncated else "", target.warning]
    array_3d, array_2d = create_detection_arrays(create_message, output.detections, header)
    result = Result(
        header=header,
        query=request.query,
        status=Result.TRUNCATED if output.truncated else Result.OK,
        message=escape_control_characters("; ".join(filter(None, warnings))),
        readings=output.interpretations,
        detections=array_3d.detections,
        detections_2d=array_2d.detections,
        measured=[detection.measured for detection in output.detections],
        prompts=[detection.prompt for detection in output.detections],
        queue_time=start_time_s - request.arrival_s,
        run_time=monotonic() - start_time_s,
    )
    return QueryOutput(
        result=result,
        pipeline_output=output,
        sensor_frame=sensor_frame,
        target_frame_id=parameters.target_frame.lstrip("/"),
    )
