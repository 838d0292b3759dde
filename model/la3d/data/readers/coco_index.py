"""Indexes the layout of COCO, LVIS and Omni3D: lists of images, annotations and categories."""

from pathlib import Path

from la3d.data.annotations import normalize_name
from la3d.data.fields import Record, check_id, check_record, get_id
from la3d.data.storage.disk_multi_map import DiskMultiMap
from la3d.data.storage.json_stream import iterate_json_lists
from la3d.errors import InputError
from la3d.utils.report import MALFORMED, Report, check_condition

UNUSED_FIELDS = ("segmentation", "bbox3D_cam")  # large, so they are not stored


class CocoIndex:
    """Indexes `path`, and records invalid records in `report`.

    Attributes:
        images: (source location, record) by image id.
        annotations: The annotation records by image id.
        categories: The category names by id.

    Raises:
        InputError: The file is not JSON, or has no valid image.
    """

    def __init__(self, path: Path, report: Report) -> None:
        self.images: dict[int, tuple[str, Record]] = {}
        self.annotations = DiskMultiMap()
        self.categories: dict[int, str] = {}
        for key, location, record in iterate_json_lists(path):
            with report.catch_record_errors(location):
                if key == "annotations":
                    self._add_annotation(check_record(record), location)
                elif key == "images":
                    self._add_image(check_record(record), location)
                elif key == "categories":
                    self._add_category(check_record(record))
        if not self.images:
            raise InputError(f"{path} has no list of images")
        for image_id, location in self.annotations.find_orphans(self.images):
            report.record_error(MALFORMED, location, f"unknown image_id {image_id!r}")

    def get_category_id(self, annotation: Record) -> int:
        """Return the `category_id` of `annotation`. Raise ValueError if it is unknown."""
        category_id: int = get_id(annotation, "category_id")
        check_condition(category_id in self.categories, f"unknown category_id {category_id!r}")
        return category_id

    def _add_annotation(self, record: Record, location: str) -> None:
        for field in UNUSED_FIELDS:
            record.pop(field, None)
        self.annotations.add(get_id(record, "image_id"), location, record)

    def _add_image(self, record: Record, location: str) -> None:
        image_id = get_id(record, "id")
        check_condition(image_id not in self.images, f"duplicate image id {image_id!r}")
        self.images[image_id] = location, record

    def _add_category(self, record: Record) -> None:
        name = str(check_id(record["name"], "name"))
        normalize_name(name)  # rejects a blank name
        self.categories[get_id(record, "id")] = name
