from dataclasses import replace

import cv2
import numpy as np
import pytest

from la3d import BoxPrompt, Detector, InputError, Query
from la3d.examples.demo_scene import DEMO_CLICK
from la3d.geometry.iou import compute_iou_2d
from support.builders import MOTORCYCLE_BOX

BOX_QUERY = Query(boxes=[BoxPrompt(MOTORCYCLE_BOX, "motorcycle")])


def compute_box_iou(result, box):
    return compute_iou_2d(result.box_2d[None], np.array([box]))[0, 0]


@pytest.fixture(scope="module")
def box_detection(detector, demo_scene):
    [result] = detector.detect(demo_scene.image, demo_scene.camera, BOX_QUERY)
    return result


def test_text_detections_are_sorted_by_range(detector, demo_scene):
    result = detector.detect(demo_scene.image, demo_scene.camera, "bench, Motorbikes, giraffe")
    assert [(each.label, each.prompt) for each in result[:2]] == [("Motorbikes", 1), ("bench", 0)]
    assert "giraffe" not in [each.label for each in result]
    assert compute_box_iou(result[0], MOTORCYCLE_BOX) > 0.7
    center_depth = 1.1 * demo_scene.get_surface_depth(result[0].box_2d)
    assert result[0].box.center[2] == pytest.approx(center_depth, rel=0.3)
    assert np.linalg.eigvalsh(result[0].covariance).min() > 0
    assert 0 < result[0].score <= 1 and not result[0].measured


def test_colors_filter_detections(detector, demo_scene):
    result = detector.detect(
        demo_scene.image, demo_scene.camera, "red motorcycle, green motorcycle"
    )
    assert {each.label for each in result} == {"red motorcycle"}


def test_relations_filter_detections(detector, demo_scene):
    relations = (
        "behind the nearest motorcycle",
        "in front of the nearest motorcycle",
        "by a giraffe",
    )
    text = ", ".join(f"bench {relation}" for relation in relations)
    assert {each.prompt for each in detector.detect(demo_scene.image, demo_scene.camera, text)} == {
        0
    }


def test_boxes_are_aligned_to_gravity(detector, demo_scene):
    down = np.array([0.1, 0.9, 0.3]) / 0.91**0.5
    [result] = detector.detect(
        demo_scene.image, replace(demo_scene.camera, gravity=tuple(down)), BOX_QUERY
    )
    assert result.box.rotation[:, 1] == pytest.approx(down, abs=1e-6)


def test_wide_image_gives_one_detection_per_object(detector, demo_scene):
    camera = replace(demo_scene.camera, width=3 * demo_scene.camera.width, cropped=True)
    result = detector.detect(np.tile(demo_scene.image, (1, 3, 1)), camera, "motorcycle")
    x_ranges = [each.box_2d[::2] for each in result if each.box_2d[3] > 400]
    assert sorted(span.mean() // demo_scene.camera.width for span in x_ranges) == [0, 1, 2]


def test_a_repeated_phrase_gives_its_boxes_once(detector, demo_scene):
    once, twice = (
        detector.detect(demo_scene.image, demo_scene.camera, t) for t in ("bench", "bench, Bench")
    )
    assert len(once) == len(twice) > 0


def test_clicks_select_the_object_under_them(detector, demo_scene):
    query = Query(clicks=[(400, 220), (200, 390), DEMO_CLICK])
    result = detector.detect(demo_scene.image, demo_scene.camera, query)
    tank, wheel, crate = sorted(result, key=lambda each: each.prompt)
    assert min(compute_box_iou(tank, MOTORCYCLE_BOX), compute_box_iou(wheel, MOTORCYCLE_BOX)) > 0.7
    assert tank.label == "motorcycle" != crate.label
    assert crate.box.center[2] > tank.box.center[2]


def test_box_prompt_is_preserved_and_labeled(detector, demo_scene, box_detection):
    [unnamed] = detector.detect(
        demo_scene.image, demo_scene.camera, Query(boxes=[BoxPrompt(MOTORCYCLE_BOX)])
    )
    assert unnamed.label == "motorcycle"
    assert box_detection.box_2d == pytest.approx(MOTORCYCLE_BOX)


def test_depth_sets_the_distance(detector, demo_scene):
    for scale in (0.8, 1.2):
        [result] = detector.detect(
            demo_scene.image,
            demo_scene.camera,
            BOX_QUERY,
            depth=scale * demo_scene.ground_truth_depth,
        )
        surface = scale * demo_scene.get_surface_depth(result.box_2d)
        assert result.measured and result.box.center[2] == pytest.approx(surface * 1.1, rel=0.15)


def test_empty_depth_is_not_marked_measured(detector, demo_scene, box_detection):
    [result] = detector.detect(
        demo_scene.image, demo_scene.camera, BOX_QUERY, depth=0 * demo_scene.ground_truth_depth
    )
    assert not result.measured and result.box.center == pytest.approx(box_detection.box.center)


def test_resolution_does_not_move_a_box(detector, demo_scene, box_detection):
    doubled = {
        k: 2 * getattr(demo_scene.camera, k) for k in ("fx", "fy", "cx", "cy", "width", "height")
    }
    query = Query(boxes=[BoxPrompt(tuple(2 * np.array(MOTORCYCLE_BOX)), "motorcycle")])
    image = cv2.resize(demo_scene.image, None, fx=2, fy=2)
    [result] = detector.detect(image, replace(demo_scene.camera, **doubled), query)
    assert result.box.center == pytest.approx(box_detection.box.center, abs=0.08)


def test_distortion_does_not_move_a_box(detector, demo_scene):
    distorted_camera = replace(demo_scene.camera, distortion=(-0.5, 0.1, 0, 0, 0))
    pixels = np.indices(demo_scene.image.shape[:2])[::-1].reshape(2, -1).T
    sources = demo_scene.camera.project(distorted_camera.unproject_pixels(pixels)).reshape(
        distorted_camera.height, -1, 2
    )
    raw = cv2.remap(demo_scene.image, sources.astype(np.float32), None, cv2.INTER_LINEAR)
    [distorted] = detector.detect(raw, distorted_camera, "nearest motorcycle")
    [undistorted] = detector.detect(demo_scene.image, demo_scene.camera, "nearest motorcycle")
    assert distorted.box.center == pytest.approx(undistorted.box.center, abs=0.15)


def test_feature_cache_is_keyed_by_pixels_not_by_buffer(detector, demo_scene):
    buffer = demo_scene.image.copy()
    assert detector.detect(buffer, demo_scene.camera, "motorcycle")
    features = detector._encoded_image.features
    assert (
        detector.detect(buffer.copy(), demo_scene.camera, "bench")
        and detector._encoded_image.features is features
    )
    buffer[:] = 90
    assert not detector.detect(buffer, demo_scene.camera, "motorcycle")


def test_bad_input_raises_before_streaming_starts(detector, demo_scene):
    valid_arguments = {"image": demo_scene.image, "camera": demo_scene.camera, "query": "cup"}
    for change, message in (
        ({"image": demo_scene.image[:400]}, "741x500, but the image is 741x400"),
        ({"image": demo_scene.image / 255}, "RGB bytes"),
        ({"depth": np.ones((5, 5))}, "depth"),
        ({"query": "cup between the benches"}, "between"),
        ({"threshold": 2}, "threshold"),
    ):
        with pytest.raises(InputError, match=message):
            detector.stream(**valid_arguments | change)


def test_unsupported_precision_is_rejected():
    for precision, message in (("fp8", "fp8 needs"), ("int4", "int4 needs"), ("x", "one of auto")):
        with pytest.raises(InputError, match=message):
            Detector.load("edge", "cpu", precision)


def test_a_missing_or_newer_checkpoint_is_named(tmp_path):
    with pytest.raises(InputError, match="not `edge`"):
        Detector.load("egde")
    (tmp_path / "la3d.json").write_text('{"model": "edge", "format": "compact", "version": 99}')
    with pytest.raises(InputError, match="99"):
        Detector.load(str(tmp_path))
