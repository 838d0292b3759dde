"""The one path from a frame and a query to detections, for the node, bags and `predict`.

frame + query -> ground in 2D -> decode -> fuse depth -> filter -> track -> transform

`Detector.stream` runs the first four stages.
"""

from collections.abc import Callable
from dataclasses import dataclass

from la3d.core.detection import Detection, sort_by_range
from la3d.core.query import DEFAULT_THRESHOLD, Query
from la3d.core.sensor_frame import SensorFrame
from la3d.detector import Detector
from la3d.geometry.poses import Pose
from la3d.postprocessing.tracking import Tracker
from la3d.utils.cancellation import raise_if_cancelled


@dataclass(frozen=True)
class TargetFrame:
    """A fixed frame in which to track, and to report the detections as well."""

    frame_id: str
    lookup_pose: Callable[[], Pose | None]
    """Returns the output frame's pose in it, if known. It is called after decoding, when a
    transform that lags behind the image has arrived."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PipelineOutput:
    """The same detections in up to three frames, index for index, nearest first."""

    detections: list[Detection]
    """In the output frame."""
    camera_detections: list[Detection]
    """In the camera's own optical frame, for drawing on the image."""
    target_detections: list[Detection] | None
    """In the target frame. None if there is none, or its pose is unknown."""
    interpretations: list[str]
    """One for each of the query's phrases."""
    truncated: bool
    """Whether the model was stopped early, so that objects may be missing."""


class Pipeline:
    """Runs queries on frames. With a `tracker`, give it one stream's frames, in time order."""

    def __init__(self, detector: Detector, tracker: Tracker | None = None) -> None:
        self._detector = detector
        self._tracker = tracker

    def process_frame(
        self,
        frame: SensorFrame,
        query: Query | None,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        target_frame: TargetFrame | None = None,
        on_detection: Callable[[Detection], None] | None = None,
    ) -> PipelineOutput:
        """Run `query` on `frame`.

        Args:
            frame: The image, its calibration and any depth.
            query: None if there is nothing to locate, as when a 2D detector found no box.
            threshold: The minimum confidence of a phrase's match, from 0 to 1.
            target_frame: A fixed frame in which to track and to report as well.
            on_detection: Called with each detection as it is decoded, in the output frame.

        Raises:
            InputError: The frame or the query is invalid.
        """
        camera_detections: list[Detection] = []
        interpretations: list[str] = []
        is_truncated = False
        if query is not None:
            stream = self._detector.stream(
                frame.image, frame.camera, query, depth=frame.depth, threshold=threshold
            )
            for detection in stream:
                raise_if_cancelled()
                camera_detections.append(detection)
                if on_detection:
                    on_detection(detection.transform(frame.camera_pose))
            interpretations = stream.interpretations
            is_truncated = stream.truncated
        camera_detections = sort_by_range(camera_detections, frame.camera_pose)

        target_pose = target_frame.lookup_pose() if target_frame else None
        camera_in_target = target_pose @ frame.camera_pose if target_pose else None
        raise_if_cancelled()
        if self._tracker:
            frame_id = target_frame.frame_id if target_frame else ""
            camera_detections = self._tracker.assign_track_ids(
                camera_detections,
                frame.image,
                frame.camera,
                frame.stamp_s,
                camera_in_target,
                frame_id,
            )

        target_detections = None
        if camera_in_target:
            target_detections = [each.transform(camera_in_target) for each in camera_detections]
        return PipelineOutput(
            detections=[detection.transform(frame.camera_pose) for detection in camera_detections],
            camera_detections=camera_detections,
            target_detections=target_detections,
            interpretations=interpretations,
            truncated=is_truncated,
        )
