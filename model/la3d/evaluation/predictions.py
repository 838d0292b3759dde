"""Reads the prediction files that `la3d predict` writes."""

import math
from dataclasses import dataclass
from pathlib import Path

from la3d.data.annotations import Annotations, parse_box
from la3d.data.fields import check_record, get_array, get_id, get_number
from la3d.data.storage.json_stream import iterate_json_lists
from la3d.errors import InputError
from la3d.geometry.boxes_3d import Box3D
from la3d.utils.report import Report, check_condition


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Prediction:
    """One record of a prediction file."""

    image_id: int
    category_id: int
    score: float
    box: Box3D
    box_2d: tuple[float, float, float, float] | None = None
    """(x1, y1, x2, y2) pixels."""
    label: str = ""
    """For a text prompt, the phrase."""


def read_predictions(path: Path, annotations: Annotations) -> list[Prediction]:
    """Read the JSON list at `path`.

    Raises:
        InputError: A record is malformed, or has an id that is not in `annotations`.
    """
    valid_ids = {
        "image_id": {image.id for image in annotations.images},
        "category_id": set(annotations.categories),
    }
    predictions = []
    report = Report(strict=True)
    for key, source_location, record in iterate_json_lists(path):
        if key:
            raise InputError(f"{path} is not a list of predictions")
        with report.catch_record_errors(source_location):
            check_record(record)
            for name, ids in valid_ids.items():
                check_condition(
                    get_id(record, name) in ids, f"the annotations have no {name} {record[name]!r}"
                )
            check_condition(math.isfinite(get_number(record, "score")), "the score is not finite")
            box_2d = None
            if "bbox" in record:
                x, y, width, height = get_array(record, "bbox", 4).tolist()
                box_2d = (x, y, x + width, y + height)
            prediction = Prediction(
                image_id=record["image_id"],
                category_id=record["category_id"],
                score=record["score"],
                box=parse_box(record),
                box_2d=box_2d,
                label=str(record.get("label", "")),
            )
            predictions.append(prediction)
    return predictions
