"""Renders scenes with OpenGL. Use a separate process: Mesa and torch crash in the same one."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import moderngl
import numpy as np
import trimesh

from la3d.data.synthetic import textures
from la3d.data.synthetic.assets import AssetLibrary, MeshPart
from la3d.data.synthetic.scene import Scene, SceneItem
from la3d.geometry.boxes_3d import Box3D
from la3d.utils.arrays import Array

WHITE_TEXTURE = np.full((1, 1, 4), 255, np.uint8)
SKY_RGB = (200, 220, 245)
VARIANTS_PER_PATTERN = 40


class _Material(NamedTuple):
    color: Array
    texture: Array | None
    tile_size_m: float
    """The texture's period. 0 uses the mesh's texture coordinates."""


class _Lighting(NamedTuple):
    ambient: float
    direct: float


def _create_cube() -> MeshPart:
    cube = trimesh.creation.box()
    normals = np.repeat(cube.face_normals, 3, axis=0)
    vertices = np.hstack([cube.triangles.reshape(-1, 3), normals, np.zeros((36, 2))])
    return MeshPart(vertices, np.arange(36).reshape(-1, 3), np.ones(3))


class Renderer:
    """A headless EGL renderer, which caches the meshes and textures of `library` that it uses."""

    def __init__(self, library: AssetLibrary) -> None:
        self._library = library
        self._gl = moderngl.create_context(standalone=True, backend="egl")  # type: ignore[arg-type]
        shaders = files(__package__) / "shaders"
        self._program = self._gl.program(
            vertex_shader=shaders.joinpath("scene.vert").read_text("utf-8"),
            fragment_shader=shaders.joinpath("scene.frag").read_text("utf-8"),
        )
        self._gl.enable(moderngl.DEPTH_TEST)
        self._cube = _create_cube()
        rng = np.random.default_rng(0)
        self._patterns = {
            name: [textures.generate_pattern(name, rng) for _ in range(VARIANTS_PER_PATTERN)]
            for name in textures.PATTERN_NAMES
        }
        self._texture_cache: dict[int, moderngl.Texture] = {}
        self._get_vertex_array = cache(self._create_vertex_array)
        self._get_framebuffer = cache(self._create_framebuffer)

    def render_scene(
        self, scene: Scene, items: list[SceneItem], rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Render the `items` of `scene` with random lighting and materials.

        Returns:
            The (height, width, 3) uint8 RGB image, the (height, width) depth in meters, and the
            (height, width) instance map of each pixel's index in `items` plus one. Both maps are 0
            for the sky.
        """
        camera = scene.camera
        framebuffer = self._get_framebuffer((camera.width, camera.height))
        framebuffer.use()
        framebuffer.clear(0, 0, 0, 0)
        self._set_scene_uniforms(scene, rng)
        lighting = _Lighting(ambient=rng.uniform(0.4, 0.8), direct=rng.uniform(0.25, 0.75))
        material_seeds: dict[object, int] = {}
        for instance_id, item in enumerate(items, start=1):
            # All walls have one material, and so do the indoor instances of an asset.
            has_common_material = item.material == "wall" or (item.asset and not scene.is_outdoor)
            key = (item.asset, item.material) if has_common_material else item
            seed = material_seeds.setdefault(key, int(rng.integers(2**31)))
            for component in item.components or (item,):
                material_rng = np.random.default_rng(seed)
                self._draw_item(scene, component, lighting, instance_id, material_rng)
        shape = (camera.height, camera.width, -1)
        rgba = np.frombuffer(framebuffer.read(components=4), np.uint8).reshape(shape)
        image = rgba[..., :3].copy()
        maps = np.frombuffer(framebuffer.read(components=2, attachment=1, dtype="f4"), "f4")
        depth, instance_map = np.moveaxis(maps.reshape(shape), 2, 0)
        image[depth == 0] = np.array(SKY_RGB) + rng.uniform(-40, 10)
        image = textures.apply_camera_effects(image, rng)
        return image, depth, instance_map.round().astype(np.int32)

    def _set_scene_uniforms(self, scene: Scene, rng: np.random.Generator) -> None:
        camera = scene.camera
        half_size = np.array([camera.width, camera.height]) / 2
        focal_lengths = (camera.fx, camera.fy) / half_size
        principal_point = (camera.cx, camera.cy) / half_size - 1
        light_position = rng.uniform((-1.5, -2.3, -1.5), (1.5, -1.6, 1.5))
        if scene.is_outdoor:
            light_position *= 1000  # approximates a directional light
        self._set_uniforms(
            intrinsics=(*focal_lengths, *principal_point),
            light_position=tuple(scene.world_in_camera.apply(light_position)),
            ground=(*scene.world_in_camera.rotation[:, 1], camera.height_above_ground),
        )

    def _draw_item(
        self,
        scene: Scene,
        item: SceneItem,
        lighting: _Lighting,
        instance_id: int,
        rng: np.random.Generator,
    ) -> None:
        gloss = rng.uniform(0, 0.35) ** 2 * 3 if item.asset else 0.03
        self._set_uniforms(light=(lighting.ambient, lighting.direct, gloss, instance_id))
        self._set_box_uniforms(scene.transform_to_camera(item.box))
        if item.asset is None:
            self._draw_part(self._cube, self._sample_material(item.material, rng))
            return
        should_recolor = rng.random() < 0.6
        should_retexture = not scene.is_outdoor and rng.random() < 0.35
        for part in item.asset.parts:
            material = _Material(part.color, part.texture, 0.0)
            # Dark parts are tires, screens and windows, which stay dark.
            may_recolor = should_recolor and part.texture is None and part.color.max() > 0.25
            if item.color_name:
                material = _Material(np.array(textures.NAMED_COLORS[item.color_name]), None, 0.0)
            elif may_recolor and rng.random() < 0.7:
                material = _Material(textures.sample_color(rng), None, 0.0)
                if should_retexture:
                    material = self._sample_material("any", rng)
            self._draw_part(part, material._replace(color=material.color * rng.uniform(0.7, 1.1)))
        if scene.is_outdoor and item.category and item.category.placement != "hung":
            self._draw_shadow(scene, item.box, lighting.ambient, rng)

    def _draw_shadow(
        self, scene: Scene, box: Box3D, ambient: float, rng: np.random.Generator
    ) -> None:
        bottom_center = box.map_unit_points(np.array([[0, 0.5, 0]]))[0]
        shadow_box = Box3D(bottom_center, box.dimensions * (0.9, 0.001, 0.9), box.rotation)
        self._set_uniforms(light=(ambient, 0, 0, 0))
        self._set_box_uniforms(scene.transform_to_camera(shadow_box))
        self._draw_part(self._cube, _Material(np.full(3, rng.uniform(0.05, 0.4)), None, 1.0))

    def _sample_material(self, name: str, rng: np.random.Generator) -> _Material:
        def sample_texture(candidates: list[Array]) -> Array:
            return candidates[rng.integers(len(candidates))]

        patterns = self._patterns
        grain = sample_texture(patterns["grain"])
        tiles = sample_texture(patterns["tiles"])
        pale_color = 0.55 + 0.45 * textures.sample_color(rng)
        if name == "paint":
            return _Material(np.ones(3), None, 1.0)
        if name == "asphalt":
            return _Material(pale_color * rng.uniform(0.3, 0.7), grain, rng.uniform(1, 5))
        if name == "facade":
            return _Material(pale_color, sample_texture(patterns["facade"]), rng.uniform(2.6, 3.6))
        if name == "print":
            candidates = self._library.textures + patterns["books"] + patterns["facade"]
            return _Material(pale_color, sample_texture(candidates), rng.uniform(0.06, 0.4))
        if name == "books":
            return _Material(np.ones(3), sample_texture(patterns["books"]), rng.uniform(0.8, 1.1))
        if name == "wall" and rng.random() < 0.88:
            texture = tiles if rng.random() < 0.12 else grain
            return _Material(pale_color, texture, rng.uniform(1, 3))
        if name == "floor" and rng.random() < 0.6:
            color = textures.sample_color(rng)
            texture = tiles if rng.random() < 0.5 else grain
            return _Material(color, texture, rng.uniform(0.6, 1.6))
        return _Material(pale_color, sample_texture(self._library.textures), rng.uniform(0.3, 1.4))

    def _draw_part(self, part: MeshPart, material: _Material) -> None:
        pixels = WHITE_TEXTURE if material.texture is None else material.texture
        if id(pixels) not in self._texture_cache:
            texture = self._gl.texture((pixels.shape[1], pixels.shape[0]), 4, pixels.tobytes())
            texture.build_mipmaps()
            texture.filter = (moderngl.LINEAR_MIPMAP_NEAREST, moderngl.LINEAR)
            self._texture_cache[id(pixels)] = texture
        self._texture_cache[id(pixels)].use()
        self._set_uniforms(color=tuple(material.color), tile_size=material.tile_size_m)
        self._get_vertex_array(part).render()

    def _set_box_uniforms(self, box: Box3D) -> None:
        self._set_uniforms(
            rotation=tuple(box.rotation.T.flat),
            extents=tuple(box.extents),
            center=tuple(box.center),
        )

    def _set_uniforms(self, **uniforms: object) -> None:
        for name, value in uniforms.items():
            self._program[name] = value

    def _create_vertex_array(self, part: MeshPart) -> moderngl.VertexArray:
        vertex_buffer = self._gl.buffer(part.vertices.astype("f4").tobytes())
        index_buffer = self._gl.buffer(part.faces.astype("i4").tobytes())
        layout = [(vertex_buffer, "3f 3f 2f", "position", "normal", "uv")]
        return self._gl.vertex_array(self._program, layout, index_buffer)

    def _create_framebuffer(self, size: tuple[int, int]) -> moderngl.Framebuffer:
        attachments = [self._gl.renderbuffer(size), self._gl.renderbuffer(size, 2, dtype="f4")]
        return self._gl.framebuffer(attachments, self._gl.depth_renderbuffer(size))
