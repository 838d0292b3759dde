"""Samples absent categories as negative queries, so that a model learns to return no object."""

from collections.abc import Callable, Collection

import numpy as np

from la3d.data.overlapping_names import compute_name_overlaps
from la3d.utils.arrays import Array

MAX_NEGATIVE_FRACTION = 0.1  # of all conversations
MAX_NEGATIVES_PER_IMAGE = 2
HARD_NEGATIVE_PROBABILITY = 0.5
HARD_NEGATIVE_POOL_SIZE = 3  # the most similar names

NameEmbedder = Callable[[list[str]], Array]
"""Maps n names to (n, width) unit vectors."""


class NegativeSampler:
    """Samples category names that apply to no object of an image.

    Args:
        candidate_names: The names that may be sampled.
        annotated_names: All names that are annotated in any image.
        embed_names: Defines the similarity that ranks hard negatives.
    """

    def __init__(
        self,
        candidate_names: Collection[str],
        annotated_names: Collection[str],
        embed_names: NameEmbedder,
    ) -> None:
        self._names = sorted({*candidate_names, *annotated_names})
        self._rows = {name: row for row, name in enumerate(self._names)}
        self._is_candidate = np.isin(self._names, list(candidate_names))
        self._overlaps = compute_name_overlaps(self._names)
        embeddings = embed_names(self._names)
        self._similarities = embeddings @ embeddings.T

    def sample_names(
        self, present_names: list[str], count: int, rng: np.random.Generator
    ) -> list[str]:
        """Sample up to `count` absent names. Hard ones are the most similar to `present_names`."""
        rows = [self._rows[name] for name in present_names]
        similarities = self._similarities[rows].max(axis=0)
        absent_rows = np.flatnonzero(self._is_candidate & ~self._overlaps[rows].any(axis=0))
        ranked_rows = list(absent_rows[np.argsort(-similarities[absent_rows], kind="stable")])
        sampled_names: list[str] = []
        while ranked_rows and len(sampled_names) < count:
            pool_size = len(ranked_rows)
            if rng.random() < HARD_NEGATIVE_PROBABILITY:
                pool_size = min(HARD_NEGATIVE_POOL_SIZE, pool_size)
            sampled_names.append(self._names[ranked_rows.pop(rng.integers(pool_size))])
        return sampled_names
