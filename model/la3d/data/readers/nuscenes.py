"""Reads the tables of nuScenes and Lyft: each camera's key frames, with the boxes in its view."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from la3d.data.annotations import (
    UNKNOWN_VALUE,
    AnnotatedImage,
    AnnotationStream,
    Label,
    add_projected_fields,
    assign_category_ids,
    box_to_record,
    create_annotation_stream,
    is_in_image,
    normalize_name,
    parse_label,
)
from la3d.data.fields import (
    Record,
    check_id,
    check_record,
    get_array,
    get_id,
    get_integer,
    get_string,
)
from la3d.data.readers.quaternions import quaternion_to_rotation
from la3d.data.storage.disk_multi_map import DiskMultiMap
from la3d.data.storage.json_stream import iterate_json_lists
from la3d.geometry.boxes_3d import REP_103_AXES, Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.poses import Pose
from la3d.utils.report import MALFORMED, Report, check_condition

T = TypeVar("T")
FRAME_TABLE_FILE_NAME = "sample_data.json"
VISIBILITY_BY_TOKEN = {"1": 0.2, "2": 0.5, "3": 0.7, "4": 0.9}  # the centers of the four bins
CATEGORY_ALIASES = {"trafficcone": "traffic cone", "construction": "construction vehicle"}


def _parse_category_name(category: Record) -> str:
    """Map `human.pedestrian.adult` to `pedestrian`, as Omni3D does."""
    levels = get_string(category, "name").split(".")
    name = levels[1] if len(levels) > 1 else levels[0]
    suffix = " vehicle" if "emergency" in levels else ""
    return normalize_name(CATEGORY_ALIASES.get(name, name) + suffix)


def _parse_pose(record: Record) -> Pose:
    w, x, y, z = get_array(record, "rotation", 4).tolist()
    return Pose(quaternion_to_rotation(w, x, y, z), get_array(record, "translation", 3))


def _parse_world_box(annotation: Record) -> Box3D:
    pose = _parse_pose(annotation)
    width, length, height = get_array(annotation, "size", 3)
    return Box3D(pose.position, np.array([width, height, length]), pose.rotation @ REP_103_AXES.T)


def _resolve_token(table: dict[str, T], record: Record, key: str) -> T:
    """Return the row of `table` that the foreign key `record[key]` refers to."""
    token = get_id(record, key)
    check_condition(token in table, f"unknown {key} {token!r}")
    return table[token]


class _NuScenesTables:
    """The joined tables, each indexed by token."""

    def __init__(self, directory: Path, report: Report) -> None:
        self._directory = directory
        self._report = report
        names = self._read_table("category", _parse_category_name)
        self.category_ids = assign_category_ids(names.values())
        self._instance_names = self._read_table(
            "instance", lambda record: _resolve_token(names, record, "category_token")
        )
        self._sample_scenes = self._read_table(
            "sample", lambda record: get_string(record, "scene_token")
        )
        self._sensors = self._read_table("calibrated_sensor", lambda record: record)
        self.frames = {
            token: (location, frame)
            for token, location, frame in self._iterate_rows("sample_data", self._parse_key_frame)
        }
        used_tokens = {frame["ego_pose_token"] for _, frame in self.frames.values()}
        self._ego_poses = self._read_table(
            "ego_pose",
            lambda record: _parse_pose(record) if get_id(record, "token") in used_tokens else None,
        )
        self._annotations = DiskMultiMap()
        for _, location, record in iterate_json_lists(directory / "sample_annotation.json"):
            with report.catch_record_errors(location):
                sample_token = get_id(check_record(record), "sample_token")
                self._annotations.add(sample_token, location, record)
        for token, location in self._annotations.find_orphans(self._sample_scenes):
            report.record_error(MALFORMED, location, f"unknown sample_token {token!r}")

    def iterate_images(self, image_directory: Path) -> Iterator[AnnotatedImage]:
        for image_id, (location, frame) in enumerate(self.frames.values()):
            with self._report.catch_record_errors(location):
                sensor = self._sensors[frame["calibrated_sensor_token"]]
                camera = Camera.from_matrix(
                    get_array(sensor, "camera_intrinsic", 3, 3),
                    get_integer(frame, "width"),
                    get_integer(frame, "height"),
                )
                ego_in_world = _resolve_token(self._ego_poses, frame, "ego_pose_token")
                world_in_camera = (ego_in_world @ _parse_pose(sensor)).inverse()
                labels = self._iterate_labels(frame["sample_token"], world_in_camera, camera)
                yield AnnotatedImage(
                    id=image_id,
                    source_location=location,
                    camera=camera,
                    path=image_directory / get_string(frame, "filename"),
                    scene=_resolve_token(self._sample_scenes, frame, "sample_token"),
                    labels=list(labels),
                )

    def _iterate_rows(
        self, table_name: str, parse_record: Callable[[Record], T | None]
    ) -> Iterator[tuple[str, str, T]]:
        """Yield (token, source location, value) for each row whose parsed value is not None."""
        for _, location, record in iterate_json_lists(self._directory / f"{table_name}.json"):
            with self._report.catch_record_errors(location):
                value = parse_record(check_record(record))
                if value is not None:
                    yield get_id(record, "token"), location, value

    def _read_table(
        self, table_name: str, parse_record: Callable[[Record], T | None]
    ) -> dict[str, T]:
        return {token: value for token, _, value in self._iterate_rows(table_name, parse_record)}

    def _parse_key_frame(self, record: Record) -> Record | None:
        """Return `record` if it is a camera's key frame."""
        sensor = _resolve_token(self._sensors, record, "calibrated_sensor_token")
        if not (record["is_key_frame"] and sensor["camera_intrinsic"]):
            return None
        for key in ("ego_pose_token", "sample_token"):
            check_id(record[key], key)
        return record

    def _iterate_labels(
        self, sample_token: str, world_in_camera: Pose, camera: Camera
    ) -> Iterator[Label]:
        for location, record in self._annotations.get(sample_token):
            with self._report.catch_record_errors(location):
                world_box = _parse_world_box(record)
                box = world_box.transform(world_in_camera.rotation, world_in_camera.position)
                if box.center[2] <= 0 or not is_in_image(camera.project_box(box), camera):
                    self._report.counts["labels dropped: out of this camera's view"] += 1
                    continue
                visibility_token = str(record["visibility_token"])
                fields = box_to_record(box) | {
                    "visibility": VISIBILITY_BY_TOKEN.get(visibility_token, UNKNOWN_VALUE),
                    "lidar_pts": record["num_lidar_pts"],
                }
                name = _resolve_token(self._instance_names, record, "instance_token")
                yield add_projected_fields(parse_label(fields, self.category_ids[name]), camera)


def read_nuscenes(
    directory: Path, image_directory: Path | None, report: Report
) -> AnnotationStream:
    """Open a nuScenes or Lyft dataset. Boxes are transformed to each camera's frame.

    Args:
        directory: Contains the tables, as `v1.0-trainval` does.
        image_directory: The base of relative image paths. None uses the parent of `directory`.
        report: Records each invalid record, which is then skipped.
    """
    tables = _NuScenesTables(directory, report)
    images = tables.iterate_images(image_directory or directory.absolute().parent)
    return create_annotation_stream(images, len(tables.frames), tables.category_ids)
