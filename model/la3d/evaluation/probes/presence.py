"""Measures detection rates for present and absent names, and click accuracy, on 2D labels."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from la3d.core.query import Query
from la3d.data.readers.coco import AnnotatedImage2D
from la3d.detector import Detector
from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.camera import Camera
from la3d.geometry.iou import compute_iou_2d
from la3d.io.images import read_image

# These are assumed to be absent, since COCO does not label them.
NON_COCO_NAMES = (
    "power drill", "pallet", "forklift", "traffic cone", "wheelbarrow", "fire extinguisher",
    "stapler", "hammer", "screwdriver", "guitar", "piano", "wheelchair", "washing machine",
    "vending machine", "treadmill", "lawn mower", "tent", "watering can", "toolbox", "ladder",
    "microscope", "sewing machine", "tractor", "violin", "pineapple", "lobster", "kangaroo",
    "telescope", "chainsaw", "padlock", "dumbbell", "trumpet", "typewriter", "snowman",
    "sextant", "astrolabe", "gargoyle", "hovercraft", "armadillo", "loom",
)  # fmt: skip
MIN_CLICK_TARGET_SIZE_PX = 32
CLICK_IOU_THRESHOLD = 0.5
FIELD_OF_VIEW_DEG = 60  # arbitrary, since only 2D boxes are scored


def measure_presence(detector: Detector, images: Iterable[AnnotatedImage2D]) -> dict[str, float]:
    """Return the percentages of names that get a detection, and of clicks that get their box."""
    outcomes: dict[str, list[bool]] = defaultdict(list)
    for image in images:
        pixels = read_image(image.path)
        camera = Camera.from_fov(FIELD_OF_VIEW_DEG, *image.size)
        name_groups = {
            "present": list(image.boxes),
            "absent": image.absent,
            "non-COCO": NON_COCO_NAMES,
        }
        for group, names in name_groups.items():
            detections = detector.detect(pixels, camera, Query(phrases=names)) if names else []
            detected_indices = {detection.prompt for detection in detections}
            is_detected = [index in detected_indices for index in range(len(names))]
            outcomes[f"{group} names detected, %"] += is_detected
        all_boxes = np.reshape([box for boxes in image.boxes.values() for box in boxes], (-1, 4))
        for box in all_boxes[get_box_sizes(all_boxes).min(axis=1) > MIN_CLICK_TARGET_SIZE_PX]:
            query = Query(clicks=[tuple(get_box_centers(box))])
            [detection] = detector.detect(pixels, camera, query)
            iou = compute_iou_2d(detection.box_2d[None], box[None])[0, 0]
            outcomes["clicks that select their box, %"].append(iou >= CLICK_IOU_THRESHOLD)
    return {name: 100 * float(np.mean(values)) for name, values in outcomes.items()}
