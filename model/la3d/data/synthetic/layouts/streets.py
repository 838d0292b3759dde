"""Layouts of streets and yards, with the road along z. Units are meters and radians."""

import numpy as np

from la3d.core.categories import Category, load_categories
from la3d.data.synthetic.scene import Scene, SceneBuilder, SceneItem, create_upright_box
from la3d.geometry.boxes_3d import Box3D
from la3d.utils.arrays import Array

LANE_WIDTH_M = 3.3
STREET_GROUND_OFFSET_M = (
    0.5  # the ground is rendered this low, so that it occludes no downhill item
)
FORWARD_YAW_RAD = -np.pi / 2  # faces +z


def _add_object(
    builder: SceneBuilder, category: Category, x: float, z: float, yaw: float, terrain: Array
) -> None:
    """`terrain` has the coefficients of z, z squared and x in the ground's height."""
    rng = builder.rng
    asset, size = builder.sample_asset(category)
    mount_height = rng.uniform(2, 3) if category.placement == "hung" else 0.0
    ground_height = max(float(terrain @ (z, z**2, x)), -STREET_GROUND_OFFSET_M)
    ground_height += rng.normal(0, 0.02 + 0.002 * z)
    box = create_upright_box(x, z, size, yaw, mount_height + ground_height)
    components: tuple[SceneItem, ...] = ()
    if category.name == "cyclist":
        rider_category = load_categories()[str(rng.choice(["person", "seated person"]))]
        rider_asset, _ = builder.sample_asset(rider_category)
        bicycle_center, rider_center = box.map_unit_points(
            np.array([[0, 0.2, 0], [-0.03, -0.1, 0]])
        )
        components = (
            SceneItem(Box3D(bicycle_center, size * (0.9, 0.6, 1), box.rotation), asset, category),
            SceneItem(Box3D(rider_center, size * (1, 0.8, 0.4), box.rotation), rider_asset),
        )
    builder.add_item(SceneItem(box, asset, category, components=components))


def _add_ground(builder: SceneBuilder, half_width: float, offset: float) -> None:
    """Add the ground and a road with lane markings, `offset` below y = 0."""
    ground = create_upright_box(0, 100, np.array([500, 0.1, 500]), elevation=-0.14 - offset)
    builder.add_background(ground, "floor")
    road_size = np.array([300, 0.1, 2 * half_width])
    road = create_upright_box(0, 100, road_size, elevation=-0.12 - offset)
    builder.add_background(road, "asphalt")
    marking_size = np.array([3.5, 0.01, 0.14])
    for x in np.arange(-half_width + LANE_WIDTH_M, half_width - 1, LANE_WIDTH_M):
        for z in range(0, 54, 9):
            marking = create_upright_box(x, z, marking_size, elevation=-0.015 - offset)
            builder.add_background(marking, "paint")


def _add_buildings(builder: SceneBuilder, half_width: float, offset: float) -> None:
    rng = builder.rng
    for sign in (-1, 1):
        building_probability = rng.uniform(0.2, 1)
        z = -10.0
        while z < 120:
            size = rng.uniform((8, 5, 8), (25, 18, 14))
            x = sign * (half_width + rng.uniform(5, 10) + size[2] / 2)
            if rng.random() < building_probability:
                building = create_upright_box(x, z + size[0] / 2, size, elevation=-0.1 - offset)
                builder.add_background(building, "facade")
            z += size[0] + rng.uniform(0, 5)


def _add_camera(builder: SceneBuilder, x: float, azimuth: float) -> Scene:
    rng = builder.rng
    is_on_vehicle = rng.random() < 0.8
    height = rng.uniform(1.25, 2.0) if is_on_vehicle else float(np.exp(rng.uniform(-1, 1.7)))
    pitch = rng.normal(0, 0.025) if is_on_vehicle else rng.normal(0.05 * height, 0.08)
    roll = rng.normal(0, 0.015 if is_on_vehicle else 0.05)
    return builder.build_scene(np.array([x, -height, 0]), azimuth, pitch, roll, is_outdoor=True)


def _reserve_camera_space(builder: SceneBuilder, x: float) -> None:
    builder.reserve_space(create_upright_box(x, 0, np.array([5, 6, 1.8])))


def _add_traffic(builder: SceneBuilder, lane_centers: Array, terrain: Array) -> None:
    rng = builder.rng
    for _ in range(rng.integers(2, 9)):
        x = rng.choice(lane_centers) + rng.normal(0, 0.3)
        yaw = FORWARD_YAW_RAD + np.pi * rng.integers(2)
        yaw += rng.normal(0, 1.5 if rng.random() < 0.18 else 0.04)
        category = builder.sample_category("street", "road")
        _add_object(builder, category, x, rng.uniform(4, 70), yaw, terrain)


def _add_parked_vehicles(builder: SceneBuilder, half_width: float, terrain: Array) -> None:
    rng = builder.rng
    for sign in (-1, 1):
        parking_angle = rng.choice([0, 0, 0, 0.9, np.pi / 2])
        z = rng.uniform(0, 25)
        for _ in range(rng.integers(0, 7)):
            yaw = FORWARD_YAW_RAD + parking_angle + np.pi * rng.integers(2) + rng.normal(0, 0.04)
            x = sign * (half_width + 0.6 + 1.5 * np.sin(parking_angle)) + rng.normal(0, 0.2)
            _add_object(builder, builder.sample_category("street", "road"), x, z, yaw, terrain)
            z += rng.uniform(2.6, 4) + 3 * np.cos(parking_angle)


def _add_roadside_objects(builder: SceneBuilder, half_width: float, terrain: Array) -> None:
    rng = builder.rng
    for _ in range(rng.integers(4, 14)):
        category = builder.sample_category("street", "floor", "hung")
        x = rng.choice([-1, 1]) * (half_width + rng.uniform(2, 5))
        if rng.random() < 0.25:
            category = load_categories()["person"]
            x *= rng.uniform(0.2, 1)
        _add_object(builder, category, x, rng.uniform(4, 35), rng.uniform(-np.pi, np.pi), terrain)


def build_street_scene(builder: SceneBuilder) -> Scene:
    """Build a street with traffic and parked vehicles, with the camera in one of its lanes."""
    rng = builder.rng
    lane_count = int(rng.integers(2, 5))
    half_width = lane_count * LANE_WIDTH_M / 2
    terrain = rng.normal(0, (0.006, 0.00015, 0.012))
    lane_centers = (np.arange(lane_count) + 0.5) * LANE_WIDTH_M - half_width
    camera_x = rng.choice(lane_centers) + rng.normal(0, 0.4)
    _reserve_camera_space(builder, camera_x)
    _add_ground(builder, half_width, STREET_GROUND_OFFSET_M)
    _add_buildings(builder, half_width, STREET_GROUND_OFFSET_M)
    _add_traffic(builder, lane_centers, terrain)
    _add_parked_vehicles(builder, half_width, terrain)
    _add_roadside_objects(builder, half_width, terrain)
    return _add_camera(builder, camera_x, rng.normal(0, 0.7 if rng.random() < 0.25 else 0.06))


def build_yard_scene(builder: SceneBuilder) -> Scene:
    """Build a level yard with objects at random poses."""
    rng = builder.rng
    _reserve_camera_space(builder, 0)
    half_width = rng.uniform(3, 12)
    _add_ground(builder, half_width, 0)
    _add_buildings(builder, half_width, 0)
    for _ in range(rng.integers(6, 16)):
        category = builder.sample_category("yard", "floor", "road")
        z = 2 + max(category.dimensions) * rng.uniform(0.8, 7)
        x = z * rng.uniform(-0.6, 0.6)
        yaw = rng.uniform(-np.pi, np.pi)
        _add_object(builder, category, x, z, yaw, np.zeros(3))
    return _add_camera(builder, 0, rng.normal(0, 0.1))
