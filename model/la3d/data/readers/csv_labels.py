"""Reads a user's own labels: a CSV file with one row for each object."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from la3d.data.annotations import (
    AnnotatedImage,
    AnnotationStream,
    Label,
    add_projected_fields,
    assign_category_ids,
    create_annotation_stream,
    normalize_name,
    parse_label,
)
from la3d.data.fields import Record
from la3d.data.readers.csv_numbers import find_decimal_mark, parse_number
from la3d.data.readers.quaternions import quaternion_to_rotation
from la3d.data.storage.disk_multi_map import DiskMultiMap
from la3d.errors import InputError
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import rotation_about_axis
from la3d.io.images import read_image_size
from la3d.utils.arrays import Array
from la3d.utils.report import Report, check_condition

INTRINSICS_COLUMNS = ("fx", "fy", "cx", "cy")
CENTER_COLUMNS = ("x", "y", "z")
SIZE_COLUMNS = ("width", "height", "length")
QUATERNION_COLUMNS = ("qx", "qy", "qz", "qw")
BOX_2D_COLUMNS = ("x1", "y1", "x2", "y2")
REQUIRED_COLUMNS = ("image", *INTRINSICS_COLUMNS, "category", *CENTER_COLUMNS, *SIZE_COLUMNS)
PIXEL_COLUMNS = {*INTRINSICS_COLUMNS, *BOX_2D_COLUMNS}
NUMERIC_COLUMNS = {*PIXEL_COLUMNS, *CENTER_COLUMNS, *SIZE_COLUMNS, *QUATERNION_COLUMNS, "yaw"}
KNOWN_COLUMNS = {*REQUIRED_COLUMNS, *NUMERIC_COLUMNS, "scene", "depth"}
DELIMITERS = ",;\t"


def _find_missing_columns(columns: set[str]) -> list[str]:
    missing_columns = [name for name in REQUIRED_COLUMNS if name not in columns]
    if "yaw" not in columns and not columns.issuperset(QUATERNION_COLUMNS):
        missing_columns.append("yaw (or qx, qy, qz and qw)")
    return missing_columns


def _parse_header(header: list[str], path: Path) -> list[str]:
    columns = [name.strip().lower() for name in header]
    if missing_columns := _find_missing_columns(set(columns)):
        raise InputError(f"{path} has no column {', '.join(missing_columns)}")
    for name in sorted(KNOWN_COLUMNS):
        if columns.count(name) > 1:
            raise InputError(f"{path} has the column {name} twice")
    for name in ("pitch", "roll"):
        if name in columns:
            raise InputError(f"{path}: {name} would be ignored; give qx, qy, qz and qw instead")
    return columns


def _find_header(lines: Iterable[str]) -> tuple[int, str]:
    """Return the header's line index and delimiter. A title above it may mention column names."""
    best_match_count = 0
    best_header = (0, ",")
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            names = {cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)}
            if not _find_missing_columns(names):
                return index, delimiter
            match_count = len(names & KNOWN_COLUMNS)
            if match_count > best_match_count:
                best_match_count = match_count
                best_header = (index, delimiter)
    return best_header


def _read_cells(path: Path) -> Iterator[tuple[str, str, list[str], list[str]]]:
    """Yield the source location, delimiter, column names and cells of each non-empty row."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            header_index, delimiter = _find_header(file)
            file.seek(0)
            lines = islice(file, header_index, None)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            columns = _parse_header(next(reader, []), path)
            for cells in reader:
                if "".join(cells).strip():
                    location = f"{path}:{header_index + reader.line_num}"
                    yield location, delimiter, columns, [cell.strip() for cell in cells]
        except (UnicodeError, csv.Error) as error:
            raise InputError(f"{path} is not CSV in UTF-8: {error}") from error


def _find_decimal_marks(path: Path) -> set[str]:
    """Return the decimal marks that the file's unambiguous numbers or its delimiter imply."""
    decimal_marks = set[str]()
    is_comma_delimited = False
    for _, delimiter, columns, cells in _read_cells(path):
        is_comma_delimited = delimiter == ","
        for name, cell in zip(columns, cells, strict=False):
            if name in NUMERIC_COLUMNS:
                decimal_marks.add(find_decimal_mark(cell))
    decimal_marks.discard("")
    return {"."} if is_comma_delimited and not decimal_marks else decimal_marks


def _check_cell_count(columns: list[str], cells: list[str], delimiter: str) -> None:
    """An unquoted comma in a number shifts the later cells, possibly into an empty last column."""
    extra_cells = cells[len(columns) :]
    if not extra_cells:
        return
    may_be_shifted = (
        delimiter == ","
        and columns[-1] not in NUMERIC_COLUMNS
        and re.fullmatch(r"[-+]?[\d.]+", cells[len(columns) - 1])
    )
    if any(extra_cells) or may_be_shifted:
        hint = "; remove thousands separators, and quote decimal commas" if delimiter == "," else ""
        raise ValueError(f"it has more cells ({len(cells)}) than columns ({len(columns)}){hint}")


def _read_rows(path: Path, report: Report) -> Iterator[tuple[str, Record]]:
    """Yield each row's source location and non-empty cells, with floats in the numeric columns."""
    decimal_marks = _find_decimal_marks(path)
    for location, delimiter, columns, cells in _read_cells(path):
        with report.catch_record_errors(location):
            _check_cell_count(columns, cells, delimiter)
            row: Record = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
            for name, cell in row.items():
                if name in NUMERIC_COLUMNS:
                    row[name] = parse_number(cell, name, decimal_marks, name in PIXEL_COLUMNS)
            yield location, row


def _get_values(row: Record, columns: tuple[str, ...]) -> list[float]:
    return [row[name] for name in columns]


def _parse_rotation(row: Record) -> Array:
    if not row.keys() & QUATERNION_COLUMNS:
        return rotation_about_axis(1, np.radians(row["yaw"]))
    check_condition("yaw" not in row, "it has both a yaw and a quaternion")
    x, y, z, w = _get_values(row, QUATERNION_COLUMNS)
    return quaternion_to_rotation(w, x, y, z)


def _parse_row(row: Record, category_id: int, camera: Camera) -> Label:
    check_condition(
        _get_values(row, INTRINSICS_COLUMNS) == [camera.fx, camera.fy, camera.cx, camera.cy],
        "an earlier row has different fx, fy, cx or cy for this image",
    )
    dimensions = _get_values(row, SIZE_COLUMNS)
    check_condition(min(dimensions) > 0, "width, height and length must be positive")
    record = {
        "center_cam": _get_values(row, CENTER_COLUMNS),
        "dimensions": dimensions,
        "R_cam": _parse_rotation(row),
    }
    if row.keys() & BOX_2D_COLUMNS:
        x1, y1, x2, y2 = _get_values(row, BOX_2D_COLUMNS)
        check_condition(x1 < x2 and y1 < y2, "the 2D box needs x1 < x2 and y1 < y2")
        record["bbox2D_tight"] = [x1, y1, x2, y2]
    return add_projected_fields(parse_label(record, category_id), camera)


def read_csv_labels(path: Path, image_directory: Path | None, report: Report) -> AnnotationStream:
    """Open a CSV file of labels.

    Args:
        path: UTF-8 text, delimited by commas, semicolons or tabs.
        image_directory: The base of relative image paths. None uses the directory of `path`.
        report: Records each invalid row, which is then skipped.

    Raises:
        InputError: The file is not CSV in UTF-8, or its header is invalid.
    """
    base_directory = image_directory or path.parent
    rows_by_image = DiskMultiMap()
    first_rows: dict[Path, tuple[str, Record, list[float]]] = {}
    category_names = set()

    def resolve_path(cell: str) -> Path:
        return base_directory / cell.replace("\\", "/")

    for location, row in _read_rows(path, report):
        with report.catch_record_errors(location):
            image_path = resolve_path(row["image"])
            intrinsics = _get_values(row, INTRINSICS_COLUMNS)
            category_names.add(normalize_name(row["category"]))
            first_rows.setdefault(image_path, (location, row, intrinsics))
            rows_by_image.add(image_path, location, row)
    category_ids = assign_category_ids(category_names)

    def iterate_labels(image_path: Path, camera: Camera) -> Iterator[Label]:
        for location, row in rows_by_image.get(image_path):
            with report.catch_record_errors(location):
                yield _parse_row(row, category_ids[normalize_name(row["category"])], camera)

    def iterate_images() -> Iterator[AnnotatedImage]:
        for image_id, (image_path, (location, row, intrinsics)) in enumerate(first_rows.items()):
            with report.catch_record_errors(location):
                fx, fy, cx, cy = intrinsics
                width, height = read_image_size(image_path)
                camera = Camera(fx=fx, fy=fy, cx=cx, cy=cy, width=width, height=height)
                yield AnnotatedImage(
                    id=image_id,
                    source_location=location,
                    camera=camera,
                    path=image_path,
                    depth_path=resolve_path(row["depth"]) if "depth" in row else None,
                    scene=row.get("scene") or row["image"],
                    labels=list(iterate_labels(image_path, camera)),
                )

    return create_annotation_stream(iterate_images(), len(first_rows), category_ids)
