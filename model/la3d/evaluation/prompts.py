"""Derives the queries for an image from its labels."""

from collections.abc import Collection, Iterator
from typing import Literal

from la3d.core.query import MAX_PHRASES, BoxPrompt, Query
from la3d.data.annotations import AnnotatedImage, Annotations, is_in_image, normalize_name
from la3d.evaluation.grounding import GroundingPhrases
from la3d.geometry.boxes_2d import get_box_centers

SCORING_THRESHOLD = 0.01  # AP3D ranks predictions, so low-confidence ones cannot lower it
PromptType = Literal["text", "exhaustive", "location", "box", "unnamed", "click"]


class QueryBuilder:
    """Builds prompts of `prompt_type` for the normalized category names in `categories`."""

    def __init__(
        self, annotations: Annotations, prompt_type: PromptType, categories: Collection[str]
    ) -> None:
        self._category_names = {
            category_id: name
            for category_id, name in annotations.categories.items()
            if normalize_name(name) in categories
        }
        self._prompt_type = prompt_type
        self._location_phrases = (
            GroundingPhrases(annotations, "location") if prompt_type == "location" else None
        )

    def build_phrases(self, image: AnnotatedImage) -> list[tuple[str, int]]:
        """Return each phrase with its category id. Box and click prompts have none."""
        if self._location_phrases:
            return [
                (phrase, labels[0].category_id)
                for phrase, labels in self._location_phrases.group_labels(image).items()
                if labels[0].category_id in self._category_names
            ]
        present_ids = {label.category_id for label in image.labels}
        return [
            (name, category_id)
            for category_id, name in sorted(self._category_names.items())
            if self._prompt_type == "exhaustive"
            or (self._prompt_type == "text" and category_id in present_ids)
        ]

    def build_region_queries(self, image: AnnotatedImage) -> Iterator[tuple[Query, list[int]]]:
        """Yield each query of boxes or clicks, with the category id of each of its prompts."""
        if self._prompt_type not in ("box", "unnamed", "click"):
            return
        regions = [
            (image.camera.clip_boxes(box), label.category_id)
            for label in image.labels
            if label.category_id in self._category_names
            and (box := label.get_box_2d("tight", "trunc")) is not None
            and is_in_image(box, image.camera)
        ]
        for start in range(0, len(regions), MAX_PHRASES):
            batch = regions[start : start + MAX_PHRASES]
            if self._prompt_type == "box":
                prompts = [
                    BoxPrompt(tuple(box), self._category_names[category_id])
                    for box, category_id in batch
                ]
                query = Query(boxes=prompts)
            elif self._prompt_type == "unnamed":
                query = Query(boxes=[BoxPrompt(tuple(box)) for box, _ in batch])
            else:
                query = Query(clicks=[tuple(get_box_centers(box)) for box, _ in batch])
            yield query, [category_id for _, category_id in batch]
