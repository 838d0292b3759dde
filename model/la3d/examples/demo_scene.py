"""The demo's image with ground-truth depth, its queries, and the report of their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from skimage.data import stereo_motorcycle

from la3d.core.detection import Detection, sort_by_range
from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.camera import Camera
from la3d.utils.arrays import Array
from la3d.visualization.drawing import write_figure
from la3d.visualization.tables import format_detection_table

DEMO_TEXT = "motorcycle, cardboard box"
DEMO_CLICK = (580.0, 215.0)

# Middlebury's calibration of the stereo pair, from scikit-image's docs.
FOCAL_LENGTH_PX = 994.978
PRINCIPAL_POINT_PX = (311.193, 254.877)
BASELINE_M = 0.193001
DISPARITY_OFFSET_PX = 31.086


@dataclass(frozen=True, eq=False)
class DemoScene:
    """A calibrated RGB image."""

    image: Array
    camera: Camera
    ground_truth_depth: Array
    """(height, width) meters, NaN where unknown. The demo does not pass it to the model."""

    def get_surface_depth(self, box: Array) -> float:
        """Return the median ground-truth depth in meters over the central third of a 2D box."""
        corners = get_box_centers(box) + np.outer((-1, 1), get_box_sizes(box) / 6)
        (x1, y1), (x2, y2) = corners.astype(int)
        return float(np.nanmedian(self.ground_truth_depth[y1 : y2 + 1, x1 : x2 + 1]))


def load_demo_scene() -> DemoScene:
    """Load the left image of Middlebury's motorcycle pair, which scikit-image packages."""
    image, _, disparity = stereo_motorcycle()
    height, width = disparity.shape
    cx, cy = PRINCIPAL_POINT_PX
    camera = Camera(
        fx=FOCAL_LENGTH_PX, fy=FOCAL_LENGTH_PX, cx=cx, cy=cy, width=width, height=height
    )
    disparity = np.where(np.isfinite(disparity), disparity, np.nan)
    depth = FOCAL_LENGTH_PX * BASELINE_M / (disparity + DISPARITY_OFFSET_PX)
    return DemoScene(image, camera, depth)


def report_results(
    scene: DemoScene,
    text_detections: Sequence[Detection],
    click_detections: Sequence[Detection],
    figure_path: Path,
) -> None:
    """Print the detections for DEMO_TEXT and DEMO_CLICK, and draw them to `figure_path`."""
    for title, detections in (
        (f'Text "{DEMO_TEXT}"', text_detections),
        (f"Click at {DEMO_CLICK}", click_detections),
    ):
        depths = [f"{scene.get_surface_depth(detection.box_2d):.2f}" for detection in detections]
        print(f"\n{title}\n{format_detection_table(detections, {'ground-truth z (m)': depths})}")
    all_detections = sort_by_range([*text_detections, *click_detections])
    write_figure(figure_path, scene.image, scene.camera, all_detections)
    print("\nz is at the box's center. The ground truth is at the visible surface, so it is less.")
    print(f"Wrote {figure_path}")
