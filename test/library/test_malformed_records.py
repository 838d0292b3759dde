"""A field of a wrong type is reported with its location, and programming errors propagate."""

import json
import pickle
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from la3d import InputError
from la3d.data.curation import stages
from la3d.data.curation.conversations import parse_conversation
from la3d.data.readers.registry import read_annotations
from la3d.evaluation.predictions import read_predictions
from la3d.utils.report import MALFORMED, Report
from support.builders import read_json_lines
from support.label_files import write_blank_image, write_file, write_nuscenes_tables

WRONG_VALUES = [None, True, 7, "text", [], [[1]], {"key": 1}]
BOX = {"center_cam": [0, 0, 3], "dimensions": [1, 1, 1], "R_cam": np.eye(3).tolist()}
IMAGE = {"id": 1, "width": 64, "height": 48}
CAMERA = {"K": [[50, 0, 32], [0, 50, 24], [0, 0, 1]], "gravity": [0, 1, 0], "camera_height": 1}
LABEL = {"id": 1, "image_id": 1, "category_id": 1}
CATEGORIES = [{"id": 1, "name": "boy"}, {"id": 2, "name": "cup"}]
OMNI3D = {
    "images": [IMAGE | CAMERA | {"file_path": "a.png", "depth_path": "d.png", "scene": "s"}],
    "annotations": [LABEL | BOX | {"bbox2D_tight": [20, 10, 40, 30], "visibility": 1}],
    "categories": CATEGORIES,
}
LVIS_FIELDS = {"neg_category_ids": [2], "not_exhaustive_category_ids": [2]}
COCO = {
    "images": [IMAGE | {"file_name": "a.png"} | LVIS_FIELDS],
    "annotations": [LABEL | {"bbox": [1, 2, 3, 4], "iscrowd": 0, "tokens_positive": [[0, 3]]}],
    "categories": CATEGORIES,
}
MDETR = COCO | {"images": [IMAGE | {"coco_url": "a.png", "caption": "boy", "dataset_name": "f"}]}
REFERENCES = [{"image_id": 1, "ann_id": 1, "split": "train", "sentences": [{"sent": "boy"}]}]
MESSAGES = [{"from": role, "value": "text"} for role in ("system", "human", "gpt")]


def generate_mutations(value):
    """Yield copies of `value` with one node replaced. In a list, only the first item varies."""
    yield from WRONG_VALUES
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: mutation} for mutation in generate_mutations(child))
    elif isinstance(value, list) and value:
        yield from ([mutation, *value[1:]] for mutation in generate_mutations(value[0]))


@pytest.fixture
def directory(tmp_path):
    write_blank_image(tmp_path / "a.png")
    return tmp_path


@pytest.fixture
def run_stage(directory):
    """Return a function that runs a stage, which may only succeed or raise InputError."""
    indices = count()

    def run_to_new_output(stage, path, *arguments):
        with suppress(InputError):
            stage(path, directory / f"out{next(indices)}.jsonl", *arguments)

    return run_to_new_output


def embed_names(names):
    return np.eye(len(names))


@pytest.mark.parametrize(
    ("stage", "content"),
    [
        (stages.curate_labels, OMNI3D),
        (stages.write_dialogues, COCO),
        (stages.write_dialogues, MDETR),
        (stages.write_instructions, [{"id": 1, "image": ["a.png"], "conversations": MESSAGES}]),
    ],
)
def test_mutated_json_raises_only_input_errors(directory, run_stage, stage, content):
    stage(write_file(directory / "in.json", content), directory / "valid.jsonl")
    for mutation in generate_mutations(content):
        run_stage(stage, write_file(directory / "in.json", json.dumps(mutation)))


def test_mutated_refcoco_raises_only_input_errors(directory, run_stage):
    path = directory / "refs.p"
    pairs = [(mutation, COCO) for mutation in generate_mutations(REFERENCES)]
    pairs += [(REFERENCES, mutation) for mutation in generate_mutations(COCO)]
    for references, instances in pairs:
        path.write_bytes(pickle.dumps(references))
        write_file(directory / "instances.json", json.dumps(instances))
        run_stage(stages.write_dialogues, path)


def test_mutated_nuscenes_raises_only_input_errors(directory, run_stage):
    for path in sorted(write_nuscenes_tables(directory).iterdir()):
        table = json.loads(path.read_text())
        for mutation in generate_mutations(table):
            run_stage(stages.curate_labels, write_file(path, json.dumps(mutation)).parent)
        write_file(path, table)


def test_mutated_entries_and_conversations_raise_only_input_errors(directory, run_stage):
    stages.curate_labels(write_file(directory / "in.json", OMNI3D), directory / "entries.jsonl")
    entry = read_json_lines(directory / "entries.jsonl")[0] | {"expressions": [["the boy"]]}
    for mutation in generate_mutations(entry):
        path = write_file(directory / "in.jsonl", json.dumps(mutation))
        run_stage(stages.package_conversations, path, embed_names)
    stages.package_conversations(directory / "entries.jsonl", directory / "3d.jsonl", embed_names)
    stages.write_dialogues(write_file(directory / "in.json", COCO), directory / "2d.jsonl")
    conversations = read_json_lines(directory / "3d.jsonl")
    conversations += read_json_lines(directory / "2d.jsonl")
    for conversation in conversations:
        for mutation in generate_mutations(conversation):
            with Report(silent=True).catch_record_errors("line 1"):
                parse_conversation(mutation, directory)


def test_mutated_predictions_raise_only_input_errors(directory):
    annotations = read_annotations(write_file(directory / "in.json", OMNI3D))
    for mutation in generate_mutations([LABEL | BOX | {"score": 0.5, "bbox": [1, 2, 3, 4]}]):
        with suppress(InputError):
            read_predictions(
                write_file(directory / "predictions.json", json.dumps(mutation)), annotations
            )


def test_error_names_source_location_and_field(directory):
    content = OMNI3D | {"annotations": [LABEL | BOX | {"center_cam": {"x": 1}}]}
    with pytest.raises(InputError, match=r"annotations\[0\]: center_cam must be 3 numbers"):
        read_annotations(write_file(directory / "in.json", content))


@pytest.mark.parametrize("error_type", [TypeError, AttributeError])
def test_programming_errors_propagate(error_type):
    with pytest.raises(error_type), Report().catch_record_errors("line 1"):
        raise error_type


def test_control_characters_are_escaped(capsys):
    report = Report()
    report.record_error(MALFORMED, "a\x1b[2J\n.png", "bad\x07\x9b")
    report.counts["images in \x1b]0;title"] += 1
    assert capsys.readouterr().err == "skipped a\\x1b[2J\\n.png: bad\\x07\\x9b\n"
    assert all(line.isprintable() for line in report.format_summary().split("\n"))
