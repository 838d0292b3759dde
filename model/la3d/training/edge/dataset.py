"""The decoder's training batches, each a pure function of its index so that a run can resume."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import Tensor
from torch.utils.data import Dataset

from la3d.errors import InputError
from la3d.models.edge.encoders import dinov2
from la3d.models.edge.lifting.geometry_features import BoxGeometry, compute_geometry_features
from la3d.models.edge.lifting.size_prior import LOG_SIZES
from la3d.sequence.formats.compact import MAX_PROPOSALS
from la3d.sequence.layout import DEPTH, DIMENSIONS, YAW
from la3d.sequence.teacher_forcing import order_objects
from la3d.training.edge.name_augmentation import NameSampler
from la3d.training.recipe import EdgeRecipe
from la3d.utils.arrays import Array

GRAVITY_PROBABILITY = 0.3  # that an image has this optional input
CAMERA_HEIGHT_PROBABILITY = 0.55
DEPTH_PROBABILITY = 0.28
RESCALE_PROBABILITY = 0.25  # that a scene with depth is rescaled, contradicting its size priors
FALSE_POSITIVE_PROBABILITY = 0.1  # that a detected box is not of its named category
LOG_SCALE_STD = 0.4  # of a rescaled scene, and of a false positive
GRAVITY_NOISE_STD = 0.008
LOG_HEIGHT_NOISE_STD = 0.02
MAX_LOG_DEPTH_NOISE_STD = 0.03
LOG_DEPTH_BIAS_STD = 0.004
DEPTH_SENSOR_RANGES_M = (6, 10, 65, 65)
NAME_EMBEDDING_NOISE_STD = 0.01
MIN_STEP_COUNT = 30
METRIC_FIELDS = slice(DEPTH, DIMENSIONS.stop)  # the logs of lengths, which rescaling shifts


class _FeatureTable:
    """The concatenated rows of feature files, one for each object."""

    def __init__(self, paths: list[Path]) -> None:
        files = list(filter(None, map(load_file, paths)))
        keys = list(files[0]) if files else []
        self._arrays = {key: np.concatenate([file.pop(key) for file in files]) for key in keys}
        self.object_counts: Array = self._arrays.pop("count", np.zeros(0, int))  # for each image
        self._first_rows = self.object_counts.cumsum() - self.object_counts

    def sample_rows(
        self, image_count: int, object_count: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Sample `object_count` distinct objects from each of `image_count` images."""
        image_indices = rng.choice(np.flatnonzero(self.object_counts >= object_count), image_count)
        is_absent = np.arange(MAX_PROPOSALS) >= self.object_counts[image_indices, None]
        object_indices = (rng.random(is_absent.shape) + is_absent).argsort()[:, :object_count]
        row_indices = (self._first_rows[image_indices, None] + object_indices).ravel()
        zero_regions = np.zeros((len(row_indices), *dinov2.REGION_FEATURE_SHAPE), np.float16)
        rows = {key: array[row_indices] for key, array in self._arrays.items()}
        return {"regions": zero_regions} | rows  # a scene without pixels has no regions


def _simulate_sensors(
    ground_truth: BoxGeometry, object_count: int, rng: np.random.Generator
) -> tuple[BoxGeometry, Array]:
    """Drop and perturb the optional inputs of images with `object_count` rows each.

    Returns:
        The measured geometry, and each row's log of the factor by which its scene was rescaled.
    """
    image_count = len(ground_truth.edges) // object_count

    def repeat_per_object(values: Array) -> Array:
        return values.repeat(object_count, axis=0)

    def sample_mask(probability: float) -> Array:
        return repeat_per_object(rng.random(image_count) < probability)

    def sample_normal(std: float, *shape: int) -> Array:
        return repeat_per_object(rng.normal(0, std, (image_count, *shape)))

    has_gravity = sample_mask(GRAVITY_PROBABILITY) & ground_truth.gravity.any(axis=1)
    has_depth = sample_mask(DEPTH_PROBABILITY) & ground_truth.depth.any(axis=(1, 2))
    log_scale = has_depth * sample_mask(RESCALE_PROBABILITY) * sample_normal(LOG_SCALE_STD)
    height = ground_truth.camera_height * np.exp(log_scale + sample_normal(LOG_HEIGHT_NOISE_STD))

    noise_std = repeat_per_object(MAX_LOG_DEPTH_NOISE_STD * rng.random(image_count) ** 2)
    bias = sample_normal(LOG_DEPTH_BIAS_STD)
    hole_fraction = repeat_per_object(rng.uniform(-0.5, 0.5, image_count))  # none if negative
    max_range = repeat_per_object(rng.choice(DEPTH_SENSOR_RANGES_M, image_count).astype(float))
    noise = rng.standard_normal(ground_truth.depth.shape, np.float32)
    log_errors = noise_std[:, None, None] * noise + bias[:, None, None]
    is_valid = has_depth[:, None, None] & (rng.random(noise.shape) > hole_fraction[:, None, None])
    is_valid &= ground_truth.depth < max_range[:, None, None]

    measured = replace(
        ground_truth,
        gravity=has_gravity[:, None] * (ground_truth.gravity + sample_normal(GRAVITY_NOISE_STD, 3)),
        camera_height=sample_mask(CAMERA_HEIGHT_PROBABILITY) * height,
        depth=is_valid * ground_truth.depth * np.exp(log_errors + log_scale[:, None, None]),
    )
    return measured, log_scale


def _sample_symmetric_yaws(symmetries: Array, rng: np.random.Generator) -> Array:
    """Sample yaw offsets that preserve appearance, so that the model learns the ambiguity."""
    half_rotations = np.pi * rng.integers(2, size=len(symmetries))
    any_rotations = rng.uniform(0, 2 * np.pi, len(symmetries))
    return np.select([symmetries == "half", symmetries == "round"], [half_rotations, any_rotations])


class EdgeBatches(Dataset[dict[str, Tensor]]):
    """The arguments of `EdgeLoss`. A batch's images have equally many objects, so no padding.

    Args:
        scene_paths: The feature files of rendered scenes.
        layout_paths: The feature files of scenes without pixels.
        label_paths: The feature files of the user's labels.
        name_sampler: Names the objects.
        recipe: Gives the seed, the mixture and the number of steps.

    Raises:
        InputError: The recipe has `data.labels`, but `label_paths` have no object.
    """

    def __init__(
        self,
        scene_paths: list[Path],
        layout_paths: list[Path],
        label_paths: list[Path],
        name_sampler: NameSampler,
        recipe: EdgeRecipe,
    ) -> None:
        self._scenes = _FeatureTable(scene_paths)
        self._layouts = _FeatureTable(layout_paths)
        self._labels = _FeatureTable(label_paths)
        if recipe.data.labels and not len(self._labels.object_counts):
            raise InputError(f"{recipe.data.labels} has no usable label")
        self._name_sampler = name_sampler
        self._recipe = recipe
        self._label_probability = recipe.data.label_share if len(self._scenes.object_counts) else 1
        self._step_count = recipe.optimizer.steps or self._count_steps_for_label_epochs()

    def __len__(self) -> int:
        return self._step_count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self._recipe.seed, index])
        rows, object_count = self._sample_rows(rng)
        return self._build_batch(rows, object_count, rng)

    def _count_steps_for_label_epochs(self) -> int:
        data = self._recipe.data
        label_count = self._labels.object_counts.sum() / data.label_views
        step_count = data.label_epochs * label_count / data.objects / self._label_probability
        return max(MIN_STEP_COUNT, round(step_count))

    def _sample_rows(self, rng: np.random.Generator) -> tuple[dict[str, Array], int]:
        """Return one batch's rows, image by image, and the number of objects in each image."""
        data = self._recipe.data
        if len(self._labels.object_counts) and rng.random() < self._label_probability:
            object_count = int(rng.choice(self._labels.object_counts))
            probabilities = {self._labels: 1.0}
        else:
            object_count = int(rng.integers(self._scenes.object_counts.max())) + 1
            has_layouts = (self._layouts.object_counts >= object_count).any()
            layout_fraction = data.layout_share * has_layouts
            probabilities = {self._scenes: 1 - layout_fraction, self._layouts: layout_fraction}
        batch_size = max(1, data.objects // object_count)
        image_counts = rng.multinomial(batch_size, list(probabilities.values()))
        samples = [
            table.sample_rows(image_count, object_count, rng)
            for table, image_count in zip(probabilities, image_counts, strict=True)
            if image_count
        ]
        rows = {key: np.concatenate([sample[key] for sample in samples]) for key in samples[0]}
        return rows, object_count

    def _build_batch(
        self, rows: dict[str, Array], object_count: int, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        is_detected = rows["detected"]
        row_count = len(is_detected)
        ground_truth = BoxGeometry(**{key.name: rows[key.name] for key in fields(BoxGeometry)})
        geometry, log_scale = _simulate_sensors(ground_truth, object_count, rng)
        is_false_positive = is_detected & (rng.random(row_count) < FALSE_POSITIVE_PROBABILITY)
        confidences = np.where(
            is_false_positive, rng.beta(1, 3, row_count), rng.beta(2, 0.8, row_count)
        )
        # A false positive is misleading context: its 2D box is correct, but its scale is not.
        log_scale = log_scale + is_false_positive * rng.normal(0, LOG_SCALE_STD, row_count)

        name_indices, is_name_reliable = self._name_sampler.sample_names(rows["category"], rng)
        attributes = self._name_sampler.attributes[name_indices]
        geometry_features, origins = compute_geometry_features(geometry, attributes[:, LOG_SIZES])
        numbers = rows["numbers"] - origins
        numbers[:, METRIC_FIELDS] += log_scale[:, None]
        symmetries = self._name_sampler.symmetries[rows["category"]]
        yaws = numbers[:, YAW] + _sample_symmetric_yaws(symmetries, rng)
        numbers[:, YAW] = (yaws + np.pi) % (2 * np.pi) - np.pi

        embeddings = self._name_sampler.embeddings[name_indices]
        embedding_noise = rng.standard_normal(embeddings.shape, np.float32)
        confidence_features = [is_detected, np.where(is_detected, confidences, 1), is_name_reliable]
        arrays = {
            "regions": rows["regions"],
            "names": embeddings + NAME_EMBEDDING_NOISE_STD * embedding_noise,
            "attributes": attributes,
            "geometry_features": geometry_features,
            "confidence_features": np.column_stack(confidence_features),
            "numbers": numbers,
            "loss_mask": ~is_false_positive,
        }
        batch = {
            key: torch.from_numpy(array).float().unflatten(0, (-1, object_count))
            for key, array in arrays.items()
        }

        boxes = ground_truth.edges.astype(np.float32).reshape(-1, object_count, 4)
        depths = (rows["z"] * np.exp(log_scale)).astype(np.float32).reshape(-1, object_count)
        orders = [
            order_objects(self._recipe.sequence, image_boxes, image_depths, rng)
            for image_boxes, image_depths in zip(boxes, depths, strict=True)
        ]
        return batch | {"order": torch.from_numpy(np.array(orders))}
