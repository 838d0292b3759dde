"""The size prior of the shipped checkpoint."""

import numpy as np
import pytest
import torch

from la3d.core.categories import load_categories
from la3d.models.edge import checkpoint
from la3d.models.edge.grounding.vocabulary import get_known_names
from la3d.models.edge.lifting.size_prior import LOG_SIZES
from la3d.training.edge.name_augmentation import get_known_attributes


@pytest.fixture(scope="module")
def shipped_checkpoint():
    return checkpoint.load_checkpoint(checkpoint.SHIPPED_DIRECTORY)


def test_size_prior_reproduces_the_category_table(shipped_checkpoint):
    assert shipped_checkpoint.names == get_known_names()
    assert len(load_categories()) > 1000
    size_prior = shipped_checkpoint.network.expectations
    errors = (size_prior(size_prior.names) - get_known_attributes())[:, LOG_SIZES].abs()
    assert errors.quantile(0.99) < 0.03


@torch.inference_mode()
def test_size_prior_orders_unknown_names_by_size(shipped_checkpoint, detector):
    names = ["thumb screw", "astrolabe", "harpsichord", "paddle steamer"]
    assert not set(names) & set(shipped_checkpoint.names)
    embeddings = detector.model._encoders.siglip.encode_text(names).cpu()
    size_prior = shipped_checkpoint.network.expectations
    max_dimensions = size_prior(embeddings)[:, LOG_SIZES].exp().amax(dim=1)
    assert (np.diff(max_dimensions) > 0).all()
    assert max_dimensions[0] < 0.3
    assert max_dimensions[-1] > 1.5
