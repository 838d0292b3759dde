"""The `compact` format: a box as 13 numbers, one token each.

The center is relative to the 2D box and the focal length, and the rotation to the viewing ray, so
an object's 3D numbers do not depend on the camera's intrinsics.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.boxes_3d import Box3D
from la3d.geometry.camera import Camera
from la3d.geometry.rotations import compute_heading, rotation_about_axis, rotation_to_ray
from la3d.sequence.formats.base import (
    BOX_GRID_SIZE,
    BoxEstimate,
    Delimiter,
    GrammarRule,
    NumberField,
    Tokens,
)
from la3d.sequence.layout import BOX_2D, CENTER, DEPTH, DIMENSIONS, ROTATION, YAW, Layout
from la3d.utils.arrays import Array

# The vocabulary: one token for each proposal, four control tokens, then the bins of each slot.
MAX_PROPOSALS = 8
BOX = MAX_PROPOSALS
CLICK = MAX_PROPOSALS + 1
END = MAX_PROPOSALS + 2
NO_OBJECT = MAX_PROPOSALS + 3
DELIMITER_TOKENS = {Delimiter.FIRST: BOX, Delimiter.NEXT: BOX, Delimiter.END: END}

# For numbers without a predicted distribution. Each model adds its own variance in depth.
UNCALIBRATED_VARIANCES = np.array([0, 0, 0, 0, 1.5, 1.5, 0.05, 0.3, 0.3, 0.3, 1.5, 0.5, 0.5]) ** 2
OFFSET_KNEE = 0.05  # fraction of the 2D diagonal; center offsets are linear below it, log above
PEAK_RADIUS_BINS = 4
FULL_IMAGE_BOX = (0, 0, 1, 1)  # in fractions of the image size


@dataclass(frozen=True)
class Slot:
    """One number's range from `low` to `high`, divided into one equal bin for each token."""

    name: str
    low: float
    high: float
    tokens: range
    is_circular: bool

    @property
    def step(self) -> float:
        """The width of a bin."""
        return (self.high - self.low) / len(self.tokens)

    @cached_property
    def values(self) -> Array:
        """The centers of the bins."""
        return self.low + self.step * (np.arange(len(self.tokens)) + 0.5)

    def encode_value(self, value: float) -> int:
        """Return the token of `value`, which is wrapped if circular and otherwise clamped."""
        index = int((value - self.low) // self.step)
        bin_count = len(self.tokens)
        if self.is_circular:
            return self.tokens[index % bin_count]
        return self.tokens[min(max(index, 0), bin_count - 1)]

    def decode_token(self, token: int, allowed: range, probabilities: Array) -> tuple[float, float]:
        """Return the mean of the peak around `token`, and the distribution's variance about it.

        `probabilities` is aligned with `allowed`.
        """
        offsets = np.arange(allowed.start - token, allowed.stop - token)
        if self.is_circular:
            half_period = len(self.tokens) // 2
            offsets = (offsets + half_period) % len(self.tokens) - half_period
        peak = probabilities * (np.abs(offsets) <= PEAK_RADIUS_BINS)
        mean_offset = peak @ offsets / peak.sum()
        variance = probabilities @ (offsets - mean_offset) ** 2 + 1 / 12  # plus that within a bin
        value = self.values[token - self.tokens.start] + mean_offset * self.step
        return float(value), float(variance * self.step**2)


def _create_slots(*specifications: tuple[str, float, float, int]) -> tuple[Slot, ...]:
    slots = []
    first_token = NO_OBJECT + 1
    for name, low, high, bin_count in specifications:
        tokens = range(first_token, first_token + bin_count)
        slots.append(Slot(name, low, high, tokens, is_circular=name in ("yaw", "roll")))
        first_token = tokens.stop
    return tuple(slots)


SLOTS = _create_slots(
    *((name, 0, 1, BOX_GRID_SIZE) for name in ("x1", "y1", "x2", "y2")),
    *((name, -5, 5, 128) for name in ("u", "v")),
    ("depth", -5, 4.5, 384),
    *((name, -5.5, 4, 320) for name in ("width", "height", "length")),
    ("yaw", -np.pi, np.pi, 120),
    ("pitch", -np.pi / 2, np.pi / 2, 120),
    ("roll", -np.pi, np.pi, 240),
)
VOCABULARY_SIZE = SLOTS[-1].tokens.stop


def get_image_scale(camera: Camera) -> Array:
    """Return (width, height, width, height), which divides a 2D box into image fractions."""
    return np.array([camera.width, camera.height] * 2)


def compute_apparent_size(boxes_2d: Array, camera: Camera) -> Array:
    """Return the diagonals of (..., 4) `boxes_2d` in pixels, divided by the focal length."""
    return np.asarray(np.linalg.norm(get_box_sizes(boxes_2d) / (camera.fx, camera.fy), axis=-1))


def to_numbers(box_2d: Array, box: Box3D, camera: Camera) -> Array:
    """Return the (13,) numbers of a `box` whose center is in front of a pinhole `camera`."""
    apparent_size = compute_apparent_size(box_2d, camera)
    depth = box.center[2]
    ray = camera.unproject_pixels(get_box_centers(box_2d)[None])[0]
    offset = (box.center / depth - ray)[:2] / apparent_size
    allocentric = rotation_to_ray(box.center).T @ box.rotation  # Rz(roll) Rx(pitch) Ry(yaw)
    pitch = np.arctan2(allocentric[2, 1], np.hypot(allocentric[0, 1], allocentric[1, 1]))
    roll = np.arctan2(-allocentric[0, 1], allocentric[1, 1])
    # Yaw is the residual of roll and pitch, so that it stays correct in a top-down view.
    residual = (rotation_about_axis(2, roll) @ rotation_about_axis(0, pitch)).T @ allocentric
    yaw = np.arctan2(residual[0, 2], residual[0, 0])
    return np.concatenate(
        [
            box_2d / get_image_scale(camera),
            np.arcsinh(offset / OFFSET_KNEE),
            np.log([depth * apparent_size, *box.dimensions]),
            [yaw, pitch, roll],
        ]
    )


def from_numbers(numbers: Array, camera: Camera) -> tuple[Array, Box3D]:
    """Invert `to_numbers`: return the 2D box in pixels and the 3D box of (13,) `numbers`."""
    box_2d = numbers[BOX_2D] * get_image_scale(camera)
    apparent_size = compute_apparent_size(box_2d, camera)
    ray = camera.unproject_pixels(get_box_centers(box_2d)[None])[0]
    ray[:2] += apparent_size * OFFSET_KNEE * np.sinh(numbers[CENTER][:2])
    yaw, pitch, roll = numbers[ROTATION]
    allocentric = (
        rotation_about_axis(2, roll) @ rotation_about_axis(0, pitch) @ rotation_about_axis(1, yaw)
    )
    center = ray * np.exp(numbers[DEPTH]) / apparent_size
    return box_2d, Box3D(center, np.exp(numbers[DIMENSIONS]), rotation_to_ray(ray) @ allocentric)


def compute_covariance(numbers: Array, variances: Array, camera: Camera) -> Array:
    """Propagate the (13,) `variances` of `numbers` to a `BoxEstimate`'s (6, 6) covariance."""
    box_2d, box = from_numbers(numbers, camera)
    lateral_scale = box.center[2] * compute_apparent_size(box_2d, camera) * OFFSET_KNEE
    center_jacobian = np.diag([*(lateral_scale * np.cosh(numbers[CENTER][:2])), 0])
    center_jacobian[:, 2] = box.center
    ray_rotation = rotation_to_ray(box.center)
    pitch_axis = ray_rotation @ rotation_about_axis(2, numbers[ROTATION][2])[:, 0]
    yaw_axis = box.rotation[:, 1]
    # The exact roll axis is the ray, which makes the Jacobian singular in a top-down view.
    rotation_jacobian = np.stack([yaw_axis, pitch_axis, np.cross(pitch_axis, yaw_axis)], axis=1)
    covariance = np.zeros((6, 6))
    covariance[:3, :3] = center_jacobian * variances[CENTER] @ center_jacobian.T
    covariance[3:, 3:] = rotation_jacobian * variances[ROTATION] @ rotation_jacobian.T
    return covariance


def create_uncalibrated_estimate(box_2d: Array, box: Box3D, camera: Camera) -> BoxEstimate:
    """Return an estimate of `box` whose covariance follows from UNCALIBRATED_VARIANCES."""
    numbers = to_numbers(box_2d, box, camera)
    return BoxEstimate(box_2d, box, compute_covariance(numbers, UNCALIBRATED_VARIANCES, camera))


def get_box_2d(numbers: Array, box: Box3D, camera: Camera) -> Array:
    """Return the decoded 2D box in pixels, or else the projection of `box`, at least 1 px wide."""
    if not np.isnan(numbers[BOX_2D]).any():
        return numbers[BOX_2D] * get_image_scale(camera)
    projected = camera.clip_boxes(camera.project_box(box))
    top_left = np.minimum(projected[:2], (camera.width - 1, camera.height - 1))
    return np.concatenate([top_left, np.maximum(projected[2:], top_left + 1)])


def _compute_azimuth(center: Array) -> float:
    return float(np.arctan2(center[0], center[2]))


@dataclass(frozen=True)
class CompactFormat:
    """A `SequenceFormat`. Without a 2D anchor, the 3D numbers are relative to the full image."""

    layout: Layout = field(default_factory=Layout)
    first_token: int = 0
    """The offset of this format's tokens in the model's vocabulary."""

    def get_delimiter_tokens(self, delimiter: Delimiter) -> Sequence[Tokens]:
        return [(self.first_token + DELIMITER_TOKENS.get(delimiter, NO_OBJECT),)]

    def tokenize_click(self, point: Array) -> Tokens:
        tokens = [CLICK, SLOTS[0].encode_value(point[0]), SLOTS[1].encode_value(point[1])]
        return [self.first_token + token for token in tokens]

    def tokenize_number(self, field: NumberField, value: float) -> Tokens:
        return (self.first_token + SLOTS[field.field_index].encode_value(value),)

    def get_token_ranges(self, field_indices: list[int]) -> list[range]:
        offset = self.first_token
        token_ranges = (SLOTS[index].tokens for index in field_indices)
        return [range(offset + tokens.start, offset + tokens.stop) for tokens in token_ranges]

    def decode_number(
        self, field: NumberField, grid_range: range | None
    ) -> GrammarRule[tuple[float, float]]:
        slot = SLOTS[field.field_index]
        bins = slice(None) if grid_range is None else slice(grid_range.start, grid_range.stop)
        token, probabilities = yield self.get_token_ranges([field.field_index])[0][bins]
        return slot.decode_token(token - self.first_token, slot.tokens[bins], probabilities)

    def encode_box(self, box_2d: Array, box: Box3D, camera: Camera, is_anchored: bool) -> Array:
        image_scale = get_image_scale(camera)
        numbers = to_numbers(box_2d if is_anchored else image_scale * FULL_IMAGE_BOX, box, camera)
        numbers[BOX_2D] = box_2d / image_scale
        if self.layout.is_yaw_only:
            numbers[YAW] = compute_heading(box.rotation) - _compute_azimuth(box.center)
        return numbers

    def decode_box(
        self, numbers: Array, variances: Array, camera: Camera, is_anchored: bool
    ) -> BoxEstimate:
        filled_numbers = np.nan_to_num(numbers)
        variances = np.where(np.isnan(numbers), UNCALIBRATED_VARIANCES, variances)
        if not is_anchored:
            filled_numbers[BOX_2D] = FULL_IMAGE_BOX
        _, box = from_numbers(filled_numbers, camera)
        if self.layout.is_yaw_only:
            rotation = rotation_about_axis(1, filled_numbers[YAW] + _compute_azimuth(box.center))
            box = Box3D(box.center, box.dimensions, rotation)
        box_2d = get_box_2d(numbers, box, camera)
        return BoxEstimate(box_2d, box, compute_covariance(filled_numbers, variances, camera))
