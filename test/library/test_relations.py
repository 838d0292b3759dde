from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from la3d import Box3D
from la3d.geometry.rotations import rotation_about_axis
from la3d.models.edge.grounding import phrase_parser
from la3d.postprocessing.spatial_filters import RELATIONS, has_relation
from support.builders import VGA, create_box, create_detection, rngs

TABLE = create_box((0, 0.8, 3), (1, 0.8, 1.4))


def create_projected_detection(box_3d, relative_std=0.01):
    covariance = np.eye(6) * (relative_std * box_3d.center[2]) ** 2
    return replace(create_detection(box_3d, VGA.project_box(box_3d)), covariance=covariance)


def create_cup(*center):
    return create_box(center, (0.1, 0.1, 0.1))


def test_every_relation_has_a_phrase_pattern():
    assert set(phrase_parser.RELATION_PATTERNS) == set(RELATIONS)


@pytest.mark.parametrize(
    ("center", "expected_relations"),
    [
        ((0.2, 0.35, 2.9), {"on", "in", "above", "next to", "in front of"}),
        ((0.2, 1.15, 3.2), {"in", "under", "next to", "behind"}),
        ((0, -1, 3.1), {"above", "behind"}),
        ((-1, 1.15, 3), {"left of", "next to"}),
        ((2.5, 1.15, 3.5), {"right of"}),
        ((0, 0.7, 6), {"behind"}),
    ],
)
def test_relations_of_a_cup_to_a_table(center, expected_relations):
    relations = {
        name
        for name in RELATIONS
        if has_relation(
            create_projected_detection(create_cup(*center)),
            name,
            [create_projected_detection(TABLE)],
        )
    }
    assert relations == expected_relations


@given(rngs)
def test_on_tolerates_range_error_at_any_camera_tilt(rng):
    tilt = rotation_about_axis(0, rng.uniform(-0.2, 0.6)) @ rotation_about_axis(
        2, rng.uniform(-0.3, 0.3)
    )
    table, mug = (
        Box3D(tilt @ each.center * scale, each.dimensions * scale, tilt)
        for each, scale in ((TABLE, 1), (create_cup(0.2, 0.35, 3), rng.uniform(0.8, 1.25)))
    )
    assert has_relation(
        create_projected_detection(mug, relative_std=0.2), "on", [create_projected_detection(table)]
    )


def test_an_object_has_no_relation_to_itself():
    assert not has_relation(
        create_projected_detection(TABLE), "next to", [create_projected_detection(TABLE)]
    )
