"""Resizing, cropping and patch embedding for vision transformers, at any aspect ratio."""

from collections.abc import Sequence
from math import isqrt

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.utils.arrays import Array

PADDING_RGB = (120, 116, 108)
PYRAMID_LEVEL_BIAS = 1.3  # a crop may upsample its pyramid level by up to this factor


def resize_to_patch_grid(image: Array, patch_count: int, patch_size: int) -> Array:
    """Resize `image` to about `patch_count` patches of `patch_size` pixels, at its aspect ratio."""
    height, width = image.shape[:2]
    scale = (patch_count / (width * height)) ** 0.5
    new_width = patch_size * max(2, round(width * scale))
    new_height = patch_size * max(2, round(height * scale))
    interpolation = cv2.INTER_AREA if new_width < width else cv2.INTER_LINEAR
    return cv2.resize(image, (new_width, new_height), interpolation=interpolation)


def get_patch_boxes(image: Array, grid_shape: Sequence[int]) -> Array:
    """Return the (rows, columns, 4) pixel boxes that divide `image` into `grid_shape` cells."""
    indices = np.indices(grid_shape)[::-1].transpose(1, 2, 0)
    cell_size = np.divide(image.shape[:2], grid_shape)[::-1]
    return np.concatenate([indices * cell_size, (indices + 1) * cell_size], axis=-1)


def crop_boxes(
    image: Array, boxes: Array, crop_size: int, margin: float, min_aspect: float
) -> list[Array]:
    """Crop each box, and stretch it to a square.

    Args:
        image: (height, width, 3) uint8 RGB.
        boxes: (n, 4) pixels. Parts outside the image are padded.
        crop_size: The side of each crop, in pixels.
        margin: The factor by which each box is enlarged first.
        min_aspect: The short side is then extended to at least this fraction of the long side.
    """
    sizes = get_box_sizes(boxes) * margin
    sizes = np.maximum(sizes, min_aspect * sizes[:, ::-1])
    pyramid = [image]
    crops = []
    for size, corner in zip(sizes, get_box_centers(boxes) - sizes / 2, strict=True):
        # Sampling a large box from a downscaled level avoids aliasing.
        level = int(np.log2(max(PYRAMID_LEVEL_BIAS * size.min() / crop_size, 1)))
        while len(pyramid) <= level:
            pyramid.append(cv2.pyrDown(pyramid[-1]))
        step = size / crop_size
        crop_to_source = np.column_stack([np.diag(step), corner + step / 2 - 0.5]) / 2**level
        crop = cv2.warpAffine(
            pyramid[level],
            crop_to_source,
            (crop_size, crop_size),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=PADDING_RGB,
        )
        crops.append(crop)
    return crops


def _create_resize_matrix(old_length: int, new_length: int, device: torch.device) -> Tensor:
    """Return the (new_length, old_length) matrix of bicubic resizing along one axis."""
    identity = torch.eye(old_length, device=device)[None, None]
    return functional.interpolate(identity, (new_length, old_length), mode="bicubic")[0, 0]


def embed_patches(pixels: Tensor, projection: nn.Module, positions: Tensor) -> Tensor:
    """Return the (n, patches, width) patch embeddings, with position embeddings added.

    Args:
        pixels: (n, 3, image height, image width), normalized.
        projection: The convolution from pixels to patches.
        positions: (side², width) position embeddings, which are resized to the patch grid.
    """
    patches = projection(pixels.to(positions.dtype))
    side = isqrt(len(positions))
    # ONNX Runtime's Resize is slow on hundreds of channels, so two matrix products replace it.
    resize_y = _create_resize_matrix(side, patches.shape[2], positions.device)
    resize_x = _create_resize_matrix(side, patches.shape[3], positions.device)
    rows = resize_y @ positions.float().reshape(side, -1)
    grid = resize_x @ rows.reshape(-1, side, positions.shape[1])
    return patches.flatten(2).transpose(1, 2) + grid.flatten(0, 1).to(patches.dtype)
