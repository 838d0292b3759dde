"""A least-recently-used cache of vectors, in storage that is allocated once.

With one small tensor for each entry, glibc splits a freed multi-megabyte temporary to allocate
it and cannot reuse the rest. The heap then grows by about 0.4 MB for each new key.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor


class VectorCache:
    """Calls `compute` for each key that is not among the last `capacity`. Not thread safe."""

    def __init__(
        self, compute: Callable[[str], Tensor], capacity: int, width: int, device: torch.device
    ) -> None:
        self._compute = compute
        self._storage = torch.empty(capacity, width, device=device)
        self._row_indices: OrderedDict[str, int] = OrderedDict()

    @torch.inference_mode()
    def get_vector(self, key: str) -> Tensor:
        """Return a copy of the (width,) vector of `key`, since a later key may take its row."""
        if key not in self._row_indices:
            vector = self._compute(key)
            row_index = len(self._row_indices)
            if row_index == len(self._storage):
                _, row_index = self._row_indices.popitem(last=False)
            self._storage[row_index] = vector
            self._row_indices[key] = row_index
        self._row_indices.move_to_end(key)
        return self._storage[self._row_indices[key]].clone()
