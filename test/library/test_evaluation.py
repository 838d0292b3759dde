"""AP3D, the grounding metric, and the prompts that are derived from labels."""

import json

import numpy as np
import pytest

from la3d import InputError
from la3d.data.readers.registry import read_annotations
from la3d.evaluation.ap3d import compute_ap3d
from la3d.evaluation.grounding import compute_best_overlaps, score_grounding
from la3d.evaluation.matching import match_predictions
from la3d.evaluation.predictions import read_predictions
from la3d.evaluation.prompts import QueryBuilder
from support.builders import VGA, run_cli

REFERENCE_SCORES = {
    "rooms": (9.3, {"bed": 34.1, "bookshelf": 0, "chair": 8.0, "desk": 4.1, "dresser": 0,
                    "night stand": 0, "sofa": 25.6, "table": 2.9}),
    "kitti": (10.4, {"car": 24.1, "cyclist": 0.2, "pedestrian": 6.7, "truck": 8.7, "van": 12.3}),
}  # fmt: skip


def compute_scores(annotations, predictions, min_labels=1, is_lenient=False):
    return compute_ap3d([match_predictions(annotations, predictions, is_lenient)], min_labels)


def create_cube(x, z=5, **fields):
    """Return a record that is valid as a label and as a prediction."""
    box_3d = {"center_cam": [x, 0, z], "dimensions": [1, 1, 1], "R_cam": np.eye(3).tolist()}
    boxes_2d = {"bbox2D_tight": [-1] * 4, "bbox2D_trunc": [10, 10, 90, 110]}
    return {"image_id": 1, "category_id": 7, "score": 0.5} | box_3d | boxes_2d | fields


@pytest.fixture
def create_dataset(tmp_path):
    """Write labels.json and predictions.json, and return them as they are read back."""

    def create_dataset(labels, predictions=()):
        document = {
            "images": [{"id": 1, "width": 640, "height": 480, "K": VGA.matrix.tolist()}],
            "categories": [{"id": 7, "name": "box"}, {"id": 8, "name": "tram"}],
            "annotations": labels,
        }
        (tmp_path / "labels.json").write_text(json.dumps(document))
        (tmp_path / "predictions.json").write_text(json.dumps(predictions))
        annotations = read_annotations(tmp_path / "labels.json")
        return annotations, read_predictions(tmp_path / "predictions.json", annotations)

    return create_dataset


@pytest.mark.parametrize(
    ("labels", "predictions", "expected_ap3d"),
    [
        ([create_cube(0)], [create_cube(0)], 100),
        ([create_cube(0)], [], 0),
        ([create_cube(0)], [create_cube(0.5)], 60),  # an IoU of 1/3 passes 6 of 10 thresholds
        ([create_cube(0)], [create_cube(9, score=0.9), create_cube(0)], 50),
        ([create_cube(0), create_cube(3)], [create_cube(0), create_cube(0)], 100 * 51 / 101),
        (
            [create_cube(0), create_cube(3, truncation=0.5)],
            [create_cube(3, score=0.9), create_cube(0)],
            100,
        ),
    ],
)
def test_ap3d_equals_analytic_value(create_dataset, labels, predictions, expected_ap3d):
    assert compute_scores(*create_dataset(labels, predictions)).ap3d == pytest.approx(expected_ap3d)


@pytest.mark.parametrize(
    ("invalid_fields", "expected_error"),
    [({"image_id": 2}, "no image_id 2"), ({"dimensions": [1, -1, 1]}, "negative size")],
)
def test_invalid_prediction_error_names_its_index(create_dataset, invalid_fields, expected_error):
    with pytest.raises(InputError, match=rf"predictions.json: \[1\].*{expected_error}"):
        create_dataset([create_cube(0)], [create_cube(0), create_cube(0, **invalid_fields)])


def test_each_prompt_type_is_derived_from_labels(create_dataset):
    labels = [create_cube(0), create_cube(3, 9, bbox2D_tight=[500, 0, 520, 40])]
    annotations, _ = create_dataset(labels)
    [image] = annotations.images

    def build_phrases(prompt_type, categories=("box", "tram")):
        builder = QueryBuilder(annotations, prompt_type, categories)
        return [phrase for phrase, _ in builder.build_phrases(image)]

    def build_query(prompt_type):
        assert not build_phrases(prompt_type)
        builder = QueryBuilder(annotations, prompt_type, ("box", "tram"))
        [(query, _)] = builder.build_region_queries(image)
        return query

    assert build_phrases("text") == ["box"]
    assert build_phrases("exhaustive") == ["box", "tram"]
    assert build_phrases("exhaustive", ["tram"]) == ["tram"]
    expected_boxes = [(10, 10, 90, 110), (500, 0, 520, 40)]
    assert [prompt.box for prompt in build_query("box").boxes] == expected_boxes
    assert [prompt.name for prompt in build_query("unnamed").boxes] == ["", ""]
    assert build_query("click").clicks == [(50, 60), (510, 20)]
    locations = ["on the left", "close to the camera", "on the right", "far from the camera"]
    assert build_phrases("location") == [f"box {location}" for location in locations]


def test_depth_band_ignores_boxes_outside_its_range(create_dataset):
    labels = [create_cube(0), create_cube(0, 20)]
    false_positive = create_cube(9, 12, score=0.9)
    scores = compute_scores(*create_dataset(labels, [*labels, false_positive]))
    assert scores.bands == {"near": 100, "medium": 50, "far": None}


def test_lenient_matching_ignores_only_predictions_without_2d_overlap(create_dataset):
    true_positive = create_cube(0, bbox=[10, 10, 80, 100])
    for box_2d, expected_ap3d in (([400, 10, 80, 100], 100), (true_positive["bbox"], 50)):
        false_positive = create_cube(9, score=0.9, bbox=box_2d)
        dataset = create_dataset([create_cube(0)], [true_positive, false_positive])
        assert compute_scores(*dataset, is_lenient=True).ap3d == expected_ap3d


def test_grounding_scores_the_top_prediction_against_any_described_label(create_dataset):
    labels = [create_cube(0), create_cube(3, 9, bbox2D_trunc=[500, 0, 520, 40])]
    phrase = "box on the right"
    predictions = [create_cube(3.5, 9, score=0.9, label=phrase), create_cube(0, label=phrase)]
    dataset = create_dataset(labels, predictions)
    category_scores = score_grounding(compute_best_overlaps(*dataset, "category", {"box"}))
    location_scores = score_grounding(compute_best_overlaps(*dataset, "location", {"box"}))
    assert category_scores.thresholds == {0.15: 100, 0.25: 100, 0.5: 0}
    assert (location_scores.phrases, location_scores.thresholds[0.25]) == (4, 25)


def test_datasets_are_pooled_by_category_and_split_into_base_and_novel(
    create_dataset, tmp_path, capsys
):
    second_paths = [tmp_path / "labels.json", tmp_path / "predictions.json"]
    create_dataset([create_cube(0), create_cube(3, category_id=8)], [create_cube(0)])
    first_paths = [path.rename(tmp_path / f"first_{path.name}") for path in second_paths]
    create_dataset([create_cube(0)], [])

    def run_eval(*options):
        assert (
            run_cli("eval", *first_paths, *second_paths, "--min-labels=1", "--json", *options) == 0
        )
        return json.loads(capsys.readouterr().out)

    assert [scores["ap3d"] for scores in run_eval()["sets"].values()] == [50, 0]
    assert run_eval("--categories", "base")["categories"] == {"box": pytest.approx(100 * 51 / 101)}
    assert run_eval("--categories", "Novel")["categories"] == {"tram": 0}


@pytest.mark.parametrize("name", REFERENCE_SCORES)
def test_baseline_predictions_give_the_reference_scores(shared_data, name):
    annotations = read_annotations(shared_data / name / "annotations.json")
    predictions = read_predictions(shared_data / name / "baseline_text.json", annotations)
    scores = compute_scores(annotations, predictions, 5)
    expected_ap3d, expected_categories = REFERENCE_SCORES[name]
    assert scores.ap3d == pytest.approx(expected_ap3d, abs=0.06)
    assert scores.categories == pytest.approx(expected_categories, abs=0.06)
    assert scores.interval[0] < scores.ap3d < scores.interval[1]
