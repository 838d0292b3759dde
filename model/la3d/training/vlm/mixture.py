"""Conversations from several files, in a shuffled order that depends only on the seed."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from la3d.errors import InputError
from la3d.training.recipe import MixtureEntry
from la3d.utils.arrays import Array


def _index_lines(path: Path) -> tuple[Array, Array]:
    """Return the byte offset of each line, and the indices of the non-blank lines."""
    with path.open("rb") as file:
        lengths = (-len(line) if line.isspace() else len(line) for line in file)
        signed_lengths = np.fromiter(lengths, np.int64)
    offsets = np.abs(signed_lengths).cumsum() - np.abs(signed_lengths)
    return offsets, np.flatnonzero(signed_lengths > 0)


class Mixture:
    """An endless sampler of the lines of JSON lines files."""

    def __init__(self, entries: list[MixtureEntry], fraction: float, seed: int) -> None:
        """Use a random `fraction` of each file. Raise InputError if a file is empty."""
        self._paths = [entry.file for entry in entries]
        self._seed = seed
        self._offsets: list[Array] = []
        self._line_indices: list[Array] = []
        self._sample_counts: list[int] = []
        for entry in entries:
            offsets, line_indices = _index_lines(entry.file)
            if not len(line_indices):
                raise InputError(f"{entry.file} has no conversations")
            line_count = max(1, round(fraction * len(line_indices)))
            self._offsets.append(offsets)
            self._line_indices.append(
                np.random.default_rng(seed).permutation(line_indices)[:line_count]
            )
            self._sample_counts.append(max(1, round(entry.epochs * line_count)))

    def __len__(self) -> int:
        """Return the number of conversations in one pass."""
        return sum(self._sample_counts)

    def iterate_lines(self, rank: int, world_size: int) -> Iterator[tuple[Path, int, bytes]]:
        """Yield the path, 1-based line number and content of each line in the shard of `rank`."""
        file_count = len(self._paths)
        for pass_index in count():
            rng = np.random.default_rng([self._seed, pass_index])
            # A sample's ID is line_index * file_count + file_index.
            sample_ids = [
                np.resize(rng.permutation(indices), self._sample_counts[file_index]) * file_count
                + file_index
                for file_index, indices in enumerate(self._line_indices)
            ]
            # The shards rotate, so that every rank gets samples even from a small mixture.
            start = (rank - pass_index * len(self)) % world_size
            for sample_id in rng.permutation(np.concatenate(sample_ids))[start::world_size].copy():
                line_index, file_index = divmod(int(sample_id), file_count)
                path = self._paths[file_index]
                with path.open("rb") as file:
                    file.seek(self._offsets[file_index][line_index])
                    line = file.readline()
                yield path, line_index + 1, line
