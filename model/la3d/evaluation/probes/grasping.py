"""Measures the center error of small objects in a manipulator's workspace, with depth."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from la3d.core.query import BoxPrompt, Query
from la3d.data.annotations import AnnotatedImage
from la3d.detector import Detector
from la3d.evaluation.matching import is_counted
from la3d.geometry.boxes_3d import Box3D
from la3d.io.images import read_aligned_depth, read_image

MAX_OBJECT_SIZE_M = 0.3
MIN_RANGE_M = 0.3
MAX_RANGE_M = 1.5
DEPTH_NOISE_RELATIVE_STD = 0.01
DEPTH_DROPOUT_PROBABILITY = 0.2


def _is_graspable(box: Box3D) -> bool:
    is_in_range = MIN_RANGE_M <= np.linalg.norm(box.center) <= MAX_RANGE_M
    return bool(is_in_range and box.dimensions.max() <= MAX_OBJECT_SIZE_M)


def measure_grasping(
    detector: Detector,
    images: Iterable[AnnotatedImage],
    category_names: dict[int, str],
    add_noise: bool,
) -> dict[str, float]:
    """Return the object count and the median center error, for box prompts without gravity.

    Args:
        detector: The model to measure.
        images: Those without a depth image are skipped.
        category_names: By category id.
        add_noise: Whether to add noise and dropout to the depth images.
    """
    errors_m = []
    rng = np.random.default_rng(0)
    for image in images:
        targets = [
            (BoxPrompt(tuple(box), category_names[label.category_id]), label.box.center)
            for label in image.labels
            if label.box and is_counted(label, image) and _is_graspable(label.box)
            if (box := label.get_box_2d("tight", "trunc")) is not None
        ]
        if not (targets and image.path and image.depth_path):
            continue
        depth = read_aligned_depth(image.depth_path, image.path)
        if add_noise:
            depth = depth * rng.normal(1, DEPTH_NOISE_RELATIVE_STD, depth.shape)
            depth = depth * (rng.random(depth.shape) > DEPTH_DROPOUT_PROBABILITY)
        camera = replace(image.camera, gravity=None, height_above_ground=None)
        query = Query(boxes=[prompt for prompt, _ in targets])
        for detection in detector.detect(read_image(image.path), camera, query, depth=depth):
            _, ground_truth_center = targets[detection.prompt]
            errors_m.append(np.linalg.norm(detection.box.center - ground_truth_center))
    return {"objects": len(errors_m), "median center error, cm": 100 * float(np.median(errors_m))}
