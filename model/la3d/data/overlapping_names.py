"""Finds category names that can apply to one object, and so are not negatives of each other."""

import numpy as np

from la3d.core.categories import load_categories
from la3d.models.edge.grounding.phrase_parser import parse_phrase
from la3d.utils.arrays import Array

# These overlap their siblings in the category table: a cyclist is also a man, a woman or a child.
EQUIVALENT_CATEGORIES = {
    "cyclist": "person",
    "motorcyclist": "person",
    "seated person": "person",
    "baby": "child",
}


def _find_hypernyms(name: str) -> tuple[str, set[str]]:
    """Return the canonical form of `name`, and the set of that form and its hypernyms."""
    phrase = parse_phrase(name, strict=False)
    category = EQUIVALENT_CATEGORIES.get(phrase.category, phrase.category)
    is_known = bool(category) and not phrase.has_description
    canonical = category if is_known else name.removesuffix("s")
    head_noun = canonical.rpartition(" ")[2]
    ancestors = load_categories()[category].lineage if category else ()
    return canonical, {canonical, head_noun, *ancestors}


def compute_name_overlaps(names: list[str]) -> Array:
    """Return (n, n) bools: whether one object can have both `names`, as `boy` and `person`."""
    resolved_names = [_find_hypernyms(name) for name in names]
    columns: dict[str, list[int]] = {}
    for column, (canonical, _) in enumerate(resolved_names):
        columns.setdefault(canonical, []).append(column)
    is_hypernym = np.zeros((len(names), len(names)), bool)
    for row, (_, hypernyms) in enumerate(resolved_names):
        for name in hypernyms & columns.keys():
            is_hypernym[row, columns[name]] = True
    return np.asarray(is_hypernym | is_hypernym.T)
