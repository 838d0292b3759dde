"""Writes synthetic scenes as shards in Omni3D's format. Existing shards are not regenerated."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from la3d.core.categories import load_categories
from la3d.data.fields import Record
from la3d.data.readers import omni3d
from la3d.data.synthetic.annotation import annotate_scene, select_items_in_view
from la3d.data.synthetic.assets import AssetLibrary
from la3d.data.synthetic.layouts.close_ups import build_shelf_scene, build_tabletop_scene
from la3d.data.synthetic.layouts.rooms import build_room_scene
from la3d.data.synthetic.layouts.streets import build_street_scene, build_yard_scene
from la3d.data.synthetic.render import Renderer
from la3d.data.synthetic.scene import SceneBuilder
from la3d.utils.arrays import Array
from la3d.utils.filesystem import write_atomically
from la3d.utils.report import Report

LAYOUT_PROBABILITIES = {
    build_room_scene: 0.47,
    build_tabletop_scene: 0.15,
    build_shelf_scene: 0.04,
    build_street_scene: 0.29,
    build_yard_scene: 0.05,
}
NAMED_COLOR_PROBABILITY = 0.06
SCENES_PER_SHARD = 250
MAX_DEPTH_M = 65.0  # the range of 16-bit millimeters

# One instance for each worker process.
_get_library = cache(AssetLibrary)
_get_renderer = cache(Renderer)


def _write_image(path: Path, image: Array, encoder_options: list[int]) -> None:
    """`cv2.imwrite` would not raise on a full disk."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(path.suffix, image, encoder_options)[1].tobytes())


def _generate_scene(
    library: AssetLibrary, rng: np.random.Generator, image_stem: Path | None, colorful: bool
) -> tuple[Record, list[Record]]:
    """Return an image record and its annotations. Render only if there is an `image_stem`."""
    layout_index = rng.choice(len(LAYOUT_PROBABILITIES), p=list(LAYOUT_PROBABILITIES.values()))
    build_scene = list(LAYOUT_PROBABILITIES)[layout_index]
    use_named_colors = rng.random() < NAMED_COLOR_PROBABILITY or colorful
    scene = build_scene(SceneBuilder(library, rng, use_named_colors))
    items = select_items_in_view(scene)
    camera = scene.camera
    record: Record = {
        "width": camera.width,
        "height": camera.height,
        "K": camera.matrix.tolist(),
        "gravity": camera.gravity,
        "camera_height": camera.height_above_ground,
    }
    instance_map = None
    if image_stem:
        image, depth, instance_map = _get_renderer(library).render_scene(scene, items, rng)
        jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 95))]
        bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        _write_image(Path(f"{image_stem}.jpg"), bgr_image, jpeg_options)
        depth_mm = np.where(depth < MAX_DEPTH_M, depth * 1000, 0).astype(np.uint16)
        _write_image(Path(f"{image_stem}.png"), depth_mm, [])
        relative_stem = f"{image_stem.parent.name}/{image_stem.name}"
        record |= {"file_path": f"{relative_stem}.jpg", "depth_path": f"{relative_stem}.png"}
    return record, annotate_scene(scene, items, instance_map)


def _write_shard(
    path: Path,
    image_ids: range,
    asset_directory: Path,
    seed: int,
    render_images: bool,
    unseen: bool,
    colorful: bool,
) -> None:
    image_directory = path.with_suffix("")
    if render_images:
        image_directory.mkdir(parents=True, exist_ok=True)
    library = _get_library(asset_directory, unseen)
    category_ids = {name: index for index, name in enumerate(load_categories())}
    images = []
    annotations: list[Record] = []
    for image_id in image_ids:
        rng = np.random.default_rng([seed, render_images, image_id])
        image_stem = image_directory / str(image_id) if render_images else None
        record, labels = _generate_scene(library, rng, image_stem, colorful)
        images.append({"id": image_id, **record})
        for label in labels:
            category_id = category_ids[label["category_name"]]
            ids = {"id": len(annotations), "image_id": image_id, "category_id": category_id}
            annotations.append(ids | label)
    content = {
        "images": images,
        "categories": [{"id": index, "name": name} for name, index in category_ids.items()],
        "annotations": annotations,
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content), "utf-8")


def _limit_to_one_thread() -> None:
    os.environ["LP_NUM_THREADS"] = "0"
    cv2.setNumThreads(1)


def generate_scenes(
    output_directory: Path,
    count: int,
    *,
    assets: Path,
    seed: int,
    pixels: bool,
    unseen: bool = False,
    colorful: bool = False,
) -> list[Path]:
    """Generate scenes in worker processes, and return the shards' annotation files.

    Args:
        output_directory: Receives the shards and their images.
        count: The number of scenes.
        assets: The directory of the `.sh3f` libraries.
        seed: The random seed.
        pixels: Whether to render images. Otherwise only the annotations are written.
        unseen: Whether small objects use only assets that no training scene contains.
        colorful: Whether every object has one named color, which its annotation records.

    Raises:
        InputError: `assets` has no library.
    """
    prefix = "scenes" if pixels else "layouts"
    if unseen:
        prefix = "unseen"
    if colorful:
        prefix += "-colorful"
    shards = {}
    for start in range(0, count, SCENES_PER_SHARD):
        stop = min(start + SCENES_PER_SHARD, count)
        shards[output_directory / f"{prefix}-{seed}-{start:06}-{stop:06}.json"] = range(start, stop)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=_limit_to_one_thread) as executor:
        futures = [
            executor.submit(_write_shard, path, image_ids, assets, seed, pixels, unseen, colorful)
            for path, image_ids in shards.items()
            if not path.exists()
        ]
        try:
            for future in tqdm(futures, f"Generating {prefix}", unit="shard", disable=not futures):
                future.result()
        finally:
            executor.shutdown(cancel_futures=True)
    return list(shards)


def merge_shards(shard_paths: list[Path], output_path: Path) -> None:
    """Concatenate the annotation files of `generate_scenes` into `output_path`."""
    shards = (omni3d.read_omni3d(path, None, Report(strict=True)) for path in shard_paths)
    images = (image for shard in shards for image in shard.images)
    omni3d.write_omni3d(output_path, images, dict(enumerate(load_categories())))
