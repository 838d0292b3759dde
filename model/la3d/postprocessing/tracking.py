"""Assigns an object the same id in each frame of a stream."""

from dataclasses import dataclass, field, replace
from itertools import count

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from la3d.core.detection import Detection
from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.camera import Camera
from la3d.geometry.poses import Pose
from la3d.utils.arrays import Array

# A track ends once it is unmatched for both this long and this many frames.
MAX_TRACK_AGE_S = 1.5
MIN_MISSED_FRAMES = 3
MAX_MISSED_FRAMES = 100  # ends tracks even if the stamps do not advance
BEARING_TOLERANCE = 0.3  # fraction of the box's angular size
BEARING_TOLERANCE_RATE = 0.15  # radians per second since the last match
BEARING_RATE_WEIGHTS = np.array([1, 0.4])  # azimuth, elevation
LOG_SIZE_TOLERANCE = 0.2
LOG_SIZE_TOLERANCE_RATE = 0.2  # per second since the last match
APPEARANCE_TOLERANCE = 0.09  # mean absolute difference between thumbnails
MISSED_TRACK_COST = 1.0
MAX_MATCH_COST = 6.0
MIN_FRAME_INTERVAL_S = 0.03
THUMBNAIL_SIZE_PX = (6, 6)


@dataclass(eq=False)
class _Track:
    """An object's last observation. One that is not yet matched has an empty id."""

    id: str
    label: str
    stamp_s: float
    position: Array
    """(3,) metres in the fixed frame, on the ray through the 2D box's center."""
    size: Array
    """(2,) width and height at that range, in metres."""
    thumbnail: Array
    velocity: Array = field(default_factory=lambda: np.zeros(4))
    """Of `compute_measurement`, per second, apart from the camera's known motion."""
    missed_frames: int = 0

    def compute_measurement(self, camera_pose: Pose) -> Array:
        """Return azimuth, elevation, and the logs of the angular width and height."""
        local = camera_pose.inverse().apply(self.position)
        x, y, z = local
        angles = np.arctan2([x, y], [z, np.hypot(x, z)])
        return np.append(angles, np.log(self.size / np.linalg.norm(local)))

    def is_active(self, stamp_s: float) -> bool:
        """Whether it may still be matched in a frame of `stamp_s`. A jump back ends it."""
        age_s = stamp_s - self.stamp_s
        is_recent = self.missed_frames < MIN_MISSED_FRAMES or age_s < MAX_TRACK_AGE_S
        return age_s >= 0 and is_recent and self.missed_frames < MAX_MISSED_FRAMES


def _create_observation(
    detection: Detection, image: Array, camera: Camera, pose: Pose, stamp_s: float
) -> _Track:
    box = camera.clip_boxes(detection.box_2d)
    ray = camera.unproject_pixels(get_box_centers(box)[None])[0]
    x1, y1, x2, y2 = box.astype(int)
    crop = image[min(y1, len(image) - 1) : y2 + 1, min(x1, image.shape[1] - 1) : x2 + 1]
    return _Track(
        id="",
        label=detection.label,
        stamp_s=stamp_s,
        position=pose.apply(ray * detection.range / np.linalg.norm(ray)),
        size=get_box_sizes(box).clip(min=1) / (camera.fx, camera.fy) * detection.range,
        thumbnail=np.sqrt(cv2.resize(crop, THUMBNAIL_SIZE_PX, interpolation=cv2.INTER_AREA) / 255),
    )


def _compute_costs(tracks: list[_Track], observations: list[_Track], pose: Pose) -> Array:
    """(tracks, observations)"""
    costs = np.zeros((len(tracks), len(observations)))
    if not observations:
        return costs
    measurements = np.array([each.compute_measurement(pose) for each in observations])
    thumbnails = np.array([each.thumbnail for each in observations])
    for row, track in enumerate(tracks):
        elapsed_s = observations[0].stamp_s - track.stamp_s
        motion = track.velocity * min(elapsed_s, MAX_TRACK_AGE_S)
        errors = np.abs(measurements - track.compute_measurement(pose) - motion)
        bearing_tolerances = (
            BEARING_TOLERANCE * np.exp(measurements[:, 2:])
            + BEARING_TOLERANCE_RATE * elapsed_s * BEARING_RATE_WEIGHTS
        )
        size_tolerance = LOG_SIZE_TOLERANCE + LOG_SIZE_TOLERANCE_RATE * elapsed_s
        cost = (
            np.linalg.norm(errors[:, :2] / bearing_tolerances, axis=1)
            + errors[:, 2:].mean(axis=1) / size_tolerance
            + np.abs(track.thumbnail - thumbnails).mean(axis=(1, 2, 3)) / APPEARANCE_TOLERANCE
            + MISSED_TRACK_COST * min(track.missed_frames, 1)
        )
        has_same_label = [each.label == track.label for each in observations]
        costs[row] = np.where(has_same_label, cost, MAX_MATCH_COST)
    return costs


class Tracker:
    """Matches detections to tracks by bearing, size and appearance. Not thread safe."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._new_ids = map(str, count(1))
        self._pose = Pose()
        self._frame_id = ""

    def assign_track_ids(
        self,
        detections: list[Detection],
        image: Array,
        camera: Camera,
        stamp_s: float,
        pose: Pose | None = None,
        frame_id: str = "",
    ) -> list[Detection]:
        """Return `detections`, which are in the optical frame, with their `id` set.

        Args:
            detections: All those of one frame.
            image: That frame's (height, width, 3) uint8 pixels.
            camera: The calibration of `image`.
            stamp_s: The frame's time, in seconds.
            pose: The camera in the fixed frame. If it is None, or `frame_id` has changed, the
                camera is assumed not to have moved since the last frame.
            frame_id: The name of the fixed frame.
        """
        if pose is not None:
            self._update_pose(pose, frame_id)
        pose = self._pose
        tracks = [track for track in self._tracks if track.is_active(stamp_s)]
        observations = [
            _create_observation(detection, image, camera, pose, stamp_s) for detection in detections
        ]
        costs = _compute_costs(tracks, observations, pose)
        for row, column in zip(*linear_sum_assignment(costs.clip(max=MAX_MATCH_COST)), strict=True):
            if costs[row, column] < MAX_MATCH_COST:
                track = tracks[row]
                observation = observations[column]
                change = observation.compute_measurement(pose) - track.compute_measurement(pose)
                velocity = change / max(stamp_s - track.stamp_s, MIN_FRAME_INTERVAL_S)
                observation.id = track.id
                observation.velocity = (track.velocity + velocity) / 2
        for observation in observations:
            observation.id = observation.id or next(self._new_ids)
        ids = [observation.id for observation in observations]
        missed = [track for track in tracks if track.id not in ids]
        for track in missed:
            track.missed_frames += 1
        self._tracks = observations + missed
        return [replace(each, id=track_id) for each, track_id in zip(detections, ids, strict=True)]

    def _update_pose(self, pose: Pose, frame_id: str) -> None:
        if frame_id != self._frame_id:
            frame_change = pose @ self._pose.inverse()
            for track in self._tracks:
                track.position = frame_change.apply(track.position)
        self._pose = pose
        self._frame_id = frame_id
