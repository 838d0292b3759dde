"""Computes the Omni3D annotations of a synthetic scene."""

import numpy as np
from scipy import ndimage

from la3d.data.curation.filters import MAX_TRUNCATION, MIN_VISIBILITY
from la3d.data.fields import Record
from la3d.data.synthetic.scene import Scene, SceneItem
from la3d.geometry.boxes_2d import get_bounding_box, get_box_areas, get_box_sizes
from la3d.geometry.boxes_3d import CORNER_SIGNS, NEAR_PLANE_M
from la3d.utils.arrays import Array

MIN_CENTER_DEPTH_M = 0.2
MIN_SHORT_SIDE_PX = 3
MIN_LONG_SIDE_PX = 10
MIN_FILL_FRACTION = 0.08  # of the visible 2D box, covered by the item's pixels


def select_items_in_view(scene: Scene) -> list[SceneItem]:
    """Cull the items outside the view frustum. Sort the others nearest first, to cut overdraw."""
    camera = scene.camera
    image_corners = np.array([[0, 0], [camera.width, camera.height]])
    (left, top, _), (right, bottom, _) = camera.unproject_pixels(image_corners)
    inward_normals = np.array(
        [[1, 0, -left], [-1, 0, right], [0, 1, -top], [0, -1, bottom], [0, 0, 1]]
    )
    world_corners = np.array([item.box.corners() for item in scene.items])
    corners = scene.world_in_camera.apply(world_corners)  # (items, 8, 3)
    is_in_view = (corners @ inward_normals.T > 0).any(axis=1).all(axis=1)
    order = corners[..., 2].max(axis=1).argsort()
    return [scene.items[index] for index in order if is_in_view[index]]


def _project_mesh(scene: Scene, item: SceneItem) -> Array:
    """Return the unclipped 2D box around the item's mesh, in pixels."""
    component_points = []
    for component in item.components or (item,):
        unit_points = component.asset.hull_points if component.asset else CORNER_SIGNS / 2
        box = scene.transform_to_camera(component.box)
        component_points.append(box.map_unit_points(unit_points))
    points = np.concatenate(component_points)
    points[:, 2] = points[:, 2].clip(min=NEAR_PLANE_M)
    return get_bounding_box(scene.camera.project(points))


def _annotate_item(scene: Scene, item: SceneItem, visible_box: Array | None) -> Record | None:
    """Return None for an item that is too near, small, truncated or occluded."""
    camera = scene.camera
    box = scene.transform_to_camera(item.box)
    if item.category is None or box.center[2] < MIN_CENTER_DEPTH_M:
        return None
    unclipped_box = _project_mesh(scene, item)
    tight_box = camera.clip_boxes(unclipped_box)
    tight_area = get_box_areas(tight_box)
    if visible_box is None:
        visible_box = tight_box
    size = get_box_sizes(visible_box)
    if size.min() < MIN_SHORT_SIDE_PX or size.max() < MIN_LONG_SIDE_PX or tight_area <= 0:
        return None
    truncation = 1 - tight_area / get_box_areas(unclipped_box)
    visibility = (get_box_areas(visible_box) / tight_area).clip(0, 1)
    if truncation > MAX_TRUNCATION or visibility < MIN_VISIBILITY:
        return None
    projected_box = camera.project_box(box)
    numeric_fields = {
        "center_cam": box.center,
        "dimensions": box.dimensions,
        "R_cam": box.rotation,
        "bbox2D_tight": tight_box,
        "bbox2D_visible": visible_box,
        "bbox2D_proj": projected_box,
        "bbox2D_trunc": camera.clip_boxes(projected_box),
        "truncation": truncation,
        "visibility": visibility,
    }
    record: Record = {"category_name": item.category.name}
    record |= {key: np.round(value, 5).tolist() for key, value in numeric_fields.items()}
    if item.color_name and not item.components:
        record["color"] = item.color_name
    return record


def annotate_scene(
    scene: Scene, items: list[SceneItem], instance_map: Array | None
) -> list[Record]:
    """Return the annotations of the `items` that have a category and are sufficiently visible.

    Args:
        scene: The scene that contains `items`.
        items: From `select_items_in_view`.
        instance_map: From `Renderer.render_scene`. None treats every item as unoccluded.
    """
    if instance_map is None:
        records = [_annotate_item(scene, item, None) for item in items if item.category]
    else:
        records = []
        pixel_counts = np.bincount(instance_map.ravel())[1:]
        regions = ndimage.find_objects(instance_map)
        for item, region, pixel_count in zip(items, regions, pixel_counts, strict=False):
            if region and item.category:
                rows, columns = region
                visible_box = np.array([columns.start, rows.start, columns.stop, rows.stop], float)
                if pixel_count > MIN_FILL_FRACTION * get_box_areas(visible_box):
                    records.append(_annotate_item(scene, item, visible_box))
    return [record for record in records if record]
