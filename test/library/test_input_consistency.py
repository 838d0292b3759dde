"""Inputs that contradict each other are corrected or rejected, in the library."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from la3d import BoxPrompt, Camera, InputError, Query
from la3d.core.detection import sort_by_range
from la3d.core.frame import Frame
from la3d.geometry.boxes_2d import get_bounding_box
from la3d.geometry.poses import Pose
from la3d.geometry.rotations import rotation_about_axis
from la3d.postprocessing.depth_fusion import fit_depth_scale
from la3d.postprocessing.tracking import Tracker
from la3d.ros_conversions.synchronization import MessageTiming, find_matching_depth
from la3d.visualization.tables import format_detection_table
from support.builders import MOTORCYCLE_BOX, VGA, create_box, create_detection, rngs

BOX_QUERY = Query(boxes=[BoxPrompt(MOTORCYCLE_BOX, "motorcycle")])
BLANK_IMAGE = np.zeros((480, 640, 3), np.uint8)


@pytest.mark.parametrize("scale", [0.25, 0.5, 0.8, 1.25, 2])
def test_intrinsics_of_another_resolution_are_rejected_unless_cropped(scale):
    camera = replace(VGA, fx=500 * scale, fy=500 * scale, cx=320 * scale, cy=240 * scale)
    with pytest.raises(InputError, match=r"principal point.*`cropped`"):
        Frame.from_image(BLANK_IMAGE, camera, None)
    assert (
        Frame.from_image(BLANK_IMAGE, replace(camera, cropped=True), None).camera.cx == 320 * scale
    )


@pytest.mark.parametrize("focal_length_mm", [3.6, 24, 50, 85])
def test_a_focal_length_in_millimetres_is_rejected(focal_length_mm):
    with pytest.raises(InputError, match="in pixels"):
        Frame.from_image(BLANK_IMAGE, replace(VGA, fx=focal_length_mm, fy=focal_length_mm), None)


def test_a_field_of_view_in_radians_is_rejected():
    with pytest.raises(InputError, match=r"radians \(69 degrees"):
        Camera.from_fov(1.2, 640, 480)


def test_distortion_may_be_any_sequence_and_padded_with_zeros():
    expected = replace(VGA, distortion=(-0.2, 0.1, 0.0, 0.0, 0.01))
    for distortion in ([*expected.distortion, 0, 0, 0], np.array([expected.distortion])):
        camera = replace(VGA, distortion=distortion)
        assert (
            camera == expected
            and Frame.from_image(BLANK_IMAGE, camera, None).original_camera == expected
        )
    fisheye = replace(VGA, distortion=[0.1, 0, 0, 0, 0], distortion_model="equidistant")
    assert fisheye.distortion == (0.1, 0, 0, 0)
    with pytest.raises(InputError, match="8 coefficients"):
        replace(VGA, distortion=[0.1] * 8)


@pytest.mark.parametrize("scale", [1000, 0.001])
def test_depth_in_another_unit_is_rejected(detector, demo_scene, scale):
    with pytest.raises(InputError, match="unit is wrong"):
        detector.stream(
            demo_scene.image,
            demo_scene.camera,
            BOX_QUERY,
            depth=scale * demo_scene.ground_truth_depth,
        )


def test_implausible_or_saturated_depth_gives_the_monocular_box(detector, demo_scene):
    [expected] = detector.detect(demo_scene.image, demo_scene.camera, BOX_QUERY)
    saturated = np.full_like(demo_scene.ground_truth_depth, 65.535)
    for depth in (
        10 * demo_scene.ground_truth_depth,
        100 * demo_scene.ground_truth_depth,
        saturated,
    ):
        [actual] = detector.detect(demo_scene.image, demo_scene.camera, BOX_QUERY, depth=depth)
        assert not actual.measured and actual.box.center == pytest.approx(expected.box.center)


def test_depth_still_measures_a_scale_model(detector, demo_scene):
    [actual] = detector.detect(
        demo_scene.image, demo_scene.camera, BOX_QUERY, depth=demo_scene.ground_truth_depth / 12
    )
    assert actual.measured and actual.box.center[2] == pytest.approx(2.6 / 12, rel=0.15)


@pytest.mark.parametrize("depth_m", [0.01, 30.0, 200.0])
def test_depth_that_no_plausible_scale_explains_is_no_measurement(depth_m):
    crate = create_box((0, 0, 4))
    box_2d = get_bounding_box(VGA.project(crate.corners()))
    assert fit_depth_scale(crate, box_2d, 0.3**2, VGA, np.full((480, 640), depth_m)) is None


def test_a_stream_does_not_read_the_callers_buffers_after_the_call(detector, demo_scene):
    image, depth = demo_scene.image[:, ::-1].copy(), demo_scene.ground_truth_depth[:, ::-1].copy()
    stream = detector.stream(image, demo_scene.camera, "nearest motorcycle", depth=depth)
    image[:] = 0
    depth *= 2
    [actual] = stream
    assert actual.measured and actual.box.center[2] == pytest.approx(2.6, rel=0.15)


def test_overlapping_boxes_share_one_token_table(detector, demo_scene):
    frame = Frame.from_image(demo_scene.image, demo_scene.camera, None)
    query = Query(boxes=[*BOX_QUERY.boxes] * 3)
    prompts = list(
        detector.model.build_prompts(
            detector.model.encode_image(frame.image), frame, query, [], 0.3
        )
    )
    assert len(prompts) == 3
    assert (
        len({prompt.prefix.token_embeddings.shared_embeddings.data_ptr() for prompt in prompts})
        == 1
    )


def test_nearest_first_is_by_range():
    ahead, aside = create_detection(create_box((0, 0, 3))), create_detection(create_box((3, 0, 2)))
    assert sort_by_range([aside, ahead]) == [ahead, aside]


def test_tables_escape_control_characters():
    assert "a\\x1b[2J" in format_detection_table(
        [replace(create_detection(create_box((0, 0, 3))), label="a\x1b[2J")]
    )


@pytest.mark.parametrize("has_pose", [(1, 0, 1, 1), (0, 0, 1, 1)])
def test_track_ids_survive_a_missing_transform(has_pose):
    tracker, chair = Tracker(), create_detection(create_box((0, 0, 3)))
    pose = Pose(rotation_about_axis(1, 2.0), np.array([40.0, 0, -7]))
    ids = {
        tracker.assign_track_ids(
            [chair], BLANK_IMAGE, VGA, step / 10, pose if known else None, "map"
        )[0].id
        for step, known in enumerate(has_pose)
    }
    assert ids == {"1"}


@given(rngs)
def test_unstamped_depth_pairs_by_arrival_and_not_once_it_has_stopped(rng):
    stamp_ns, period_s = int(rng.choice([0, 10**18])), rng.uniform(0.03, 5)
    images = [MessageTiming(stamp_ns, 0.0)]
    for index in range(1, 8):
        images.append(images[-1].create_next(stamp_ns, index * period_s))
    depths = [(MessageTiming(stamp_ns, i * period_s + rng.normal(0, 0.002)), i) for i in range(4)]
    matches = [find_matching_depth(image, depths) for image in images]
    assert matches == [0, 1, 2, 3, None, None, None, None]
