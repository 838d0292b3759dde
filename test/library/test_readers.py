"""The label readers, on valid and invalid files of each format."""

import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from la3d import InputError
from la3d.data.curation import stages
from la3d.data.readers.csv_numbers import find_decimal_mark, parse_number
from la3d.data.readers.quaternions import quaternion_to_rotation
from la3d.data.readers.registry import open_annotations, read_annotations
from la3d.data.storage import json_stream
from la3d.utils.report import MALFORMED, MISSING, Report
from support.builders import read_json_lines, rngs
from support.label_files import write_blank_image, write_file, write_nuscenes_tables

HEADER = "image,fx,fy,cx,cy,category,x,y,z,width,height,length,yaw"
ROWS = [
    "a.png,50,50,32,24,Traffic Cone,0.5,0.2,3,0.3,0.7,0.4,90",
    "a.png,50,50,32,24,bin,0,0,4,1,1,1,0",
]
json_values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@pytest.fixture
def directory(tmp_path):
    write_blank_image(tmp_path / "a.png")
    return tmp_path


def read_boxes(path):
    """Return the category name and the rounded corners of each label."""
    dataset = read_annotations(path)
    return [
        (dataset.categories[label.category_id], label.box.corners().round(6).tolist())
        for image in dataset.images
        for label in image.labels
    ]


@given(st.dictionaries(st.text(max_size=5), json_values), st.sampled_from([None, 1]))
def test_streamed_json_equals_loaded_json(tmp_path_factory, content, indent):
    path = write_file(
        tmp_path_factory.getbasetemp() / "any.json", json.dumps(content, indent=indent)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "MAX_RECORD_CHARACTERS", 1000)
        streamed = [(key, value) for key, _, value in json_stream.iterate_json_lists(path)]
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    assert streamed == [(key, item) for key, items in lists.items() for item in items]


def test_invalid_json_error_has_source_location(tmp_path):
    path = write_file(tmp_path / "truncated.json", '{"images": [{"id": 1}, {"id": 2}, {"id"')
    with pytest.raises(InputError, match=r"truncated.json: images\[2\]"):
        read_annotations(path)


def test_kitti_reader_matches_omni3d_conversion(shared_data):
    kitti = read_annotations(shared_data / "kitti")
    omni3d = read_annotations(shared_data / "kitti" / "annotations.json")
    for image, expected in zip(kitti.images, omni3d.images, strict=True):
        assert image.path == expected.path
        assert image.camera.matrix == pytest.approx(expected.camera.matrix)
        for label, expected_label in zip(image.labels, expected.labels, strict=True):
            assert (
                kitti.categories[label.category_id] == omni3d.categories[expected_label.category_id]
            )
            assert label.box.corners() == pytest.approx(expected_label.box.corners(), abs=1e-3)
            assert label.get_box_2d("tight") == pytest.approx(
                expected_label.get_box_2d("tight"), abs=0.06
            )
            assert label.record["visibility"] == expected_label.record["visibility"]
            assert label.record["truncation"] == pytest.approx(
                expected_label.record["truncation"], abs=0.001
            )


def test_invalid_kitti_row_is_reported_and_skipped(directory, capsys):
    valid_row = "Car 0 0 0 10 10 40 40 1.5 1.6 4 0 1.5 9 0.3"
    write_file(directory / "label_2" / "a.txt", f"Car 0 0\r\n\r\n{valid_row}\r\nDontCare -1\r\n")
    write_file(directory / "label_2" / "b.txt", valid_row)
    write_file(directory / "calib" / "a.txt", "P2: 50 0 32 5 0 50 24 0 0 0 1 0")
    report = Report()
    [image] = open_annotations(directory, report, image_directory=directory).images
    assert [label.box.center.tolist() for label in image.labels] == [[0.1, 0.75, 9]]
    assert (report.counts[MALFORMED], report.counts[MISSING]) == (1, 1)
    assert "a.txt:1: expected 15 fields" in capsys.readouterr().err


@given(rngs)
def test_quaternion_conversion_matches_scipy(rng):
    w, x, y, z = rng.normal(size=4) * rng.uniform(0.01, 100)
    expected = Rotation.from_quat([x, y, z, w]).as_matrix()
    assert quaternion_to_rotation(w, x, y, z) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("table", ["ego_pose", "calibrated_sensor", "sample_annotation"])
@pytest.mark.parametrize("w", [0, 1e-200, 1e200, np.inf, np.nan])
def test_nuscenes_rejects_zero_and_non_finite_quaternions(directory, table, w):
    path = write_nuscenes_tables(directory) / f"{table}.json"
    [record] = json.loads(path.read_text())
    write_file(path, [record | {"rotation": [w, 0, 0, 0]}])
    with pytest.raises(InputError, match=r"json: \[0\]: .*finite, non-zero norm"):
        read_annotations(path.parent)


def test_csv_rejects_zero_quaternion(directory):
    text = f"{HEADER.replace('yaw', 'qx,qy,qz,qw')}\n{ROWS[1]},0,0,0"
    with pytest.raises(InputError, match=r"a\.csv:2: .*non-zero norm"):
        read_annotations(write_file(directory / "a.csv", text))


def test_nuscenes_boxes_are_in_camera_frame(directory):
    content = read_annotations(write_nuscenes_tables(directory))
    [image] = content.images
    [label] = image.labels
    assert (image.path, content.categories[label.category_id]) == (directory / "a.png", "car")
    assert label.box.center == pytest.approx([-1, 0.7, 8])
    assert label.box.dimensions == pytest.approx([1.8, 1.6, 4.5])
    assert pytest.approx(np.array([[0, 0, 1], [0, 1, 0]])) == label.box.rotation[:, :2].T


def test_real_nuscenes_boxes_are_upright(shared_data):
    images = read_annotations(shared_data / "nuscenes_tables").images
    boxes = [label.box for image in images for label in image.labels]
    assert len(images) == 7 and len(boxes) >= 4
    assert all(box.rotation[1, 1] > 0.98 and box.extents[0] > box.extents[2] for box in boxes)


@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace("0.", "0,"),
        lambda text: text.replace(",", "\t"),
        lambda text: "sep=,\nMy labels; take two\n" + text,
        lambda text: "\n" + text.replace(",", " , ").replace("\n", "\n,,,\n"),
        lambda text: text.replace(HEADER, HEADER.upper() + ",note").replace("c Cone", "C_CONE"),
        lambda text: text.replace("yaw", "qx,qy,qz,qw").replace(",90", ",0,1,0,1") + ",0,0,1",
    ],
)
def test_csv_dialects_parse_to_equal_boxes(directory, transform_text):
    text = "\n".join([HEADER, *ROWS])
    expected = read_boxes(write_file(directory / "clean.csv", text))
    assert read_boxes(write_file(directory / "other.CSV", transform_text(text))) == expected
    assert expected[0][0] == "traffic cone" and expected[0][1][0] == [0.35, -0.15, 3.2]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",yaw", ",heading", "no column yaw"),
        (",0.7,", ",tall,", ":2: height is 'tall'"),
        (",0.7,", ",0,7,", ":2: it has more cells"),
        (",0.7,", ",nan,", ":2: "),
        ("50,32,24,bin", "60,32,24,bin", ":3: an earlier row"),
    ],
)
def test_invalid_csv_error_names_cause(directory, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read_annotations(
            write_file(directory / "a.csv", "\n".join([HEADER, *ROWS]).replace(old, new))
        )


def test_split_partitions_scenes_and_preserves_labels(shared_data, tmp_path):
    source_path = shared_data / "rooms" / "annotations.json"
    stages.split_dataset(source_path, tmp_path, 0.5, None, 0)
    train_path = tmp_path / "train.json"
    held_out_path = tmp_path / "held_out.json"
    train_scenes = {image.scene for image in read_annotations(train_path).images}
    held_out_scenes = {image.scene for image in read_annotations(held_out_path).images}
    assert len(train_scenes) == len(held_out_scenes) == 32
    assert train_scenes.isdisjoint(held_out_scenes)
    assert sorted(read_boxes(train_path) + read_boxes(held_out_path)) == sorted(
        read_boxes(source_path)
    )
    assert read_annotations(train_path).images[0].depth_path.exists()


def write_coco_file(directory, image, annotations):
    names = ["cat", "dog", "Wine_Glass", *(f"thing {number}" for number in range(20))]
    content = {
        "images": [{"id": 1, "width": 64, "height": 48} | image],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {"id": index, "image_id": 1, "bbox": [30 - index, 2, 3, 4]} | fields
            for index, fields in enumerate(annotations)
        ],
    }
    return write_file(directory / "instances.json", content)


def generate_dialogue(path):
    stages.write_dialogues(path, path.with_name("out.jsonl"))
    [line] = read_json_lines(path.with_name("out.jsonl"))
    return {turn["text"]: turn["boxes_2d"] for turn in line["turns"]}


def test_coco_dialogue_has_present_categories_and_ten_negatives(directory):
    annotations = [{"category_id": 2}, {"category_id": 2}, {"category_id": 1, "iscrowd": 1}]
    turns = generate_dialogue(write_coco_file(directory, {"file_name": "a.png"}, annotations))
    assert turns.pop("wine glass") == [[29, 2, 32, 6], [30, 2, 33, 6]]
    assert list(turns.values()) == [[]] * 10 and "dog" not in turns


def test_lvis_dialogue_has_only_verified_categories(directory):
    (directory / "val2017").mkdir()
    shutil.copy(directory / "a.png", directory / "val2017")
    image = {"coco_url": "http://localhost/val2017/a.png", "neg_category_ids": [5]}
    image["not_exhaustive_category_ids"] = [1]
    turns = generate_dialogue(
        write_coco_file(directory, image, [{"category_id": 0}, {"category_id": 1}])
    )
    assert turns == {"cat": [[30, 2, 33, 6]], "thing 2": []}


def test_mdetr_boxes_are_grouped_by_caption_span(directory):
    image = {"file_name": "a.png", "caption": "Two cats watch a dog", "width": "64"}
    spans = [{"tokens_positive": [span]} for span in ([0, 8], [0, 8], [15, 20])]
    turns = generate_dialogue(write_coco_file(directory, image, spans))
    assert {text: len(boxes) for text, boxes in turns.items()} == {"two cats": 2, "a dog": 1}


def test_refcoco_reader_selects_split_and_rejects_pickled_code(directory):
    write_coco_file(directory, {"file_name": "a.png"}, [{}, {}])
    reference = {"image_id": 1, "ann_id": 1, "split": "train", "sentences": [{"sent": "left cat"}]}
    path = directory / "refs(unc).p"
    path.write_bytes(pickle.dumps([reference, reference | {"split": "val", "ann_id": 0}], 0))
    assert generate_dialogue(path) == {"left cat": [[29, 2, 32, 6]]}
    path.write_bytes(pickle.dumps([print]))
    with pytest.raises(InputError, match="would run code"):
        stages.write_dialogues(path, directory / "other.jsonl")


@pytest.mark.parametrize("name", ["llava.json", "llava.jsonl"])
def test_llava_records_are_converted_or_reported(directory, name):
    messages = [
        {"from": "human", "value": "<image>\nWhat is it?"},
        {"from": "gpt", "value": "Black."},
    ]
    content = [
        {"image": image, "conversations": messages} for image in ("a.png", None, "missing.png")
    ]
    content.append({"conversations": messages[::-1]})
    text = "\n".join(map(json.dumps, content)) if name.endswith("l") else content
    counts = stages.write_instructions(
        write_file(directory / name, text), directory / "out.jsonl"
    ).counts
    with_image, text_only = read_json_lines(directory / "out.jsonl")
    assert with_image["turns"] == [{"kind": "chat", "text": "What is it?", "answer": "Black."}]
    assert (with_image["width"], "image" in text_only) == (64, False)
    assert (counts[MALFORMED], counts[MISSING]) == (1, 1)


@pytest.mark.parametrize(
    "title", ["Labels, fx in pixels", "image, fx, fy, cx, cy", "fx;fy;;", '"fx', "FX\t525"]
)
def test_csv_title_with_column_names_is_skipped(directory, title):
    text = "\n".join([HEADER, *ROWS])
    expected = read_boxes(write_file(directory / "clean.csv", text))
    assert read_boxes(write_file(directory / "titled.csv", f"{title}\n\n{text}")) == expected


def write_label_row(directory, delimiter, fx, z, x):
    cells = ["a.png", fx, "900", "32", "24", "bin", x, "0", z, "1", "1", "1", "0"]
    return write_file(
        directory / "a.csv", f"{HEADER.replace(',', delimiter)}\n{delimiter.join(cells)}"
    )


@pytest.mark.parametrize(
    ("delimiter", "fx", "z", "x", "expected_fx"),
    [
        (",", '"1,050"', "3.125", "0", 1050),
        (",", '"1,050.5"', "3.125", "0.5", 1050.5),
        (",", "525.125", "3.125", "0", 525.125),
        (";", "1.050", "3,125", "0,5", 1050),
        (";", "1.050,5", "3,125", "0", 1050.5),
        (";", "525,125", "3,125", "0,5", 525.125),
        (";", "1\N{NARROW NO-BREAK SPACE}050,5", "3,125", "0", 1050.5),
        ("\t", "1'050", "3.125", "0", 1050),
    ],
)
def test_thousands_separators_are_parsed(directory, delimiter, fx, z, x, expected_fx):
    [image] = read_annotations(write_label_row(directory, delimiter, fx, z, x)).images
    assert (image.camera.fx, image.labels[0].box.center[2]) == (expected_fx, 3.125)


@pytest.mark.parametrize(
    ("delimiter", "fx", "z", "x"),
    [
        (";", "1,050", "3", "0"),
        (";", "1.050", "3", "0"),
        (";", "900", "3.125", "0,5"),
        (",", "900", '"3,125"', "0.5"),
        (",", "1,050", "3", "0"),
    ],
)
def test_ambiguous_separators_are_rejected(directory, delimiter, fx, z, x):
    with pytest.raises(InputError, match=r"a\.csv:2: .*thousands separator"):
        read_annotations(write_label_row(directory, delimiter, fx, z, x))


def test_unquoted_comma_before_empty_last_column_is_rejected(directory):
    text = f"{HEADER},scene\n{ROWS[0].replace(',3,', ',3,125,')},"
    with pytest.raises(InputError, match="thousands separator"):
        read_annotations(write_file(directory / "a.csv", text))


@given(st.integers(0, 10**9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_round_trip(hundredths, marks):
    cell = f"{hundredths / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert find_decimal_mark(cell) == marks[1]
    assert parse_number(cell, "fx", set(), in_pixels=True) == hundredths / 100


def test_dialogue_negatives_exclude_ancestor_categories(directory):
    path = write_coco_file(directory, {"file_name": "a.png"}, [{"category_id": 0}])
    names = [{"id": index, "name": name} for index, name in enumerate(["boy", "Person", "cup"])]
    write_file(path, json.loads(path.read_text()) | {"categories": names})
    assert generate_dialogue(path).keys() == {"boy", "cup"}
