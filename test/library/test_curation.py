"""Stage I and Stage II of curation: filters, resumption and negatives."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given

from la3d import InputError
from la3d.core.categories import load_categories
from la3d.data import toys
from la3d.data.annotations import box_to_record
from la3d.data.curation import stages
from la3d.data.curation.negatives import NegativeSampler
from la3d.data.curation.packaging import ConversationBuilder
from la3d.data.storage import resumable_writer
from la3d.geometry.rotations import (
    euler_angles_to_rotation,
    rotation_about_axis,
    rotation_to_euler_angles,
)
from la3d.utils.report import MALFORMED, MISSING
from support.builders import VGA, create_box, create_random_box, read_json_lines, rngs, run_cli

CATEGORY_NAMES = ["chair", "table", "cup"]


def create_label(name, center, dimensions=(1, 1, 1), rotation_vector=(0, 0, 0), **fields):
    ids = {"image_id": 1, "category_id": CATEGORY_NAMES.index(name)}
    return ids | box_to_record(create_box(center, dimensions, rotation_vector)) | fields


def embed_one_hot(names):
    return np.eye(len(names))


@pytest.fixture
def curate_labels(tmp_path):
    """Return a function that curates labels in Omni3D's directory layout."""

    def write_and_curate(*labels, file_names=("a.jpg",)):
        for directory_name in ("Omni3D", "SUNRGBD"):
            (tmp_path / directory_name).mkdir()
        (tmp_path / "SUNRGBD" / "a.jpg").touch()
        camera_fields = {"width": 640, "height": 480, "K": VGA.matrix.tolist()}
        content = {
            "info": {"name": "test"},
            "annotations": labels,
            "images": [
                {"id": image_id, "file_path": f"SUNRGBD/{file_name}"} | camera_fields
                for image_id, file_name in enumerate(file_names, 1)
            ],
            "categories": [{"id": i, "name": name} for i, name in enumerate(CATEGORY_NAMES)],
        }
        labels_path = tmp_path / "Omni3D" / "set.json"
        labels_path.write_text(json.dumps(content))
        output_path = tmp_path / "entries.jsonl"
        report = stages.curate_labels(labels_path, output_path)
        entries = {entry["category"]: entry for entry in read_json_lines(output_path)}
        return entries, +report.counts

    return write_and_curate


@pytest.fixture
def entries_path(tmp_path):
    stages.curate_labels(toys.draw(tmp_path, 60, seed=0), tmp_path / "entries.jsonl")
    return tmp_path / "entries.jsonl"


def test_entries_are_grouped_by_category_and_sorted_by_depth(curate_labels):
    far_chair = create_label("chair", (2, 0, 9))
    near_chair = create_label(
        "chair", (-2, 0, 5), rotation_vector=(0, np.pi / 4, 0), bbox2D_tight=[64, 48, 128, 240]
    )
    entries, _ = curate_labels(far_chair, create_label("table", (0, 0, 7)), near_chair)
    chairs = entries["chair"]
    assert list(entries) == ["chair", "table"] and chairs["image"] == "SUNRGBD/a.jpg"
    assert chairs["centers"] == [[-2, 0, 5], [2, 0, 9]]
    assert (chairs["boxes_1000"][0], chairs["points_1000"][0]) == ([100, 100, 200, 500], [150, 300])
    assert chairs["euler_zyx"][0] == [0.5, 0.625, 0.5]
    assert (chairs["euler_sin"][0], chairs["euler_cos"][0]) == ([0.5, 0.8536, 0.5], [1, 0.8536, 1])


@given(rngs)
def test_euler_angles_round_trip_including_gimbal_lock(rng):
    gimbal_locked = (
        rotation_about_axis(2, rng.normal())
        @ rotation_about_axis(1, rng.choice([-1, 1]) * np.pi / 2)
        @ rotation_about_axis(0, rng.normal())
    )
    for rotation in (create_random_box(rng).rotation, gimbal_locked):
        angles = rotation_to_euler_angles(rotation)
        assert euler_angles_to_rotation(angles) == pytest.approx(rotation, abs=1e-6)


def test_dropped_labels_are_counted_by_cause(curate_labels):
    entries, counts = curate_labels(
        create_label("chair", (0, 0, 5), visibility=0.17, truncation=0.83),
        create_label("table", (0, 0, -5)),
        create_label("table", (30, 0, 5)),
        create_label("table", (1, 0, 5), visibility=0.16),
        create_label("table", (1, 0, 5), truncation=0.84),
        create_label("table", (3.9, 0, 5), truncation=-1),
        create_label("table", (0, 0, 9), visibility=-1),
        create_label("cup", (-1, -1, -1), (-1, -1, -1), valid3D=False),
    )
    assert list(entries) == ["chair"] and entries["chair"]["annotated"] == sorted(CATEGORY_NAMES)
    dropped = {key.partition(": ")[2]: count for key, count in counts.items() if ": " in key}
    assert dropped == {
        "behind the camera": 1,
        "outside the image": 1,
        "occluded": 2,
        "truncated": 2,
        "no valid 3D box": 1,
    }


def test_support_surface_does_not_occlude_object(curate_labels):
    table = create_label("table", (0, 1, 3), (1.5, 0.7, 2))
    cup = create_label("cup", (0, 0.6, 3.3), (0.1, 0.1, 0.1))
    entries, _ = curate_labels(table, cup)
    assert entries["cup"]["visibility"] == [1]


def test_invalid_records_are_located_and_counted(curate_labels, capsys):
    valid_label = create_label("chair", (0, 0, 5))
    invalid_labels = [
        valid_label | {"center_cam": [0, np.nan, 5]},
        valid_label | {"R_cam": [[2, 0, 0]] * 3},
        valid_label | {"category_id": 9},
        valid_label | {"image_id": 9},
        valid_label | {"bbox2D_tight": "wide"},
        7,
    ]
    entries, counts = curate_labels(valid_label, *invalid_labels, file_names=("a.jpg", "b.jpg"))
    stderr = capsys.readouterr().err
    assert all(f"set.json: annotations[{index}]: " in stderr for index in range(1, 7))
    assert "set.json: images[1]: there is no image" in stderr
    assert (len(entries["chair"]["centers"]), counts[MALFORMED], counts[MISSING]) == (1, 6, 1)


def test_wrong_image_directory_aborts_early(curate_labels, tmp_path, capsys):
    with pytest.raises(InputError, match="--images"):
        curate_labels(file_names=[f"{index}.jpg" for index in range(500)])
    assert capsys.readouterr().err.count("skipped") == resumable_writer.MAX_INITIAL_MISSING_FILES
    assert not list(tmp_path.glob("*entries*"))


def test_interrupted_stage_leaves_no_output_and_resumes(entries_path, tmp_path, monkeypatch):
    run_stage = partial(stages.package_conversations, entries_path, embed_names=embed_one_hot)
    expected_path = tmp_path / "a" / "x.jsonl"
    output_path = tmp_path / "b" / "x.jsonl"
    expected_counts = run_stage(expected_path).counts
    build_conversations = ConversationBuilder.build_conversations
    call_count = 0

    def build_and_interrupt(*arguments):
        nonlocal call_count
        call_count += 1
        yield from build_conversations(*arguments)
        if call_count == 25:
            raise KeyboardInterrupt

    monkeypatch.setattr(resumable_writer, "CHECKPOINT_INTERVAL_S", -1)
    monkeypatch.setattr(ConversationBuilder, "build_conversations", build_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_stage(output_path)
    assert not output_path.exists()
    with pytest.raises(InputError, match="other settings"):
        run_stage(output_path, seed=1)
    assert run_stage(output_path).counts == expected_counts and call_count == 61
    assert output_path.read_bytes() == expected_path.read_bytes()
    assert list(output_path.parent.iterdir()) == [output_path]
    with pytest.raises(InputError, match="exists already"):
        run_stage(output_path)


def test_conversations_cover_prompt_types_and_limit_negatives(entries_path, tmp_path):
    stages.package_conversations(entries_path, tmp_path / "out.jsonl", embed_one_hot)
    conversations = read_json_lines(tmp_path / "out.jsonl")
    present_names = {entry["image"]: entry["annotated"] for entry in read_json_lines(entries_path)}
    turns = [line["turns"][0] | {"image": line["image"]} for line in conversations]
    negatives = [turn for turn in turns if not turn["centers"]]
    assert len({line["id"] for line in conversations}) == len(conversations)
    assert {turn["kind"] for turn in turns} == {"text", "box", "click"}
    assert 0.08 < len(negatives) / len(turns) <= 0.1
    assert max(Counter(turn["image"] for turn in negatives).values()) <= 2
    assert all(turn["text"] not in present_names[turn["image"]] for turn in negatives)
    for turn in turns:
        if turn["kind"] == "click":
            x1, y1, x2, y2 = turn["boxes_2d"][0]
            u, v = turn["click"]
            assert x1 <= u <= x2 and y1 <= v <= y2


def test_hard_negatives_are_similar_but_not_synonyms():
    import torch

    from la3d.models.edge.encoders.siglip import SiglipEncoder

    vehicles = ["van", "truck", "bus"]
    chairs = ["chair", "armchair", "chairs", "seat", "gaming chair"]
    names = ["car", *vehicles, *chairs, "towel", "sink", "cup", "pillow", "curtain", "oven"]
    encoder = SiglipEncoder(torch.device("cpu"))
    sampler = NegativeSampler(names, [], lambda batch: encoder.encode_text(batch).numpy())
    rng = np.random.default_rng(0)
    counts = Counter(sampler.sample_names(["car"], 1, rng)[0] for _ in range(300))
    assert sum(counts[name] for name in vehicles) > 130  # uniform sampling would give 64
    assert set(sampler.sample_names(["chair"], 99, rng)).isdisjoint(chairs)


def test_conversations_command_reads_curate_output(tmp_path, capsys):
    labels = toys.draw(tmp_path, 5, seed=0)
    entries = tmp_path / "entries.jsonl"
    assert run_cli("data", "curate", labels, "--out", entries, "--categories", "Crate, bench") == 0
    assert {line["category"] for line in read_json_lines(entries)} == {"crate", "bench"}
    options = ("--prompts", "box", "--out", tmp_path / "c")
    assert run_cli("data", "conversations", entries, *options) == 0
    assert "lines written" in capsys.readouterr().out
    assert run_cli("data", "conversations", labels, "--out", tmp_path / "d") == 1
    assert "nothing to write" in capsys.readouterr().err


def sample_all_negatives(present_name, names):
    sampler = NegativeSampler(names, [present_name], embed_one_hot)
    return set(sampler.sample_names([present_name], len(names), np.random.default_rng(0)))


def test_negatives_exclude_ancestors_and_descendants():
    for category in load_categories().values():
        for ancestor in category.lineage[1:]:
            assert not sample_all_negatives(category.names[-1], [ancestor])
            assert not sample_all_negatives(load_categories()[ancestor].names[-1], [category.name])


@pytest.mark.parametrize("present_name", ["boy", "boys", "school boy"])
def test_negatives_exclude_plurals_synonyms_and_head_nouns(present_name):
    names = ["people", "pedestrian", "children", "cyclist", "woman", "chair"]
    assert sample_all_negatives(present_name, names) == {"woman", "chair"}
