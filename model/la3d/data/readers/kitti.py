"""Reads KITTI's object layout: a directory with `image_2`, `label_2` and `calib`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from la3d.data.annotations import (
    UNKNOWN_VALUE,
    AnnotatedImage,
    AnnotationStream,
    Label,
    add_projected_fields,
    assign_category_ids,
    create_annotation_stream,
    normalize_name,
    parse_label,
)
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import rotation_about_axis
from la3d.io.calibration import read_kitti_projection
from la3d.io.images import read_image_size
from la3d.utils.arrays import Array
from la3d.utils.report import Report, check_condition

LABEL_DIRECTORY_NAME = "label_2"
CATEGORY_ALIASES = {"person sitting": "pedestrian"}
IGNORED_CATEGORIES = ("dontcare", "misc")
# KITTI's levels are qualitative: fully visible, partly occluded and largely occluded.
VISIBILITY_BY_OCCLUSION_LEVEL = {0: 1.0, 1: 0.6, 2: 0.25}


def _read_rows(path: Path) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the source location, category name and remaining fields of each non-empty line."""
    for line_number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if fields := line.split():
            name = fields[0].replace("_", " ").lower()
            yield f"{path}:{line_number}", CATEGORY_ALIASES.get(name, name), fields[1:]


def _parse_row(fields: list[str], category_id: int, camera_offset: Array) -> Label:
    check_condition(len(fields) in (14, 15), f"expected 15 fields, not {len(fields) + 1}")
    # Truncation is computed from the projected box instead, as in Omni3D.
    _, occlusion_level, _, *box_2d, height, width, length, x, y, z, yaw = map(float, fields[:14])
    record = {
        "center_cam": np.array([x, y - height / 2, z]) + camera_offset,  # y is the bottom face
        "dimensions": [width, height, length],
        "R_cam": rotation_about_axis(1, yaw),
        "bbox2D_tight": box_2d,
        "visibility": VISIBILITY_BY_OCCLUSION_LEVEL.get(int(occlusion_level), UNKNOWN_VALUE),
    }
    return parse_label(record, category_id)


def read_kitti(directory: Path, image_directory: Path | None, report: Report) -> AnnotationStream:
    """Open a KITTI dataset. Boxes are translated to the left color camera's frame.

    Args:
        directory: Contains `label_2` and `calib`.
        image_directory: Contains the images. None uses `image_2` in `directory`.
        report: Records each invalid row or file, which is then skipped.
    """
    label_paths = sorted((directory / LABEL_DIRECTORY_NAME).glob("*.txt"))
    names = {name for label_path in label_paths for _, name, _ in _read_rows(label_path)}
    category_ids = assign_category_ids(
        normalize_name(name) for name in names if name not in IGNORED_CATEGORIES and name.strip()
    )
    default_directory = directory / "image_2"
    image_paths = {path.stem: path for path in (image_directory or default_directory).iterdir()}

    def iterate_labels(label_path: Path, camera: Camera, camera_offset: Array) -> Iterator[Label]:
        for location, name, fields in _read_rows(label_path):
            with report.catch_record_errors(location):
                if name in IGNORED_CATEGORIES:
                    report.counts["labels dropped: DontCare or Misc"] += 1
                else:
                    label = _parse_row(fields, category_ids[normalize_name(name)], camera_offset)
                    yield add_projected_fields(label, camera)

    def iterate_images() -> Iterator[AnnotatedImage]:
        for image_id, label_path in enumerate(label_paths):
            with report.catch_record_errors(str(label_path)):
                stem = label_path.stem
                image_path = image_paths.get(stem, default_directory / f"{stem}.png")
                projection = read_kitti_projection(directory / "calib" / label_path.name)
                camera = Camera.from_matrix(projection, *read_image_size(image_path))
                # Labels are in the reference camera's frame, which is beside the color camera.
                camera_offset = np.linalg.solve(projection[:, :3], projection[:, 3])
                yield AnnotatedImage(
                    id=image_id,
                    source_location=str(label_path),
                    camera=camera,
                    path=image_path,
                    scene=stem,
                    labels=list(iterate_labels(label_path, camera, camera_offset)),
                )

    return create_annotation_stream(iterate_images(), len(label_paths), category_ids)
