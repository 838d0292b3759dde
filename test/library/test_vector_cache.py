import torch

from la3d.utils.vector_cache import VectorCache


def test_the_least_recently_used_key_is_evicted_and_returned_vectors_stay_valid():
    computed_keys = []

    def compute(key):
        computed_keys.append(key)
        return torch.full((3,), float(key))

    cache = VectorCache(compute, 2, 3, torch.device("cpu"))
    vectors = [cache.get_vector(key) for key in "121312"]
    assert [int(vector[0]) for vector in vectors] == [1, 2, 1, 3, 1, 2]
    assert computed_keys == ["1", "2", "3", "2"]
