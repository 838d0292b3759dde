"""Layouts of small objects at grasping range: on a table, or on shelves."""

import numpy as np

from la3d.core.categories import load_categories
from la3d.data.synthetic.layouts.rooms import Room, aim_camera
from la3d.data.synthetic.scene import Scene, SceneBuilder, SceneItem, create_upright_box
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.rotations import rotation_about_axis
from la3d.utils.arrays import Array

BOARD_THICKNESS_M = 0.02
SHEET_THICKNESS_M = 0.0003


def _add_close_camera(builder: SceneBuilder, target: Array, azimuth: float, pitch: float) -> Scene:
    rng = builder.rng
    forward = rotation_about_axis(1, azimuth) @ rotation_about_axis(0, -pitch)[:, 2]
    position = target - forward * rng.uniform(0.4, 1.5)
    jittered_pitch = pitch + rng.normal(0, 0.08)
    return aim_camera(builder, position, target, jittered_pitch, large_roll_probability=0.35)


def build_tabletop_scene(builder: SceneBuilder) -> Scene:
    """Build a cluttered table at the center of a room."""
    rng = builder.rng
    category = load_categories()["table"]
    asset, table_size = builder.sample_asset(category)
    table = create_upright_box(0, 0, table_size, rng.uniform(-np.pi, np.pi))
    builder.add_item(SceneItem(table, asset, category))
    room = Room(builder)
    for sheet_index in range(rng.integers(0, 7)):  # papers and mats under the objects
        x, _, z = table.map_unit_points(rng.uniform(-0.25, 0.25, (1, 3)))[0]
        sheet_size = rng.uniform(0.15, 0.45, 3)
        sheet_size[1] = SHEET_THICKNESS_M * (sheet_index + 1)
        sheet = create_upright_box(x, z, sheet_size, rng.uniform(-np.pi, np.pi), table_size[1])
        builder.add_background(sheet, "print")
    cluster_size = np.minimum(table_size, rng.uniform(0.4, 0.9) * np.array([1, np.inf, 1]))
    cluster = Box3D(table.center, cluster_size, table.rotation)
    room.scatter_objects(cluster, int(rng.integers(12, 45)), from_any_setting=True)
    room.scatter_objects(table, int(rng.integers(2, 12)), from_any_setting=True)
    unit_target = np.array([[rng.normal(0, 0.07), -0.55, rng.normal(0, 0.07)]])
    target = table.map_unit_points(unit_target)[0]
    return _add_close_camera(builder, target, rng.uniform(-np.pi, np.pi), rng.uniform(0.15, 1.45))


def build_shelf_scene(builder: SceneBuilder) -> Scene:
    """Build cluttered shelves that face +x, at the center of a room."""
    rng = builder.rng
    width, depth, spacing = rng.uniform((0.8, 0.3, 0.33), (1.6, 0.5, 0.5))
    elevations = np.arange(rng.uniform(0.1, 0.4), 1.8, spacing)
    builder.reserve_space(create_upright_box(depth / 2 + 0.85, 0, np.array([width, 2, 1.6])))
    panel_size = np.array([width, 2, BOARD_THICKNESS_M])
    builder.add_item(SceneItem(create_upright_box(-depth / 2 - BOARD_THICKNESS_M, 0, panel_size)))
    board_size = np.array([width, BOARD_THICKNESS_M, depth])
    boards = [create_upright_box(0, 0, board_size, elevation=height) for height in elevations]
    for board in boards:
        builder.add_item(SceneItem(board, material="wall"))
    room = Room(builder)
    for board in boards:
        room.scatter_objects(board, int(rng.integers(8, 22)), from_any_setting=True)
    target = np.array([0, -rng.choice(elevations[1:]) - 0.1, rng.normal(0, 0.15)])
    return _add_close_camera(builder, target, rng.normal(-np.pi / 2, 0.3), rng.uniform(-0.1, 0.5))
