from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from la3d import Box3D, Camera
from la3d.errors import BadCameraError
from la3d.geometry.iou import compute_iou_2d, compute_iou_3d
from support.builders import VGA, create_box, create_random_box, rngs

DISTORTIONS = [
    ("plumb_bob", ()),
    ("plumb_bob", (-0.25, 0.08, 0.001, -0.002, 0.0)),
    ("rational_polynomial", (0.5, -0.1, 0.001, 0.001, 0.01, 0.8, -0.05, 0.02)),
    ("equidistant", (-0.02, 0.01, 0.0, 0.0)),
]


def test_corners_follow_omni3d():
    corners = create_box((0, 0, 10), dimensions=(2, 4, 6)).corners()
    assert corners[[0, 1, 2, 4]].tolist() == [[-3, -2, 9], [3, -2, 9], [3, 2, 9], [-3, -2, 11]]


def compute_pair_iou(first, second):
    return compute_iou_3d(Box3D.stack([first]), Box3D.stack([second]))[0]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (create_box(), 1),
        (create_box((1e-7, 0, 0), rotation_vector=(0, 1e-7, 0)), 1),
        (create_box((0.5, 0, 0)), 1 / 3),
        (create_box((1, 0, 0)), 0),
        (create_box((1, 1, 0)), 0),
        (create_box(dimensions=(0.5, 0.5, 0.5)), 1 / 8),
        (create_box(rotation_vector=(0, np.pi / 4, 0)), 2**-0.5),
        (create_box(dimensions=(0, 1, 1)), 0),
    ],
)
@pytest.mark.parametrize("distance", [0, 1e5])
def test_iou_3d_matches_known_values(other, expected, distance):
    pair = [each.transform(np.eye(3), np.full(3, distance)) for each in (create_box(), other)]
    assert compute_pair_iou(*pair) == pytest.approx(expected, abs=1e-5)


@given(rngs)
def test_iou_3d_matches_monte_carlo_estimate(rng):
    first, second = create_random_box(rng), create_random_box(rng)
    local = (
        first.map_unit_points(rng.uniform(-0.5, 0.5, (40000, 3))) - second.center
    ) @ second.rotation
    intersection = first.volume * (np.abs(local) <= second.extents / 2).all(axis=1).mean()
    sampled = intersection / (first.volume + second.volume - intersection)
    assert compute_pair_iou(first, second) == pytest.approx(sampled, abs=0.015)


@given(rngs)
def test_iou_3d_is_symmetric_and_invariant_to_rigid_motion(rng):
    first, second, motion = (create_random_box(rng) for _ in range(3))
    transformed = [each.transform(motion.rotation, 100 * motion.center) for each in (second, first)]
    assert compute_pair_iou(*transformed) == pytest.approx(
        compute_pair_iou(first, second), abs=1e-6
    )
    assert 1 - 1e-6 < compute_pair_iou(first, first) <= 1


def test_iou_2d_matches_known_values():
    others = np.array([[1, 0, 3, 2], [5, 5, 6, 6]])
    assert compute_iou_2d(np.array([[0, 0, 2, 2]]), others)[0] == pytest.approx([1 / 3, 0])


def test_edges_are_clipped_to_the_near_plane():
    assert create_box((0, 0, 0.2)).clip_edges_to_near_plane()[..., 2].min() > 0
    assert not len(create_box((0, 0, -2)).clip_edges_to_near_plane())


@pytest.mark.parametrize(("model", "distortion"), DISTORTIONS)
@given(rng=rngs)
def test_unprojection_inverts_projection(model, distortion, rng):
    camera = replace(VGA, distortion=distortion, distortion_model=model)
    pixels = rng.uniform(0, (640, 480), (20, 2))
    assert camera.project(3 * camera.unproject_pixels(pixels)) == pytest.approx(pixels, abs=0.01)


def test_from_fov_computes_the_focal_length():
    assert Camera.from_fov(90, 640, 480).fx == pytest.approx(320)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fx": 0}, "positive"),
        ({"cy": np.nan}, "finite"),
        ({"fx": 0.8}, "in pixels"),
        ({"distortion": (0.1, 0, 0)}, "3 coefficients"),
        ({"distortion": (0.1, 0, 0, 0), "distortion_model": "mei"}, "'mei'"),
        ({"gravity": (0, 0, 0)}, "gravity"),
        ({"height_above_ground": -1}, "height"),
    ],
)
def test_impossible_cameras_are_rejected(change, message):
    with pytest.raises(BadCameraError, match=message):
        replace(VGA, **change)
