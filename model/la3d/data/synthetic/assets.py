"""Loads Sweet Home 3D's furniture libraries as meshes in the centered unit cube."""

import re
import zipfile
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

import numpy as np
import trimesh
from PIL import Image

from la3d.core.categories import Category, load_categories
from la3d.errors import InputError
from la3d.geometry.rotations import rotation_about_axis
from la3d.utils.arrays import Array

OBJ_TO_BOX_ROTATION = np.array([[0, 0, 1], [0, -1, 0], [1, 0, 0]])  # OBJ has y up and z forward
MAX_TRIANGLE_COUNT = 5000
SIMPLIFICATION_GRID_SIZES = (96, 64, 44, 30)  # cells along each axis, tried in this order
SUBSTITUTE_COUNT = 5
MAX_SMALL_ASSET_SIZE_M = 0.35
TEXTURE_SIZE_PX = (128, 128)
HULL_DIRECTIONS = trimesh.creation.icosphere(subdivisions=2).vertices


@dataclass(frozen=True, eq=False)
class MeshPart:
    """The triangles that have one material."""

    vertices: Array
    """(n, 8): position, normal and texture coordinates."""
    faces: Array
    color: Array
    texture: Array | None = None


def _convert_texture(image: Image.Image) -> Array:
    return np.asarray(image.convert("RGBA").resize(TEXTURE_SIZE_PX))


def _simplify_part(part: MeshPart, grid_size: int) -> MeshPart:
    """Cluster the vertices by grid cell, and drop the degenerate triangles."""
    cell_ids = ((part.vertices[:, :3] + 0.5) * grid_size).astype(int) @ (1, 256, 256**2)
    _, first_indices, cluster_ids = np.unique(cell_ids, return_index=True, return_inverse=True)
    first, second, third = cluster_ids[part.faces].T
    is_valid = (first != second) & (second != third) & (first != third)
    used_indices, faces = np.unique(part.faces[is_valid], return_inverse=True)
    vertices = np.hstack([part.vertices[first_indices[cluster_ids], :3], part.vertices[:, 3:]])
    return MeshPart(vertices[used_indices], faces.reshape(-1, 3), part.color, part.texture)


def _convert_mesh(mesh: trimesh.Trimesh, rotation: Array) -> MeshPart:
    material = getattr(mesh.visual, "material", None)
    image = getattr(material, "image", None)
    uv = getattr(mesh.visual, "uv", None)
    texture = None
    color = np.ones(3)
    if image is not None and uv is not None and min(image.size) >= 4:
        texture = _convert_texture(image)
    elif material is not None:
        color = material.main_color[:3] / 255
    if uv is None:
        uv = np.zeros((len(mesh.vertices), 2))
    vertices = np.hstack([mesh.vertices @ rotation.T, mesh.vertex_normals @ rotation.T, uv])
    return MeshPart(vertices, np.asarray(mesh.faces), color, texture)


@dataclass(eq=False)
class Asset:
    """One catalog entry. Its mesh is loaded on first use."""

    name: str
    dimensions: Array
    """The catalog's width, height and length, in meters."""
    archive: zipfile.ZipFile
    path: PurePosixPath
    rotation: Array
    """(3, 3), from the OBJ file's frame to the box's frame."""

    @cached_property
    def parts(self) -> list[MeshPart]:
        """The simplified mesh, scaled to the centered unit cube."""
        sibling_files = {
            PurePosixPath(name).name: self.archive.read(name)
            for name in self.archive.namelist()
            if PurePosixPath(name).parent == self.path.parent and not name.endswith("/")
        }
        scene = trimesh.load_scene(
            self.archive.open(str(self.path)), "obj", resolver=sibling_files, process=False
        )
        meshes = [mesh for mesh in scene.geometry.values() if isinstance(mesh, trimesh.Trimesh)]
        parts = [_convert_mesh(mesh, self.rotation) for mesh in meshes]
        points = np.concatenate([part.vertices[:, :3] for part in parts])
        lower_bound = points.min(axis=0)
        extents = np.ptp(points, axis=0).clip(min=1e-6)
        for part in parts:
            part.vertices[:, :3] = (part.vertices[:, :3] - lower_bound) / extents - 0.5
        for grid_size in SIMPLIFICATION_GRID_SIZES:
            if sum(len(part.faces) for part in parts) > MAX_TRIANGLE_COUNT:
                parts = [_simplify_part(part, grid_size) for part in parts]
        return [part for part in parts if len(part.faces)]

    @cached_property
    def hull_points(self) -> Array:
        """(n, 3) vertices of an approximate convex hull, for computing the tight 2D box."""
        points = np.concatenate([part.vertices[:, :3] for part in self.parts])
        return points[np.unique((points @ HULL_DIRECTIONS.T).argmax(axis=0))]


def _parse_asset(entry: dict[str, str], archive: zipfile.ZipFile) -> Asset:
    dimensions_cm = np.array([float(entry[key]) for key in ("width", "height", "depth")])
    model_rotation = np.array(entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split(), float)
    return Asset(
        name=entry["name"].lower(),
        dimensions=dimensions_cm / 100,
        archive=archive,
        path=PurePosixPath(entry["model"].lstrip("/")),
        rotation=OBJ_TO_BOX_ROTATION @ model_rotation.reshape(3, 3),
    )


def _read_catalog(archive: zipfile.ZipFile) -> list[Asset]:
    text = archive.read("PluginFurnitureCatalog.properties").decode("latin-1")
    entries: dict[str, dict[str, str]] = {}
    for key, entry_id, value in re.findall(r"^(\w+)#(\d+)=(.*?)\r?$", text, re.MULTILINE):
        entries.setdefault(entry_id, {})[key] = value
    return [_parse_asset(entry, archive) for entry in entries.values()]


@cache
def _rotate_90_degrees(asset: Asset) -> Asset:
    rotation = rotation_about_axis(1, np.pi / 2) @ asset.rotation
    return replace(asset, dimensions=asset.dimensions[::-1], rotation=rotation)


def _align_to_category(asset: Asset, category: Category) -> Asset:
    """Rotate a small or symmetric asset whose width and length are swapped for `category`."""
    log_aspect = np.log(asset.dimensions[0] / asset.dimensions[2])
    expected_log_aspect = np.log(category.dimensions[0] / category.dimensions[2])
    error = abs(log_aspect - expected_log_aspect)
    rotated_error = abs(log_aspect + expected_log_aspect)
    may_rotate = category.placement == "top" or category.symmetry == "half"
    return _rotate_90_degrees(asset) if may_rotate and error > rotated_error + 0.5 else asset


def _select_substitutes(category: Category, assets: list[Asset]) -> list[Asset]:
    """Select the assets nearest to `category`, mainly in proportions and secondarily in size."""
    aligned = [_align_to_category(asset, category) for asset in assets]
    log_ratios = np.log([asset.dimensions for asset in aligned]) - np.log(category.dimensions)
    errors = log_ratios.std(axis=1) + 0.1 * np.abs(log_ratios.mean(axis=1))
    return [aligned[index] for index in errors.argsort()[:SUBSTITUTE_COUNT]]


class AssetLibrary:
    """The assets that can represent each category, and their textures.

    Args:
        directory: Contains the `.sh3f` libraries.
        unseen: Whether small objects use only assets that no training scene contains.

    Raises:
        InputError: `directory` has no library.
    """

    def __init__(self, directory: Path, unseen: bool = False) -> None:
        self._archives = [zipfile.ZipFile(path) for path in sorted(directory.glob("*.sh3f"))]
        if not self._archives:
            raise InputError(f"no .sh3f files in {directory}; install sweethome3d-furniture")
        assets = [asset for archive in self._archives for asset in _read_catalog(archive)]
        categories = load_categories()
        self._by_placement: dict[str, list[Asset]] = {}
        self._by_category: dict[str, list[Asset]] = {}
        self._candidate_cache: dict[Category, list[Asset]] = {}
        for category in categories.values():
            if pattern := category.model_pattern:
                matches = [asset for asset in assets if re.fullmatch(pattern, asset.name)]
                self._by_category[category.name] = matches
                self._by_placement.setdefault(category.placement, []).extend(matches)
        if unseen:
            training_assets = set().union(*self._by_category.values())
            self._by_placement["top"] = [
                asset
                for asset in assets
                if asset not in training_assets and asset.dimensions.max() < MAX_SMALL_ASSET_SIZE_M
            ]
            self._by_category = {
                name: matches
                for name, matches in self._by_category.items()
                if categories[name].placement != "top"
            }

    def get_assets(self, category: Category) -> list[Asset]:
        """Return the assets of `category`, or substitutes of similar shape if it has none."""
        if category not in self._candidate_cache:
            self._candidate_cache[category] = self._select_assets(category)
        return self._candidate_cache[category]

    def _select_assets(self, category: Category) -> list[Asset]:
        if matches := self._by_category.get(category.name):
            return [_align_to_category(asset, category) for asset in matches]
        inherited = filter(None, map(self._by_category.get, category.lineage))
        candidates = next(inherited, None) or self._by_placement[category.placement]
        return _select_substitutes(category, list(dict.fromkeys(candidates)))

    @cached_property
    def textures(self) -> list[Array]:
        """Every JPEG texture of the libraries, as uint8 RGBA."""
        return [
            _convert_texture(Image.open(archive.open(name)))
            for archive in self._archives
            for name in archive.namelist()
            if name.lower().endswith(".jpg")
        ]
