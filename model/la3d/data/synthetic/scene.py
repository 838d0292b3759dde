"""A synthetic scene and its builder. The world frame has y down, and the ground is y = 0."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import softmax

from la3d.core.categories import Category, load_categories
from la3d.data.synthetic.assets import Asset, AssetLibrary
from la3d.data.synthetic.textures import NAMED_COLORS
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.poses import Pose
from la3d.geometry.rotations import rotation_about_axis
from la3d.utils.arrays import Array

INDOOR_ASPECT_RATIOS = (4 / 3, 4 / 3, 4 / 3, 16 / 9, 3 / 2, 3 / 4)
OUTDOOR_ASPECT_RATIOS = (4 / 3, 16 / 9, 3.2)
IMAGE_PIXEL_COUNT = 300_000
COLLISION_HALF_EXTENT = 0.46  # fraction of a box's extents; under 0.5, so that items may touch
MAX_ASSET_LOG_SIZE_ERROR = 0.7  # above it, the catalog size is uninformative for the category


@dataclass(frozen=True, eq=False)
class SceneItem:
    """A renderable object: an asset's mesh, or a cuboid if `asset` is None."""

    box: Box3D
    """In the world frame."""
    asset: Asset | None = None
    category: Category | None = None
    """None for background geometry, which is not annotated."""
    material: str = "any"
    """Of a cuboid: `any`, `wall`, `floor`, `asphalt`, `paint`, `print`, `facade` or `books`."""
    components: tuple["SceneItem", ...] = ()
    """Rendered instead of this item, for an object that consists of several assets."""
    color_name: str = ""
    """A key of `NAMED_COLORS`, for an object of one uniform color."""


@dataclass(frozen=True, eq=False)
class Scene:
    """Items in the world frame, and the camera that views them."""

    items: list[SceneItem]
    camera: Camera
    world_in_camera: Pose
    is_outdoor: bool

    def transform_to_camera(self, box: Box3D) -> Box3D:
        """Transform `box` from the world frame to the camera frame."""
        return box.transform(self.world_in_camera.rotation, self.world_in_camera.position)


def create_upright_box(
    x: float, z: float, dimensions: Array, yaw: float = 0, elevation: float = 0
) -> Box3D:
    """Create a box whose bottom face is `elevation` above the ground, in meters and radians."""
    center = np.array([x, -elevation - dimensions[1] / 2, z])
    return Box3D(center, dimensions, rotation_about_axis(1, yaw))


@cache
def _get_category_distribution(
    setting: str, placements: tuple[str, ...]
) -> tuple[list[Category], Array]:
    categories = [
        category
        for category in load_categories().values()
        if category.placement in placements and (setting == "any" or setting in category.settings)
    ]
    frequencies = np.array([category.frequency for category in categories])
    return categories, frequencies / frequencies.sum()


class SceneBuilder:
    """Samples items and adds them to a scene without collisions.

    Args:
        library: The assets to sample.
        rng: The source of all the scene's randomness.
        use_named_colors: Whether each item has one of the `NAMED_COLORS`.
    """

    def __init__(
        self, library: AssetLibrary, rng: np.random.Generator, use_named_colors: bool = False
    ) -> None:
        self.rng = rng
        self.items: list[SceneItem] = []
        self._library = library
        self._use_named_colors = use_named_colors
        self._occupied_bounds: list[Array] = []  # (2, 3) corners of axis-aligned boxes

    def sample_category(self, setting: str, *placements: str) -> Category:
        """Sample a category of `setting` (or `any`) with one of `placements`, by its frequency."""
        categories, probabilities = _get_category_distribution(setting, placements)
        return categories[self.rng.choice(len(categories), p=probabilities)]

    def sample_asset(self, category: Category) -> tuple[Asset, Array]:
        """Sample an asset of `category`, and its (3,) width, height and length in meters.

        The size is random so that a model cannot infer an exact distance from appearance.
        """
        log_size = np.log(category.dimensions)
        assets = self._library.get_assets(category)
        log_ratios = np.log([asset.dimensions for asset in assets]) - log_size
        errors = np.abs(log_ratios).max(axis=1)
        probabilities = softmax(-2 * errors)
        index = self.rng.choice(len(assets), p=probabilities)
        if category.placement != "road":  # the catalog sizes of vehicles include mirrors
            offsets = log_ratios * (errors < MAX_ASSET_LOG_SIZE_ERROR)[:, None]
            log_size += self.rng.uniform(0, 0.6) * (offsets[index] - probabilities @ offsets)
        log_std = np.array(
            [category.footprint_log_std, category.height_log_std, category.footprint_log_std]
        )
        noise = 0.6 * self.rng.normal() + 0.75 * self.rng.normal(size=3)
        if category.symmetry == "round":
            noise[2] = noise[0]
        return assets[index], np.exp(log_size + log_std * noise)

    def is_free(self, lower_corner: Array, upper_corner: Array) -> bool:
        """Return whether the axis-aligned box between two (3,) corners is unoccupied."""
        if not self._occupied_bounds:
            return True
        bounds = np.array(self._occupied_bounds)
        overlaps = (lower_corner < bounds[:, 1]) & (upper_corner > bounds[:, 0])
        return not overlaps.all(axis=1).any()

    def add_item(self, item: SceneItem, allow_collision: bool = False) -> bool:
        """Add `item` if it is collision-free or `allow_collision`; return whether it was added."""
        half_extents = COLLISION_HALF_EXTENT * np.abs(item.box.rotation) @ item.box.extents
        lower_corner = item.box.center - half_extents
        upper_corner = item.box.center + half_extents
        if not (allow_collision or self.is_free(lower_corner, upper_corner)):
            return False
        self._occupied_bounds.append(np.array([lower_corner, upper_corner]))
        if self._use_named_colors:
            item = replace(item, color_name=str(self.rng.choice(list(NAMED_COLORS))))
        self.items.append(item)
        return True

    def reserve_space(self, box: Box3D) -> None:
        """Mark `box` as occupied, without adding an item."""
        self.add_item(SceneItem(box), allow_collision=True)
        self.items.pop()

    def add_background(self, box: Box3D, material: str) -> None:
        """Add an unannotated cuboid that is excluded from collision checks."""
        self.items.append(SceneItem(box, material=material))

    def build_scene(
        self, position: Array, azimuth: float, pitch: float, roll: float, is_outdoor: bool = False
    ) -> Scene:
        """Complete the scene with a camera that has random intrinsics.

        Args:
            position: The camera's (3,) position in the world frame, in meters.
            azimuth: Radians about the world's y axis.
            pitch: Radians; positive is down.
            roll: Radians about the optical axis.
            is_outdoor: Selects the distributions of the intrinsics and the lighting.
        """
        rng = self.rng
        world_to_camera = (
            rotation_about_axis(1, azimuth)
            @ rotation_about_axis(0, -pitch)
            @ rotation_about_axis(2, roll)
        ).T
        aspect_ratio = rng.choice(OUTDOOR_ASPECT_RATIOS if is_outdoor else INDOOR_ASPECT_RATIOS)
        width = round((IMAGE_PIXEL_COUNT * aspect_ratio) ** 0.5)
        height = round((IMAGE_PIXEL_COUNT / aspect_ratio) ** 0.5)
        zoom = np.exp(rng.normal(0, 0.45 if rng.random() < 0.3 else 0.17)).clip(0.42, 3.5)
        focal_length = float((1.1 if is_outdoor else 0.95) * IMAGE_PIXEL_COUNT**0.5 * zoom)
        principal_offset = rng.normal(0, 0.1 if rng.random() < 0.15 else 0.015, 2)
        camera = Camera(
            fx=focal_length,
            fy=focal_length,
            cx=float(width * (0.5 + principal_offset[0])),
            cy=float(height * (0.5 + principal_offset[1])),
            width=width,
            height=height,
            gravity=tuple(world_to_camera[:, 1].tolist()),
            height_above_ground=float(-position[1]),
        )
        world_in_camera = Pose(world_to_camera, -world_to_camera @ position)
        return Scene(self.items, camera, world_in_camera, is_outdoor)
