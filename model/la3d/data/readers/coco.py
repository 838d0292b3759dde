"""Reads 2D labels: COCO, LVIS, and referring expressions in MDETR's JSON or RefCOCO's pickles."""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from la3d.data.annotations import normalize_name
from la3d.data.fields import (
    Record,
    check_id,
    check_record,
    get_id,
    get_integer,
    get_list,
    get_numbers,
    get_records,
    get_string,
)
from la3d.data.overlapping_names import compute_name_overlaps
from la3d.data.readers.coco_index import CocoIndex
from la3d.errors import InputError
from la3d.utils.report import Report, check_condition

Box2D = tuple[float, float, float, float]
"""(x1, y1, x2, y2) in pixels."""
_ReferencesByImage = dict[int, list[tuple[str, Record]]]


@dataclass(frozen=True, kw_only=True)
class AnnotatedImage2D:
    """An image file with the 2D boxes of its phrases."""

    source_location: str
    path: Path
    size: tuple[int, int]
    """(width, height) in pixels."""
    boxes: dict[str, list[Box2D]] = field(default_factory=lambda: defaultdict(list))
    """Every match of each phrase."""
    absent: list[str] = field(default_factory=list)
    """The category names that are known to have no match."""


def _parse_image(location: str, record: Record, image_directory: Path) -> AnnotatedImage2D:
    file_name = get_string(record, "file_name", "")
    if not file_name:
        file_name = "/".join(get_string(record, "coco_url").split("/")[-2:])
    size = get_integer(record, "width"), get_integer(record, "height")
    return AnnotatedImage2D(source_location=location, path=image_directory / file_name, size=size)


def _parse_box(annotation: Record) -> Box2D:
    x, y, width, height = get_numbers(annotation, "bbox", 4)
    is_valid = math.isfinite(x + y + width + height) and min(width, height) > 0
    check_condition(is_valid, "bbox must be finite, with a positive width and height")
    return x, y, x + width, y + height


def _get_category_ids(image_record: Record, key: str) -> list[Any]:
    return [check_id(value, f"each item of {key}") for value in get_list(image_record, key, [])]


class _AbsentCategories:
    """The categories that an image's labels exclude. A label "boy" does not exclude "person"."""

    def __init__(self, categories: dict[int, str]) -> None:
        self._ids = list(categories)
        self._rows = {category_id: row for row, category_id in enumerate(self._ids)}
        self._overlaps = compute_name_overlaps(
            [normalize_name(name) for name in categories.values()]
        )

    def select_ids(self, image_record: Record, present_ids: set[int]) -> list[int]:
        rows = [self._rows[category_id] for category_id in present_ids]
        is_absent = np.ravel(~self._overlaps[rows].any(axis=0)).tolist()
        if "neg_category_ids" not in image_record:
            return list(compress(self._ids, is_absent))
        # LVIS checks each image for only a subset of its categories.
        checked_ids = _get_category_ids(image_record, "neg_category_ids")
        for category_id in checked_ids:
            check_condition(
                category_id in self._rows, f"unknown id {category_id!r} in neg_category_ids"
            )
        return [category_id for category_id in checked_ids if is_absent[self._rows[category_id]]]


def _add_category_boxes(
    image: AnnotatedImage2D,
    image_record: Record,
    index: CocoIndex,
    absent_categories: _AbsentCategories,
    report: Report,
) -> None:
    """Omit a category with a missing box, which would train the model to miss that object."""
    boxes_by_category = defaultdict(list)
    present_ids = set[int]()
    incomplete_ids = set(_get_category_ids(image_record, "not_exhaustive_category_ids"))
    for location, annotation in index.annotations.get(image_record["id"]):
        with report.catch_record_errors(location):
            category_id = index.get_category_id(annotation)
            present_ids.add(category_id)
            was_complete = category_id not in incomplete_ids
            incomplete_ids.add(category_id)  # until its box is known to be valid
            boxes_by_category[category_id].append(_parse_box(annotation))
            if was_complete and not annotation.get("iscrowd"):
                incomplete_ids.remove(category_id)
    for category_id, boxes in boxes_by_category.items():
        if category_id in incomplete_ids:
            report.counts["labels dropped: their category is not fully labelled"] += len(boxes)
        else:
            image.boxes[normalize_name(index.categories[category_id])] += boxes
    absent_ids = absent_categories.select_ids(image_record, present_ids)
    image.absent.extend(index.categories[category_id] for category_id in absent_ids)


def _get_spans(annotation: Record) -> list[list[int]]:
    spans = get_list(annotation, "tokens_positive")
    for span in spans:
        is_pair = isinstance(span, list) and [type(index) for index in span] == [int, int]
        check_condition(is_pair, "tokens_positive must be pairs of integers")
    return spans


def _add_caption_boxes(
    image: AnnotatedImage2D, image_record: Record, index: CocoIndex, report: Report
) -> None:
    caption = get_string(image_record, "caption")
    is_single_phrase = "refcoco" in get_string(image_record, "dataset_name", "")
    for location, annotation in index.annotations.get(image_record["id"]):
        with report.catch_record_errors(location):
            spans = [[0, len(caption)]] if is_single_phrase else _get_spans(annotation)
            for start, end in spans:
                image.boxes[normalize_name(caption[start:end])].append(_parse_box(annotation))


def _iterate_coco_images(
    index: CocoIndex, absent_categories: _AbsentCategories, image_directory: Path, report: Report
) -> Iterator[AnnotatedImage2D]:
    for location, record in index.images.values():
        with report.catch_record_errors(location):
            image = _parse_image(location, record, image_directory)
            if "caption" in record:
                _add_caption_boxes(image, record, index, report)
            else:
                _add_category_boxes(image, record, index, absent_categories, report)
            yield image


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads built-in containers and scalars only."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run code ({module}.{name})")


def _read_references(path: Path, split: str, report: Report) -> _ReferencesByImage:
    try:
        with path.open("rb") as file:
            references = list(_RestrictedUnpickler(file, encoding="utf-8", errors="replace").load())
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"{path} is not a list of RefCOCO references: {error}") from error
    references_by_image = defaultdict(list)
    for reference_index, reference in enumerate(references):
        location = f"{path}: [{reference_index}]"
        with report.catch_record_errors(location):
            if get_string(check_record(reference), "split").lower() == split.lower():
                references_by_image[get_id(reference, "image_id")].append((location, reference))
            else:
                report.counts["references of other splits"] += 1
    return references_by_image


def _add_reference_boxes(
    image: AnnotatedImage2D, reference: Record, annotations_by_id: dict[Any, Record]
) -> None:
    annotation_id = get_id(reference, "ann_id")
    check_condition(
        annotation_id in annotations_by_id, f"its image has no ann_id {annotation_id!r}"
    )
    sentences = get_records(reference, "sentences")
    phrases = [normalize_name(get_string(sentence, "sent")) for sentence in sentences]
    for phrase in dict.fromkeys(phrases):
        image.boxes[phrase].append(_parse_box(annotations_by_id[annotation_id]))


def _iterate_refcoco_images(
    references_by_image: _ReferencesByImage, index: CocoIndex, image_directory: Path, report: Report
) -> Iterator[AnnotatedImage2D]:
    for image_id, references in references_by_image.items():
        first_location, _ = references[0]
        with report.catch_record_errors(first_location):
            check_condition(image_id in index.images, f"unknown image_id {image_id!r}")
            image = _parse_image(*index.images[image_id], image_directory)
            annotations_by_id = {
                get_id(record, "id"): record for _, record in index.annotations.get(image_id)
            }
            for location, reference in references:
                with report.catch_record_errors(location):
                    _add_reference_boxes(image, reference, annotations_by_id)
            yield image


def read_annotations_2d(
    path: Path, image_directory: Path | None, split: str, report: Report
) -> tuple[Iterator[AnnotatedImage2D], int]:
    """Open a dataset of 2D labels, and return its images and their count.

    Args:
        path: COCO, LVIS or MDETR JSON, or a RefCOCO pickle beside its `instances.json`.
        image_directory: The base of relative image paths. None uses the directory of `path`.
        split: The split to read from a RefCOCO pickle.
        report: Records each invalid record, which is then skipped.

    Raises:
        InputError: The file is in none of these formats.
    """
    image_directory = image_directory or path.parent
    if path.suffix.lower() in (".p", ".pkl"):
        references = _read_references(path, split, report)
        index = CocoIndex(path.with_name("instances.json"), report)
        return _iterate_refcoco_images(references, index, image_directory, report), len(references)
    index = CocoIndex(path, report)
    absent_categories = _AbsentCategories(index.categories)
    images = _iterate_coco_images(index, absent_categories, image_directory, report)
    return images, len(index.images)
