"""Generates referring expressions with a VLM, and verifies that each identifies one object."""

import re
from collections import Counter
from collections.abc import Callable

import cv2
import numpy as np

from la3d.core.query import MAX_PHRASE_LENGTH
from la3d.data.curation.entries import Entry
from la3d.geometry.boxes_2d import get_box_centers
from la3d.utils.arrays import Array

VlmClient = Callable[[Array, str, int | None], str]
"""Maps an RGB image, a prompt and a sampling seed to a response. A seed of None is greedy."""

SAMPLES_PER_OBJECT = 3
MAX_IMAGE_SIZE_PX = 1024
RED = (255, 0, 0)
WHITE = (255, 255, 255)
DESCRIPTION_PROMPT = (
    "One {category} is outlined in red. Write one short noun phrase that tells it from every other "
    "{category} in the picture, by its looks, its pose, its place, or what is beside it. Do not "
    "mention the outline. Give the phrase alone."
)
VERIFICATION_PROMPT = 'Is the object outlined in red "{phrase}"? Answer yes or no.'
SELECTION_PROMPT = (
    'Each {category} is outlined and numbered. Which is "{phrase}"? Answer with its number.'
)
# Matches hedging, and references to the drawn box.
UNUSABLE_PHRASE_PATTERN = re.compile(
    r"\b(maybe|perhaps|possibly|probably|likely|might|may|could|seems?|seemingly|appears?"
    r"|apparently|unclear|unsure|unknown|cannot|can't|unable|sorry|or|i|i'm"
    r"|outlined?|highlight\w*|marked|bounding|red (box|rectangle|square|frame))\b|\?",
    re.IGNORECASE,
)


def draw_boxes(image: Array, boxes: Array, numbered: bool = False) -> Array:
    """Return RGB `image`, at most `MAX_IMAGE_SIZE_PX` long, with (n, 4) pixel `boxes` in red."""
    scale = min(1, MAX_IMAGE_SIZE_PX / max(image.shape))
    canvas = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    for number, (x1, y1, x2, y2) in enumerate((boxes * scale).round().astype(int).tolist(), 1):
        cv2.rectangle(canvas, (x1, y1), (x2, y2), RED, 2)
        if numbered:
            origin = (x1 + 3, y1 + 22)
            font = cv2.FONT_HERSHEY_SIMPLEX
            for color, thickness in ((WHITE, 6), (RED, 2)):
                cv2.putText(canvas, str(number), origin, font, 0.8, color, thickness, cv2.LINE_AA)
    return canvas


def _verify_phrase(query_vlm: VlmClient, image: Array, box: Array, phrase: str) -> str:
    """Return `yes` or `no` for whether `phrase` describes the (4,) `box`; empty for neither."""
    prompt = VERIFICATION_PROMPT.format(phrase=phrase)
    response = query_vlm(draw_boxes(image, box[None]), prompt, None)
    match = re.search(r"\b(?:yes|no)\b", response.lower())
    return match[0] if match else ""


def _find_rejection_reason(
    query_vlm: VlmClient, image: Array, entry: Entry, object_index: int, phrase: str
) -> str:
    """Return the first check that `phrase` fails, cheapest first; empty if it passes all."""
    is_too_long = len(phrase) > MAX_PHRASE_LENGTH
    if not re.search(r"\w", phrase) or is_too_long or UNUSABLE_PHRASE_PATTERN.search(phrase):
        return "hedged or unusable"
    boxes = entry.boxes_2d
    if _verify_phrase(query_vlm, image, boxes[object_index], phrase) != "yes":
        return "failed the A/B test"
    if len(boxes) == 1:
        return ""
    centers = get_box_centers(boxes)
    distances = np.linalg.norm(centers - centers[object_index], axis=1)
    distractor_index = next(index for index in distances.argsort() if index != object_index)
    if _verify_phrase(query_vlm, image, boxes[distractor_index], phrase) != "no":
        return "failed the A/B test"
    # Boxes are numbered from the left, so that a default response of 1 does not favor the nearest.
    order = boxes[:, 0].argsort().tolist()
    prompt = SELECTION_PROMPT.format(category=entry.category, phrase=phrase)
    response = query_vlm(draw_boxes(image, boxes[order], numbered=True), prompt, None)
    if re.findall(r"\d+", response)[:1] != [str(order.index(object_index) + 1)]:
        return "failed the selection test"
    return ""


def generate_expressions(
    query_vlm: VlmClient, image: Array, entry: Entry, object_index: int
) -> tuple[list[str], Counter[str]]:
    """Sample and verify phrases for the object `object_index` of `entry` in its RGB `image`.

    Returns:
        The accepted phrases, and the number of samples with each outcome.
    """
    highlighted_image = draw_boxes(image, entry.boxes_2d[[object_index]])
    prompt = DESCRIPTION_PROMPT.format(category=entry.category)
    sampled_phrases = set[str]()
    accepted_phrases = []
    counts = Counter[str]()
    for seed in range(SAMPLES_PER_OBJECT):
        phrase = " ".join(query_vlm(highlighted_image, prompt, seed).split()).strip("\"'.* ")
        if phrase.lower() in sampled_phrases:
            rejection_reason = "repeated"
        else:
            rejection_reason = _find_rejection_reason(query_vlm, image, entry, object_index, phrase)
        sampled_phrases.add(phrase.lower())
        if rejection_reason:
            counts[f"expressions dropped: {rejection_reason}"] += 1
        else:
            counts["expressions kept"] += 1
            accepted_phrases.append(phrase)
    return accepted_phrases, counts
