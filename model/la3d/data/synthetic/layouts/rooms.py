"""Layouts of furnished rooms. Lengths are in meters, and angles in radians."""

import numpy as np

from la3d.core.categories import Category, load_categories
from la3d.data.synthetic.scene import Scene, SceneBuilder, SceneItem, create_upright_box
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.rotations import rotation_about_axis
from la3d.utils.arrays import Array

SETTING_PROBABILITIES = {
    "bedroom": 0.24, "living": 0.24, "office": 0.2, "dining": 0.1,
    "kitchen": 0.08, "bath": 0.05, "store": 0.09,
}  # fmt: skip
MAX_HALF_EXTENTS_M = {"bath": 1.9, "bedroom": 2.8, "office": 4.5, "store": 6.0}
DEFAULT_MAX_HALF_EXTENT_M = 3.6
MAX_CLUTTER_SIZE_M = 0.28  # larger objects are mostly skipped, because they would fill a surface
MAX_PLACEMENT_ATTEMPTS = 4
MAX_CAMERA_ATTEMPTS = 30
TABLE_CATEGORIES = {"table", "dining table", "desk"}
SURFACE_CATEGORIES = TABLE_CATEGORIES | {
    "coffee table", "side table", "night stand", "dresser", "cabinet", "kitchen cabinet",
    "tv stand", "counter", "workbench", "bathroom vanity", "filing cabinet",
}  # fmt: skip


class Room:
    """Adds a random furnished room, centered on the origin, to `builder`.

    Attributes:
        half_extents: (2,) distances from the origin to the walls, along x and z.
    """

    def __init__(self, builder: SceneBuilder) -> None:
        self._builder = builder
        self._rng = builder.rng
        probabilities = list(SETTING_PROBABILITIES.values())
        self._setting = str(self._rng.choice(list(SETTING_PROBABILITIES), p=probabilities))
        max_half_extent = MAX_HALF_EXTENTS_M.get(self._setting, DEFAULT_MAX_HALF_EXTENT_M)
        self.half_extents = self._rng.uniform(0.55 * max_half_extent, max_half_extent, 2)
        self._ceiling_height = self._rng.uniform(2.4, 3.1)
        self._add_shell()
        floor_area = 4 * self.half_extents.prod()
        for _ in range(int(self._rng.uniform(0.5, 1.0) * min(floor_area, 30)) + 4):
            self._add_furniture(builder.sample_category(self._sample_setting(), "wall", "floor"))
        for _ in range(self._rng.integers(2, 9)):
            self._add_furniture(builder.sample_category(self._sample_setting(), "hung"))

    def scatter_objects(self, surface: Box3D, count: int, from_any_setting: bool = False) -> None:
        """Add up to `count` small objects on top of `surface`.

        With `from_any_setting`, their categories are not limited to this type of room.
        """
        rng = self._rng
        for _ in range(count):
            setting = "any" if from_any_setting else self._sample_setting()
            category = self._builder.sample_category(setting, "top")
            is_large = max(category.dimensions) > MAX_CLUTTER_SIZE_M
            if from_any_setting and is_large and rng.random() < 0.85:
                continue
            asset, size = self._builder.sample_asset(category)
            free_fractions = (1 - size[::-1] / surface.extents).clip(min=0)
            unit_x, _, unit_z = rng.uniform(-1, 1, 3) * free_fractions / 2
            contact_point = surface.map_unit_points(np.array([[unit_x, -0.5, unit_z]]))[0]
            center = contact_point - (0, size[1] / 2, 0)
            yaw = rng.normal(0, 0.2 if size.max() > 0.45 else 3)
            box = Box3D(center, size, surface.rotation @ rotation_about_axis(1, yaw))
            self._builder.add_item(SceneItem(box, asset, category))

    def _sample_setting(self) -> str:
        """Return the room's setting, or occasionally a random one."""
        if self._rng.random() < 0.94:
            return self._setting
        return str(self._rng.choice(list(SETTING_PROBABILITIES)))

    def _add_shell(self) -> None:
        """Add the floor, the ceiling and the walls."""
        x, z = self.half_extents
        height = self._ceiling_height
        add_background = self._builder.add_background
        slab_size = np.array([2 * z, 0.1, 2 * x])
        x_wall_size = np.array([2 * z, height, 0.1])
        z_wall_size = np.array([0.1, height, 2 * x])
        add_background(create_upright_box(0, 0, slab_size, elevation=-0.1), "floor")
        add_background(create_upright_box(0, 0, slab_size, elevation=height), "wall")
        for sign in (-1, 1):
            add_background(create_upright_box(sign * (x + 0.05), 0, x_wall_size), "wall")
            add_background(create_upright_box(0, sign * (z + 0.05), z_wall_size), "wall")

    def _sample_box(self, category: Category, dimensions: Array) -> Box3D:
        """Sample a pose relative to a random wall, facing away from it."""
        rng = self._rng
        wall_index = int(rng.integers(4))
        yaw = wall_index * np.pi / 2
        width, height, length = dimensions
        wall_distance = self.half_extents[wall_index % 2]
        wall_half_length = self.half_extents[1 - wall_index % 2]
        lateral_offset = rng.uniform(-1, 1) * max(wall_half_length - width / 2, 0)
        normal_offset = length / 2 - wall_distance  # in contact with the wall
        elevation = 0.0
        if category.placement == "hung":
            elevation = max(0, min(rng.uniform(0.9, 1.6), self._ceiling_height - height - 0.1))
        elif category.placement == "wall" and (length < 0.3 or rng.random() < 0.85):
            normal_offset += rng.uniform(0, 0.12)
        else:
            normal_offset *= rng.uniform(-0.9, 0.9)
        x, _, z = rotation_about_axis(1, yaw) @ (normal_offset, 0, lateral_offset)
        if category.placement == "floor":
            is_wall_aligned = dimensions.max() > 1.1 and rng.random() < 0.85
            yaw += rng.normal(0, 0.03 if is_wall_aligned else 0.7)
        return create_upright_box(x, z, dimensions, yaw, elevation)

    def _add_furniture(self, category: Category) -> None:
        asset, dimensions = self._builder.sample_asset(category)
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            box = self._sample_box(category, dimensions)
            if self._builder.add_item(SceneItem(box, asset, category)):
                self._add_related_objects(box, category.name)
                return

    def _add_related_objects(self, box: Box3D, category_name: str) -> None:
        """Add the objects that are usually beside, in or on the furniture in `box`."""
        rng = self._rng
        if category_name in TABLE_CATEGORIES:
            self._add_chairs(box, 1 if category_name == "desk" else int(rng.integers(0, 7)))
        if category_name in SURFACE_CATEGORIES:
            self.scatter_objects(box, int(rng.integers(0, 9)))
        if category_name == "bed":
            for sign in (-1, 1):
                self._add_night_stand(box, sign)
        if category_name in ("bookshelf", "shelving unit") and rng.random() < 0.8:
            books = Box3D(box.center, box.dimensions * (0.93, 0.92, 0.6), box.rotation)
            self._builder.add_background(books, "books")

    def _add_night_stand(self, bed: Box3D, sign: int) -> None:
        category = load_categories()["night stand"]
        asset, size = self._builder.sample_asset(category)
        offset = ((size[2] - bed.extents[0]) / 2, 0, sign * (bed.extents[2] + size[0] + 0.1) / 2)
        x, _, z = bed.center + bed.rotation @ offset
        box = Box3D(np.array([x, -size[1] / 2, z]), size, bed.rotation)
        is_inside = (np.abs([x, z]) < self.half_extents - 0.15).all()
        should_add = is_inside and self._rng.random() < 0.7
        if should_add and self._builder.add_item(SceneItem(box, asset, category)):
            self.scatter_objects(box, 2)

    def _add_chairs(self, table: Box3D, count: int) -> None:
        category = load_categories()["office chair" if self._setting == "office" else "chair"]
        asset, size = self._builder.sample_asset(category)
        length, _, width = table.extents
        # (table edge, offset along that edge as a fraction of the table's width)
        seats = [(0, -0.25), (2, 0.25), (0, 0.25), (2, -0.25), (1, 0.0), (3, 0.0)]
        for edge_index, edge_offset in [(0, 0.0)] if count == 1 else seats[:count]:
            edge_rotation = table.rotation @ rotation_about_axis(1, edge_index * np.pi / 2)
            distance = (width if edge_index % 2 else length) / 2 + self._rng.uniform(-0.12, 0.4)
            x, _, z = table.center + edge_rotation @ (distance, 0, edge_offset * max(width, 1.2))
            yaw = np.pi + self._rng.normal(0, 0.7 if count == 1 else 0.2)
            rotation = edge_rotation @ rotation_about_axis(1, yaw)
            box = Box3D(np.array([x, -size[1] / 2, z]), size, rotation)
            if (np.abs([x, z]) < self.half_extents - 0.2).all():
                self._builder.add_item(SceneItem(box, asset, category), allow_collision=True)


def aim_camera(
    builder: SceneBuilder,
    position: Array,
    target: Array,
    pitch: float,
    large_roll_probability: float,
) -> Scene:
    """Complete the scene with a camera at (3,) `position` whose azimuth is toward `target`."""
    rng = builder.rng
    direction = target - position
    azimuth = np.arctan2(direction[0], direction[2]) + rng.normal(0, 0.2)
    roll = rng.normal(0, 0.35 if rng.random() < large_roll_probability else 0.03)
    return builder.build_scene(position, azimuth, pitch, roll)


def build_room_scene(builder: SceneBuilder) -> Scene:
    """Build a room, with the camera at the height of a person, a mast or a small robot."""
    rng = builder.rng
    room = Room(builder)
    height = rng.normal(1.35, 0.2) if rng.random() < 0.8 else rng.uniform(0.25, 2.3)
    boxes = [item.box for item in builder.items if item.category]
    weights = np.array([box.volume for box in boxes]) ** 0.7
    for _ in range(MAX_CAMERA_ATTEMPTS):
        target = boxes[rng.choice(len(weights), p=weights / weights.sum())].center
        x, z = rng.uniform(-1, 1, 2) * (room.half_extents - 0.2)
        position = np.array([x, -height, z])
        distance = np.hypot(target[0] - x, target[2] - z)
        if distance > 1.7 and builder.is_free(position - 0.3, position + (0.3, 0.6, 0.3)):
            break
    pitch = np.arctan2(target[1] + height, distance) * rng.uniform(0.3, 1.2) + rng.normal(0, 0.06)
    return aim_camera(builder, position, target, pitch, large_roll_probability=0.06)
