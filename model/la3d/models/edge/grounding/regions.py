"""Grounds a query's phrases, clicks and boxes as named 2D regions, which the decoder lifts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from la3d.core.categories import BACKGROUND_NAMES
from la3d.core.query import BoxPrompt, Query
from la3d.models.base import ParsedPhrase
from la3d.models.edge.encoders.siglip import UNNAMED_LABEL
from la3d.models.edge.grounding.click_selection import select_clicked_box
from la3d.models.edge.grounding.image_features import ImageFeatures
from la3d.models.edge.grounding.matcher import Matcher
from la3d.models.edge.grounding.nms import HIGH_CONFIDENCE
from la3d.models.edge.grounding.phrase_parser import parse_phrase
from la3d.utils.arrays import Array

MIN_NAME_PROBABILITY = 0.1  # a less probable name would give the decoder a wrong size prior
RELIABLE_NAME_PROBABILITY = 0.5


@dataclass(frozen=True, kw_only=True, eq=False)
class Region:
    """One object to lift to 3D."""

    box: Array
    """(4,) pixels."""
    label: str
    """The detection's label."""
    size_name: str
    """The name that conditions the decoder and selects the size prior."""
    is_name_reliable: bool
    """Whether `size_name` is a known name, and was given or was predicted with confidence."""
    confidence: float
    is_detected: bool
    """Whether the model predicted `box`, rather than the query giving it."""
    prompt_index: int
    """The index among the query's phrases, then clicks, then boxes."""

    @classmethod
    def from_classification(
        cls, box: Array, label: str, probability: float, *, is_detected: bool, prompt_index: int
    ) -> "Region":
        """Create the region of a `box` that was classified as `label` with `probability`."""
        is_usable = probability >= MIN_NAME_PROBABILITY and label not in BACKGROUND_NAMES
        name = label if is_usable else UNNAMED_LABEL
        return cls(
            box=box,
            label=label,
            size_name=name,
            is_name_reliable=name != UNNAMED_LABEL and probability >= RELIABLE_NAME_PROBABILITY,
            confidence=probability,
            is_detected=is_detected,
            prompt_index=prompt_index,
        )


def ground_query(
    matcher: Matcher,
    features: ImageFeatures,
    query: Query,
    phrases: Sequence[ParsedPhrase],
    threshold: float,
) -> list[Region]:
    """Return one region for each match of a phrase, each click and each box, in that order.

    Args:
        matcher: Scores phrases and classifies boxes.
        features: The image's features.
        query: The prompts, in the image's pixels.
        phrases: `query.phrases`, parsed. Of several that parse equally, only the first matches.
        threshold: The minimum confidence of a phrase's match.
    """
    regions = list(_ground_phrases(matcher, features, phrases, threshold))
    for index, click in enumerate(query.clicks, len(query.phrases)):
        regions.append(_ground_click(matcher, features, np.array(click), index))
    for index, box in enumerate(query.boxes, len(query.phrases) + len(query.clicks)):
        regions.append(_ground_box(matcher, features, box, index))
    return regions


def _ground_phrases(
    matcher: Matcher, features: ImageFeatures, phrases: Sequence[ParsedPhrase], threshold: float
) -> Iterator[Region]:
    details = [phrase.details for phrase in phrases]
    for index, phrase in enumerate(details):
        if phrase in details[:index]:
            continue
        boxes, confidences = matcher.match_phrase(features, phrase, threshold)
        for box, confidence in zip(boxes, confidences, strict=True):
            yield Region(
                box=box,
                label=phrases[index].text,
                size_name=phrase.size_name,
                is_name_reliable=bool(phrase.name),
                confidence=float(confidence),
                is_detected=True,
                prompt_index=index,
            )


def _ground_click(
    matcher: Matcher, features: ImageFeatures, click: Array, prompt_index: int
) -> Region:
    box, proposal_index = select_clicked_box(features, click)
    if rider_pair := matcher.find_rider_pair(features, box):
        return Region.from_classification(*rider_pair, is_detected=True, prompt_index=prompt_index)
    label, probability = matcher.classify_box(features, box, proposal_index)
    proposals = features.proposals
    if proposal_index is None or proposals.probabilities[proposal_index].max() < HIGH_CONFIDENCE:
        # A low-confidence box may be a part: a wheel is classified as its motorcycle.
        enclosing_index = matcher.find_enclosing_proposal(features, box, label)
        if enclosing_index is not None:
            box = proposals.boxes[enclosing_index]
            label, probability = matcher.classify_box(features, box, enclosing_index)
    return Region.from_classification(
        box, label, probability, is_detected=True, prompt_index=prompt_index
    )


def _ground_box(
    matcher: Matcher, features: ImageFeatures, prompt: BoxPrompt, prompt_index: int
) -> Region:
    box = np.array(prompt.box)
    if not any(character.isalpha() for character in prompt.name):  # empty, or a numeric class id
        label, probability = matcher.classify_box(features, box)
        region = Region.from_classification(
            box, label, probability, is_detected=False, prompt_index=prompt_index
        )
        return replace(region, label=prompt.name or label)
    phrase = parse_phrase(prompt.name, strict=False)
    return Region(
        box=box,
        label=prompt.name,
        size_name=phrase.size_name,
        is_name_reliable=bool(phrase.name),
        confidence=1,
        is_detected=False,
        prompt_index=prompt_index,
    )
