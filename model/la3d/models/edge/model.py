"""The `edge` implementation of `Model`: builds the decoder's prompts from grounded 2D regions."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from la3d.core.frame import Frame
from la3d.core.query import Query
from la3d.decoding.backend import Transformer
from la3d.decoding.generation import MAX_BATCH_SIZE, Prefix
from la3d.decoding.transformer import CachedTransformer
from la3d.geometry.depth_sampling import is_plausible_size
from la3d.geometry.iou import compute_iou_2d
from la3d.models.base import WARM_UP_IMAGE_SHAPES, ParsedPhrase, Prompt, PromptTarget
from la3d.models.edge.checkpoint import Checkpoint
from la3d.models.edge.encoders.siglip import EMBEDDING_WIDTH
from la3d.models.edge.grounding.image_features import CROP_BATCH_SIZE, Encoders, ImageFeatures
from la3d.models.edge.grounding.matcher import Matcher
from la3d.models.edge.grounding.nms import NMS_IOU_THRESHOLD, select_greedily
from la3d.models.edge.grounding.phrase_parser import Phrase, parse_phrase
from la3d.models.edge.grounding.regions import Region, ground_query
from la3d.models.edge.grounding.vocabulary import MAX_CACHED_PHRASES, Vocabulary
from la3d.models.edge.lifting.geometry_features import (
    BoxGeometry,
    compute_geometry_features,
    compute_log_size_ratios,
)
from la3d.models.edge.lifting.network import MAX_SEQUENCE_LENGTH, DecoderInputs
from la3d.models.edge.lifting.size_prior import ATTRIBUTE_COUNT, LOG_SIZES, SIZE_STD_GAIN, SIZE_STDS
from la3d.runtime.cuda_graphs import CudaGraphRunner, round_up_to_power_of_two
from la3d.runtime.devices import get_dtype_name
from la3d.sequence.formats.base import BoxEstimate, SequenceFormat
from la3d.sequence.formats.compact import MAX_PROPOSALS, CompactFormat, get_image_scale
from la3d.sequence.grammar import DecodingConstraints
from la3d.utils.arrays import Array
from la3d.utils.vector_cache import VectorCache

# Errors in log depth are larger on real images than on the synthetic training images.
LOG_DEPTH_STD_GAIN = 1.1  # on the decoder's standard deviation
UNMODELED_STD_GAIN = 0.53  # on the ratio of the box's diagonal to its range
MAX_UNMODELED_STD = 0.22


@dataclass(frozen=True, eq=False)
class _SequenceEmbeddings:
    """The shared embedding table, with one sequence's proposal tokens. A copy would take 4 MB."""

    proposal_embeddings: Tensor
    shared_embeddings: Tensor

    def __getitem__(self, tokens: list[int] | Tensor) -> Tensor:
        embeddings = self.shared_embeddings[tokens]
        if isinstance(tokens, list):  # a tensor holds only number tokens
            for index, token in enumerate(tokens):
                if token < len(self.proposal_embeddings):
                    embeddings[index] = self.proposal_embeddings[token]
        return embeddings


def _group_into_sequences(regions: list[Region]) -> Iterator[list[Region]]:
    """Group `regions` by confidence, since the objects of a sequence condition each other.

    Duplicates go to separate sequences, or the decoder would put the second behind the first.
    """
    boxes = np.array([region.box for region in regions])
    confidences = np.array([region.confidence for region in regions])
    is_pending = np.ones(len(regions), bool)

    def find_duplicates(index: int) -> Array:
        return compute_iou_2d(boxes[[index]], boxes)[0] >= NMS_IOU_THRESHOLD

    while indices := select_greedily(confidences, is_pending, find_duplicates, MAX_PROPOSALS):
        yield [regions[index] for index in indices]
        is_pending[indices] = False


def _create_parsed_phrase(text: str, phrase: Phrase) -> ParsedPhrase:
    reference = None
    if phrase.reference:
        reference = _create_parsed_phrase(phrase.reference_label, phrase.reference)
    return ParsedPhrase(
        text=text,
        interpretation=str(phrase),
        selector=phrase.selector,
        relation=phrase.relation,
        reference=reference,
        details=phrase,
    )


class EdgeModel:
    """Frozen encoders ground and describe 2D regions, and a small decoder lifts them to 3D."""

    is_depth_conditioned = True

    def __init__(self, checkpoint: Checkpoint, encoders: Encoders, device: torch.device) -> None:
        self.device = device
        self.precision = get_dtype_name(encoders.dtype)
        self.format: SequenceFormat = CompactFormat(checkpoint.layout)
        self._encoders = encoders
        self._network = checkpoint.network.to(device)
        self._patch_box_head = checkpoint.patch_box_head.to(device)
        self._vocabulary = Vocabulary(encoders.siglip, checkpoint.embeddings, device)
        self._matcher = Matcher(self._vocabulary)
        self._size_prior = self._network.expectations
        self._centered_names = self._size_prior.center_embeddings(self._size_prior.names)
        self._prior_cache = VectorCache(
            self._compute_prior, MAX_CACHED_PHRASES, EMBEDDING_WIDTH + ATTRIBUTE_COUNT, device
        )
        self._token_embeddings = self._network.build_token_embeddings()
        self._number_logit_runner = CudaGraphRunner(self._network.compute_logits)
        self.transformer: Transformer = CachedTransformer(
            deepcopy(self._network.decoder),
            round_up_to_power_of_two(MAX_BATCH_SIZE * MAX_SEQUENCE_LENGTH),
        )

    @property
    def language_model(self) -> Any:
        """A new `transformers` Llama with the decoder's weights."""
        hf_model = self._network.config.create_hf_decoder()
        hf_model.load_state_dict(self._network.decoder.state_dict())
        return hf_model.to(self.device).eval().requires_grad_(False)

    def warm_up(self) -> None:
        """Capture the CUDA graphs of common image shapes, and of every crop batch size."""
        self.transformer.warm_up()
        if self.device.type != "cuda":
            return
        for height, width in WARM_UP_IMAGE_SHAPES:
            features = self.encode_image(np.zeros((height, width, 3), np.uint8))
            _ = features.object_embeddings
            for count in range(1, CROP_BATCH_SIZE + 1):
                boxes = np.arange(count)[:, None] + np.array([0.0, 0, count, count])
                features.encode_regions(boxes)
                features.encode_crops(boxes)

    def compute_log_depth_variance(self, estimate: BoxEstimate) -> float:
        """Return the variance of the log depth of `estimate`, calibrated for real images."""
        box = estimate.box
        angular_size = float(np.linalg.norm(box.dimensions) / np.linalg.norm(box.center))
        unmodeled_std = min(UNMODELED_STD_GAIN * angular_size, MAX_UNMODELED_STD)
        return LOG_DEPTH_STD_GAIN**2 * estimate.log_depth_variance + unmodeled_std**2

    def compute_logits(self, hidden: Tensor, allowed: Sequence[int]) -> Tensor:
        """Return the logits of the `allowed` tokens, from a (width,) `hidden` state."""
        if isinstance(allowed, range):
            return self._number_logit_runner(hidden, allowed=allowed)
        return self._network.compute_logits(hidden, allowed)

    def encode_image(self, image: Array) -> ImageFeatures:
        """Return the lazily computed features of a (height, width, 3) uint8 RGB `image`."""
        return ImageFeatures(image, self._encoders, self._patch_box_head)

    def parse_phrase(self, phrase: str) -> ParsedPhrase:
        """Parse `phrase`. Raise InvalidQueryError if it has an unsupported qualifier."""
        return _create_parsed_phrase(phrase, parse_phrase(phrase))

    def build_prompts(
        self,
        features: ImageFeatures,
        frame: Frame,
        query: Query,
        phrases: Sequence[ParsedPhrase],
        threshold: float,
    ) -> Iterator[Prompt]:
        """Ground `query` in 2D, and yield one prompt for each sequence of regions."""
        regions = ground_query(self._matcher, features, query, phrases, threshold)
        for sequence_regions in _group_into_sequences(regions):
            yield self._build_prompt(features, frame, sequence_regions)

    def _build_prompt(self, features: ImageFeatures, frame: Frame, regions: list[Region]) -> Prompt:
        boxes = np.array([region.box for region in regions])
        priors = torch.stack([self._prior_cache.get_vector(region.size_name) for region in regions])
        name_embeddings, attributes = priors.split([EMBEDDING_WIDTH, ATTRIBUTE_COUNT], dim=1)
        host_attributes = attributes.cpu().numpy()
        log_sizes = host_attributes[:, LOG_SIZES]

        geometry = BoxGeometry.from_boxes(boxes, frame.camera, frame.depth)
        accepts_depth = np.ones(len(regions), bool)
        if frame.depth is not None:
            accepts_depth = is_plausible_size(
                compute_log_size_ratios(geometry, log_sizes),
                host_attributes[:, SIZE_STDS].max(axis=1) / SIZE_STD_GAIN,
                np.array([region.is_name_reliable for region in regions]),
            )
            geometry.depth[~accepts_depth] = 0
        geometry_features, origins = compute_geometry_features(geometry, log_sizes)
        confidence_features = [
            (
                region.is_detected,
                region.confidence if region.is_detected else 1,
                region.is_name_reliable,
            )
            for region in regions
        ]

        inputs = DecoderInputs(
            regions=features.encode_regions(boxes)[None],
            names=name_embeddings[None],
            attributes=attributes[None],
            geometry_features=self._create_batch(geometry_features),
            confidence_features=self._create_batch(np.array(confidence_features)),
        )
        prefix, proposal_embeddings = self._network.embed_inputs(inputs)
        token_embeddings = _SequenceEmbeddings(proposal_embeddings[0], self._token_embeddings)
        constraints = DecodingConstraints(
            proposals=boxes / get_image_scale(frame.camera), origins=origins
        )
        targets = [
            PromptTarget(
                label=region.label,
                confidence=region.confidence,
                prompt_index=region.prompt_index,
                accepts_depth=is_accepted,
            )
            for region, is_accepted in zip(regions, accepts_depth.tolist(), strict=True)
        ]
        return Prompt(Prefix(prefix[0], token_embeddings), constraints, targets)

    def _compute_prior(self, name: str) -> Tensor:
        """Return the centered embedding of `name`, followed by its category attributes."""
        embedding = self._vocabulary.embed_text(name)[None]
        attributes = self._size_prior(embedding, self._centered_names)
        return torch.cat([self._size_prior.center_embeddings(embedding)[0], attributes[0]])

    def _create_batch(self, values: Array) -> Tensor:
        return torch.tensor(values[None], dtype=torch.float32, device=self.device)
