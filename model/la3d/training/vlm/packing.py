"""Online packing: conversations concatenated into one sequence, with no attention between them.

Packs are planned without loading images, so a resumed run skips its earlier packs quickly.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from la3d.data.curation.conversations import parse_conversation
from la3d.io.images import read_image
from la3d.models.vlm.chat_template import ChatTemplate, ConversationPrefix
from la3d.training.vlm.mixture import Mixture
from la3d.training.vlm.tokenization import ConversationTokenizer, Example
from la3d.utils.arrays import Array
from la3d.utils.report import FatalError, Report, check_condition

# Added to a pack without images: every rank must run the encoder, or the others would deadlock.
DUMMY_IMAGE = np.zeros((32, 32, 3), np.uint8)
MAX_CONSECUTIVE_FAILURES = 200


def _get_dummy_prefix(chat: ChatTemplate) -> ConversationPrefix:
    return chat.get_image_prefix(*DUMMY_IMAGE.shape[:2])


@dataclass(frozen=True, kw_only=True, eq=False)
class Packer:
    """An endless iterable of one rank's packs: lists of examples with at most `max_tokens`."""

    mixture: Mixture
    tokenizer: ConversationTokenizer
    max_tokens: int
    seed: int
    report: Report
    rank: int = 0
    world_size: int = 1

    def __iter__(self) -> Iterator[list[Example]]:
        pack: list[Example] = []
        token_count = 0
        has_image = False
        for example in self.iterate_examples():
            reserved_count = 0 if has_image or example.image else self._count_dummy_tokens()
            if token_count + len(example.tokens) + reserved_count > self.max_tokens:
                yield pack
                pack = []
                token_count = 0
                has_image = False
            pack.append(example)
            token_count += len(example.tokens)
            has_image |= bool(example.image)

    def iterate_examples(self) -> Iterator[Example]:
        """Yield the tokenized conversations, and record the invalid ones in `report`.

        Raises:
            FatalError: Too many consecutive conversations are invalid.
        """
        rng = np.random.default_rng([self.seed, self.rank])
        max_failures = min(MAX_CONSECUTIVE_FAILURES, 2 * len(self.mixture))
        failure_count = 0
        for path, line_number, line in self.mixture.iterate_lines(self.rank, self.world_size):
            source_location = f"{path}:{line_number}"
            example = None
            with self.report.catch_record_errors(source_location):
                conversation = parse_conversation(json.loads(line), path)
                max_tokens = self.max_tokens
                if conversation.image:
                    conversation.image.stat()  # raises if the file is missing
                else:
                    max_tokens -= self._count_dummy_tokens()
                example = self.tokenizer.create_example(
                    conversation, source_location, max_tokens, rng
                )
            failure_count = 0 if example else failure_count + 1
            if failure_count >= max_failures:
                raise FatalError(
                    f"{failure_count} consecutive conversations are invalid, "
                    f"up to {source_location}"
                )
            if example:
                self.report.counts["turns that did not fit a pack"] += example.dropped_turn_count
                yield example

    def _count_dummy_tokens(self) -> int:
        return len(_get_dummy_prefix(self.tokenizer.chat).tokens)


class Collator:
    """Loads a pack's images and concatenates its examples."""

    def __init__(self, chat: ChatTemplate, image_token: int) -> None:
        self._chat = chat
        self._image_token = image_token

    def __call__(self, pack: list[Example]) -> dict[str, Any]:
        """Return the arguments of `VlmLoss`, and the `error_counts` of the skipped examples.

        Raises:
            RuntimeError: The processor's image token count differs from the planned one.
        """
        report = Report()
        examples, images = self._load_images(pack, report)
        prefix, image_inputs = self._chat.preprocess_images(images)
        tokens = torch.tensor([token for example in examples for token in example.tokens])
        planned_count = int((tokens == self._image_token).sum())
        actual_count = prefix.tokens.count(self._image_token)
        if planned_count != actual_count:
            raise RuntimeError(
                f"a pack has {planned_count} image tokens, but its images produce {actual_count}"
            )
        for key in prefix.token_types:
            token_types = [_pad_token_types(example, key) for example in examples]
            image_inputs[key] = torch.cat(token_types)[None]
        positions = [torch.arange(len(example.tokens)) for example in examples]
        loss_weights = [
            np.divide(example.loss_mask, max(sum(example.loss_mask), 1)) for example in examples
        ]
        return {
            "tokens": tokens,
            "sample_positions": torch.cat(positions),
            "loss_weights": torch.tensor(np.concatenate(loss_weights), dtype=torch.float32),
            "image_inputs": image_inputs,
            "error_counts": report.counts,
        }

    def _load_images(
        self, pack: list[Example], report: Report
    ) -> tuple[list[Example], list[Array]]:
        """Return the usable examples and their images, of which there is at least one."""
        examples = []
        images = []
        for example in pack:
            with report.catch_record_errors(example.source_location):
                if example.image:
                    image = read_image(example.image)
                    size = image.shape[1::-1]
                    message = f"the image size is {size}, but the record has {example.image_size}"
                    check_condition(size == example.image_size, message)
                    images.append(image)
                examples.append(example)
        if not images:
            prefix = _get_dummy_prefix(self._chat)
            dummy_example = replace(
                pack[0],
                tokens=prefix.tokens,
                loss_mask=[False] * len(prefix.tokens),
                token_types=prefix.token_types,
            )
            examples.append(dummy_example)
            images.append(DUMMY_IMAGE)
        return examples, images


def _pad_token_types(example: Example, key: str) -> torch.Tensor:
    token_types = torch.zeros(len(example.tokens), dtype=torch.long)
    if key in example.token_types:
        token_types[: len(example.token_types[key])] = example.token_types[key]
    return token_types
