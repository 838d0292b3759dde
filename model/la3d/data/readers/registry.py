"""Selects the reader for a dataset of 3D labels."""

from pathlib import Path

from la3d.data.annotations import Annotations, AnnotationStream
from la3d.data.readers import csv_labels, kitti, nuscenes, omni3d
from la3d.errors import InputError
from la3d.utils.report import Report

READERS_BY_SUFFIX = {
    ".json": omni3d.read_omni3d,
    ".csv": csv_labels.read_csv_labels,
    ".tsv": csv_labels.read_csv_labels,
}


def open_annotations(
    path: Path, report: Report, image_directory: Path | None = None
) -> AnnotationStream:
    """Open a dataset for streaming.

    Args:
        path: An Omni3D or CSV file, or a KITTI or nuScenes directory.
        report: Records each invalid record, which is then skipped.
        image_directory: The base of relative image paths. None uses the format's default.

    Raises:
        InputError: `path` does not exist, or is in no supported format.
    """
    for directory in (path, path / "training"):
        if (directory / kitti.LABEL_DIRECTORY_NAME).is_dir():
            return kitti.read_kitti(directory, image_directory, report)
    if (path / nuscenes.FRAME_TABLE_FILE_NAME).exists():
        return nuscenes.read_nuscenes(path, image_directory, report)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.is_dir() or path.suffix.lower() not in READERS_BY_SUFFIX:
        raise InputError(
            f"{path} is not an Omni3D .json file, a .csv file, a KITTI directory with "
            f"{kitti.LABEL_DIRECTORY_NAME}, or a nuScenes directory with "
            f"{nuscenes.FRAME_TABLE_FILE_NAME}"
        )
    return READERS_BY_SUFFIX[path.suffix.lower()](path, image_directory, report)


def read_annotations(path: Path, image_directory: Path | None = None) -> Annotations:
    """Read a complete dataset. The arguments are those of `open_annotations`.

    Raises:
        InputError: Any record is invalid, because skipping it would change a score.
    """
    stream = open_annotations(path, Report(strict=True), image_directory)
    return Annotations(list(stream.images), stream.categories)
