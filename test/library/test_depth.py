import numpy as np
import pytest
from hypothesis import given

from la3d.geometry.boxes_2d import get_bounding_box
from la3d.postprocessing.depth_fusion import fit_depth_scale
from support.builders import VGA, create_box, rngs

CRATE = create_box((0, 0, 4), dimensions=(0.5, 1, 1))
CRATE_BOX_2D = get_bounding_box(VGA.project(CRATE.corners()))
FRONT_DEPTH_M = 3.75


def fit_crate(depth, log_std=0.3):
    return fit_depth_scale(CRATE, CRATE_BOX_2D, log_std**2, VGA, depth)


@given(rngs)
def test_scale_is_recovered_despite_noise_and_holes(rng):
    scale = np.exp(rng.uniform(-1, 1))
    depth = scale * FRONT_DEPTH_M * rng.normal(1, 0.01, (480, 640))
    depth[rng.random(depth.shape) < 0.3] = rng.choice([0, np.nan, np.inf])
    assert fit_crate(depth)[0] == pytest.approx(np.log(scale), abs=0.03)


def test_occluder_and_background_are_outliers():
    depth = np.full((480, 640), 1.1 * FRONT_DEPTH_M)
    depth[260:], depth[:, :275] = 1.5, 9
    assert fit_crate(depth)[0] == pytest.approx(np.log(1.1), abs=0.03)


def test_narrow_prior_resists_small_but_not_large_corrections():
    near, far = (
        fit_crate(np.full((480, 640), scale * FRONT_DEPTH_M), 0.03)[0] for scale in (1.04, 1.5)
    )
    assert 0 < near < 0.02 and far == pytest.approx(np.log(1.5), abs=0.04)


def test_too_few_samples_give_no_fit():
    depth = np.zeros((480, 640))
    depth[230:240, 315:325] = 2
    assert fit_crate(depth) is None
