"""Turns a decoded object into a Detection: gravity alignment, depth fusion and the score."""

from dataclasses import replace

import numpy as np

from la3d.core.detection import Detection
from la3d.core.frame import Frame
from la3d.core.query import Query
from la3d.models.base import Model, Prompt
from la3d.postprocessing.depth_fusion import fit_depth_scale
from la3d.sequence.formats.base import BoxEstimate
from la3d.sequence.grammar import DecodedObject


def _compute_overlap_score(estimate: BoxEstimate) -> float:
    """Near 1 while the range error is small compared with the box's extent along the ray."""
    box = estimate.box
    ray = box.center / np.linalg.norm(box.center)
    thickness = np.abs(ray @ box.rotation) @ box.extents
    range_std = np.sqrt(ray @ estimate.covariance[:3, :3] @ ray)
    return float(thickness / (thickness + range_std))


def _check_estimate(estimate: BoxEstimate) -> None:
    """The last check before a robot acts on a box."""
    box = estimate.box
    arrays = estimate.box_2d, estimate.covariance, box.corners()
    is_finite = all(np.isfinite(array).all() for array in arrays)
    if not (is_finite and box.center[2] > 0 and box.dimensions.min() > 0):
        raise FloatingPointError(f"the model decoded an impossible box: {box}")


def create_detection(
    model: Model, decoded: DecodedObject, prompt: Prompt, frame: Frame, query: Query
) -> Detection:
    """Convert `decoded`, an object of the sequence that `prompt` started for `query` on `frame`.

    Raises:
        FloatingPointError: The box is not finite, has no volume, or is behind the camera.
    """
    target = prompt.targets[decoded.source_index or 0]
    camera = frame.camera
    is_anchored = prompt.constraints.has_2d_anchor(model.format.layout)
    estimate = model.format.decode_box(decoded.numbers, decoded.variances, camera, is_anchored)
    if camera.gravity:
        estimate = replace(estimate, box=estimate.box.align_to_gravity(np.array(camera.gravity)))

    variance = model.compute_log_depth_variance(estimate)
    scale_fit = None
    if frame.depth is not None and target.accepts_depth:
        prior_variance = estimate.log_depth_variance if model.is_depth_conditioned else variance
        scale_fit = fit_depth_scale(
            estimate.box, estimate.box_2d, prior_variance, camera, frame.depth
        )
    if scale_fit is None:
        # The decoder's own variance is too small to plan on, but it ranks boxes better.
        overlap_score = _compute_overlap_score(estimate)
        estimate = estimate.rescale(0, variance)
    else:
        estimate = estimate.rescale(*scale_fit)
        overlap_score = _compute_overlap_score(estimate)
    _check_estimate(estimate)

    box_index = target.prompt_index - len(query.phrases) - len(query.clicks)
    box_prompt = query.boxes[box_index] if box_index >= 0 else None
    score = target.confidence * decoded.probability * overlap_score
    return Detection(
        label=target.label,
        score=score * box_prompt.score if box_prompt else score,
        box_2d=frame.distort_box(estimate.box_2d),
        box=estimate.box,
        covariance=estimate.covariance,
        measured=scale_fit is not None,
        prompt=target.prompt_index,
        id=box_prompt.id if box_prompt else "",
    )
