"""Solves for the translation at which a 3D box of known size fills a 2D box."""

import numpy as np
from scipy.optimize import least_squares

from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import rotation_to_ray
from la3d.utils.arrays import Array

BORDER_FRACTION = 0.005  # of the image; a 2D box edge within it of the border is truncated
PRIOR_WEIGHT = 0.01  # small, so that it decides only what truncated edges leave unconstrained
OUTWARD_SIGNS = np.array([-1, -1, 1, 1])


def fit_translation_to_box_2d(box: Box3D, box_2d: Array, camera: Camera) -> Box3D:
    """Move `box` until it projects onto the (4,) pixels `box_2d`.

    Its size, and its rotation relative to the viewing ray, are preserved.
    """
    allocentric_rotation = rotation_to_ray(box.center).T @ box.rotation
    fractions = box_2d / ([camera.width, camera.height] * 2)
    is_truncated = OUTWARD_SIGNS * (fractions - 0.5) > 0.5 - BORDER_FRACTION
    diagonal = np.linalg.norm(get_box_sizes(box_2d))
    # The parameters are the offset from the 2D box's center, in diagonals, and the log depth.
    prior = np.array([0, 0, np.log(box.center[2])])

    def create_box(parameters: Array) -> Box3D:
        pixel = get_box_centers(box_2d) + diagonal * parameters[:2]
        ray = camera.unproject_pixels(pixel[None])[0]
        rotation = rotation_to_ray(ray) @ allocentric_rotation
        return Box3D(ray * np.exp(parameters[2]), box.dimensions, rotation)

    def compute_residuals(parameters: Array) -> Array:
        excess = OUTWARD_SIGNS * (camera.project_box(create_box(parameters)) - box_2d) / diagonal
        edge_residuals = np.where(is_truncated, excess.clip(max=0), excess)
        return np.append(edge_residuals, PRIOR_WEIGHT * (parameters - prior))

    log_depth = np.log(np.linalg.norm(box.dimensions) * (camera.fx / diagonal + 0.5))
    bounds = np.array([(-3, -3, log_depth - 4), (3, 3, log_depth + 4)])
    solution = least_squares(compute_residuals, (0, 0, log_depth), bounds=bounds, max_nfev=40)
    return create_box(solution.x)
