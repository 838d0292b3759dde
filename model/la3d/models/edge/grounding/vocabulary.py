"""SigLIP text embeddings of category names and phrases, and their logits for image regions."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from la3d.core.categories import BACKGROUND_NAMES, load_categories
from la3d.models.edge.encoders.siglip import EMBEDDING_WIDTH, UNNAMED_LABEL, SiglipEncoder
from la3d.utils.arrays import Array
from la3d.utils.vector_cache import VectorCache

MAX_CACHED_PHRASES = 4096


def get_known_names() -> list[str]:
    """Return the names whose embeddings a checkpoint stores."""
    category_names = (name for category in load_categories().values() for name in category.names)
    return [UNNAMED_LABEL, *BACKGROUND_NAMES, *category_names]


class Vocabulary:
    """Embeds text, from `stored_embeddings` where possible, and scores regions against it.

    Attributes:
        classes: All categories, then the background names.
        compute_class_logits: Maps (n, EMBEDDING_WIDTH) region embeddings to (n, classes) logits.
    """

    def __init__(
        self, siglip: SiglipEncoder, stored_embeddings: dict[str, Tensor], device: torch.device
    ) -> None:
        self._siglip = siglip
        self._stored_embeddings = {name: row.to(device) for name, row in stored_embeddings.items()}
        self._cache = VectorCache(
            lambda text: siglip.encode_text([text])[0], MAX_CACHED_PHRASES, EMBEDDING_WIDTH, device
        )
        names_by_class = {name: category.names for name, category in load_categories().items()}
        names_by_class |= {name: (name,) for name in BACKGROUND_NAMES}
        self.classes = list(names_by_class)
        self._name_embeddings = torch.stack(
            [self.embed_text(name) for names in names_by_class.values() for name in names]
        )
        self._class_offsets = np.cumsum([0, *map(len, names_by_class.values())])[:-1]
        # Cached by tensor identity, since each phrase of a query passes the same embeddings.
        self.compute_class_logits = lru_cache(4)(self._compute_class_logits)

    def embed_text(self, text: str) -> Tensor:
        """Return the (EMBEDDING_WIDTH,) embedding of `text`."""
        if text in self._stored_embeddings:
            return self._stored_embeddings[text]
        return self._cache.get_vector(text)

    def compute_logits(self, region_embeddings: Tensor, texts: list[str]) -> Array:
        """Return the (n, texts) logits of (n, EMBEDDING_WIDTH) `region_embeddings`."""
        text_embeddings = torch.stack([self.embed_text(text) for text in texts])
        return self._compare_embeddings(region_embeddings, text_embeddings)

    def _compute_class_logits(self, region_embeddings: Tensor) -> Array:
        """A class's logit is the maximum over its names."""
        name_logits = self._compare_embeddings(region_embeddings, self._name_embeddings)
        return np.maximum.reduceat(name_logits, self._class_offsets, axis=1)

    def _compare_embeddings(self, region_embeddings: Tensor, text_embeddings: Tensor) -> Array:
        return (self._siglip.logit_scale * region_embeddings @ text_embeddings.T).cpu().numpy()
