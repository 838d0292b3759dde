"""Samples a training object's name: its own, a synonym, a broader or similar one, or none."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from la3d.core.categories import load_categories
from la3d.models.edge.encoders.siglip import UNNAMED_LABEL, SiglipEncoder
from la3d.models.edge.grounding.phrase_parser import get_categories_by_name, parse_phrase
from la3d.models.edge.grounding.vocabulary import get_known_names
from la3d.models.edge.lifting.size_prior import SizePrior, get_category_attributes
from la3d.utils.arrays import Array
from la3d.utils.filesystem import write_atomically

NAME_TYPE_PROBABILITIES = {
    "canonical": 0.56,
    "synonym": 0.1,
    "parent": 0.16,
    "similar": 0.12,  # imitates a name that is not in the table, or a misclassification
    "unnamed": 0.06,
}
RELIABLE_NAME_TYPE_COUNT = list(NAME_TYPE_PROBABILITIES).index("similar")
NAME_VARIANT_COUNT = 12  # of each type
DEFAULT_SIZE_CATEGORY = "box"  # gives the attributes of names without a category


def embed_phrases(
    phrases: list[str], known_embeddings: dict[str, Tensor], directory: Path, device: torch.device
) -> Tensor:
    """Return the (n, EMBEDDING_WIDTH) embeddings of `phrases`.

    Those not in `known_embeddings` are cached in `directory`, since they take minutes on a CPU.
    """
    path = directory / "names.safetensors"
    cached = load_file(path) if path.exists() else {}
    missing = [text for text in phrases if text not in cached and text not in known_embeddings]
    if missing:
        rows = SiglipEncoder(device).encode_text(missing).cpu()
        cached |= {text: row.clone() for text, row in zip(missing, rows, strict=True)}
        with write_atomically(path) as temporary_path:
            save_file(cached, temporary_path)
    embeddings = cached | known_embeddings
    return torch.stack([embeddings[text] for text in phrases])


def get_known_attributes() -> Tensor:
    """Return the (names, ATTRIBUTE_COUNT) category attributes of `get_known_names()`."""
    rows = []
    for name in get_known_names():
        category_name = get_categories_by_name().get(name, DEFAULT_SIZE_CATEGORY)
        rows.append(get_category_attributes(load_categories()[category_name]))
    return torch.tensor(rows, dtype=torch.float32)


class NameSampler:
    """Samples names by category index: the table's categories come first, then the user's.

    Args:
        user_names: The user's category names.
        known_embeddings: Text embeddings that need not be computed.
        size_prior: A fitted prior, on the CPU.
        cache_directory: Caches the other embeddings.
        device: The device that computes them.

    Attributes:
        embeddings: (names, EMBEDDING_WIDTH), centered.
        attributes: (names, ATTRIBUTE_COUNT).
        symmetries: (categories,) values of `Category.symmetry`.
    """

    def __init__(
        self,
        user_names: list[str],
        known_embeddings: dict[str, Tensor],
        size_prior: SizePrior,
        cache_directory: Path,
        device: torch.device,
    ) -> None:
        categories = load_categories()
        user_phrases = [parse_phrase(name, strict=False) for name in user_names]
        names = [*get_known_names(), *(phrase.size_name for phrase in user_phrases)]
        embeddings = embed_phrases(names, known_embeddings, cache_directory, device).half().float()
        self.embeddings = size_prior.center_embeddings(embeddings).numpy()
        self.attributes = size_prior(embeddings).numpy()
        self.symmetries = np.array(
            [category.symmetry for category in categories.values()]
            + [
                categories[phrase.category].symmetry if phrase.name else "none"
                for phrase in user_phrases
            ]
        )
        self._is_known_category = np.array(
            [True] * len(categories) + [bool(phrase.name) for phrase in user_phrases]
        )

        name_indices = {name: index for index, name in enumerate(names)}

        def index_variants(*names_by_type: Sequence[str]) -> list[Array]:
            return [
                np.resize([name_indices[name] for name in variants], NAME_VARIANT_COUNT)
                for variants in (*names_by_type, [UNNAMED_LABEL])
            ]

        canonical_indices = np.array([name_indices[name] for name in categories])
        cosines = self.embeddings[canonical_indices] @ self.embeddings[canonical_indices].T
        neighbors = canonical_indices[np.argsort(-cosines)[:, 1 : NAME_VARIANT_COUNT + 1]]
        variant_indices = [
            index_variants(
                [category.name],
                category.synonyms or category.names,
                [category.parent or category.name],
                [names[index] for index in neighbor_indices],
            )
            for category, neighbor_indices in zip(categories.values(), neighbors, strict=True)
        ]
        variant_indices += [index_variants(*[[phrase.size_name]] * 4) for phrase in user_phrases]
        # (categories, name types, variants)
        self._variant_indices: Array = np.array(variant_indices)

    def sample_names(
        self, category_indices: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return (n,) indices into `embeddings` and `attributes`, and a mask of reliable names."""
        count = len(category_indices)
        probabilities = list(NAME_TYPE_PROBABILITIES.values())
        name_types = rng.choice(len(probabilities), count, p=probabilities)
        variants = rng.integers(NAME_VARIANT_COUNT, size=count)
        is_known = self._is_known_category[category_indices]
        is_reliable = is_known & (name_types < RELIABLE_NAME_TYPE_COUNT)
        return self._variant_indices[category_indices, name_types, variants], is_reliable
