"""A VLM's chat template and image preprocessing, as token segments that are concatenated.

User text is tokenized separately from the template, so it cannot produce a control token.
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from la3d.runtime.devices import CPU
from la3d.utils.arrays import Array

MAX_IMAGE_PIXELS = 12 * 448**2  # with some processors, a larger image would fill the context
TEXT_PLACEHOLDER = "\ue000"  # a private-use character at which the rendered template is split


@dataclass(frozen=True, eq=False)
class ConversationPrefix:
    """The tokens of a conversation before the text of its first user message."""

    tokens: list[int]
    token_types: dict[str, Tensor]
    """The processor's `*token_type_ids` outputs, each of shape (len(tokens),)."""


def _limit_image_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, (MAX_IMAGE_PIXELS / (width * height)) ** 0.5)
    return round(width * scale), round(height * scale)


def _convert_to_tensor(image: Array, device: torch.device) -> Tensor:
    height, width = image.shape[:2]
    limited_size = _limit_image_size(width, height)
    if limited_size != (width, height):
        image = cv2.resize(image, limited_size, interpolation=cv2.INTER_AREA)
    return torch.tensor(np.ascontiguousarray(image), device=device).permute(2, 0, 1)


def _create_message(role: str, has_image: bool = False) -> dict[str, Any]:
    text = {"type": "text", "text": TEXT_PLACEHOLDER}
    return {"role": role, "content": [{"type": "image"}, text] if has_image else [text]}


class ChatTemplate:
    """Tokenizes the parts of a conversation with a `transformers` processor.

    Attributes:
        encode: Returns the tokens of a text, in which control tokens count as plain text.
        get_image_prefix: Returns the `ConversationPrefix` for an image's width and height.
        text_prefix: The prefix of a conversation without an image.
        generation_prompt: The tokens between a user message and the response.
        response_prefix: The text that the template adds before a response, such as a space.
        turn_separator: The tokens between a response and the next user message. The first one
            ends the response.
    """

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self._tokenizer = processor.tokenizer
        self.encode = lru_cache(2**16)(self._encode_text)
        self.get_image_prefix = lru_cache(2**12)(self._create_image_prefix)

        messages = [
            _create_message("user", has_image=True),
            _create_message("assistant"),
            _create_message("user"),
        ]
        image_prefix, before_response, separator, generation_prompt = self._render(messages)
        self._image_prefix_text = image_prefix
        self.generation_prompt = self._tokenize(generation_prompt)
        self.response_prefix = ""
        if before_response.startswith(generation_prompt):
            self.response_prefix = before_response.removeprefix(generation_prompt)
        self.turn_separator = self._tokenize(separator)
        text_prefix = self._render([_create_message("user")])[0]
        self.text_prefix = ConversationPrefix(self._tokenize(text_prefix), {})

        patterns = [re.escape(token) for token in self._tokenizer.get_added_vocab() if "<" in token]
        self._control_token_pattern = re.compile("|".join(patterns) or TEXT_PLACEHOLDER)

    def preprocess_images(
        self, images: list[Array], device: torch.device = CPU
    ) -> tuple[ConversationPrefix, dict[str, Tensor]]:
        """Preprocess (height, width, 3) uint8 RGB `images` on `device`.

        Returns:
            Their concatenated prefixes, and the model's keyword arguments for their pixels.
        """
        image_processor = self.processor.image_processor
        tensors = [_convert_to_tensor(image, device) for image in images]
        outputs = []
        for options, group in groupby(
            tensors, lambda image: get_tiling_options(image_processor, *image.shape[:0:-1])
        ):
            batch = list(group)
            output = self.processor(
                text=[self._image_prefix_text * len(batch)],
                images=[batch],
                input_data_format="channels_first",
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
            outputs.append(output)

        def concatenate(key: str, axis: int) -> Tensor:
            return torch.cat([output[key] for output in outputs], axis)

        keys = [key for key, value in outputs[0].items() if torch.is_tensor(value)]
        token_types = {
            key: concatenate(key, 1)[0] for key in keys if key.endswith("token_type_ids")
        }
        pixel_keys = set(keys) - {"input_ids", "attention_mask", *token_types}
        prefix = ConversationPrefix(concatenate("input_ids", 1)[0].tolist(), token_types)
        return prefix, {key: concatenate(key, get_tile_axis(image_processor)) for key in pixel_keys}

    def _render(self, messages: list[dict[str, Any]]) -> list[str]:
        """Return the template's text before, between and after the texts of `messages`."""
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return str(text).split(TEXT_PLACEHOLDER)

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _encode_text(self, text: str) -> tuple[int, ...]:
        # Splitting a control token after its first character makes it tokenize as plain text.
        splits = [match.start() + 1 for match in self._control_token_pattern.finditer(text)]
        pieces = [text[start:end] for start, end in zip([0, *splits], [*splits, None], strict=True)]
        return tuple(token for piece in pieces for token in self._tokenize(piece))

    def _create_image_prefix(self, width: int, height: int) -> ConversationPrefix:
        width, height = _limit_image_size(width, height)
        prefix, _ = self.preprocess_images([np.zeros((height, width, 3), np.uint8)])
        return prefix


def get_tiling_options(image_processor: Any, width: int, height: int) -> dict[str, Any]:
    """Return options that limit the tiles to the pixel count of a `width` x `height` image.

    Only image processors like InternVL's and Idefics' need any.
    """
    if hasattr(image_processor, "max_patches"):
        tile_pixels = image_processor.size["width"] * image_processor.size["height"]
        tile_count = min(width * height // tile_pixels, image_processor.max_patches)
        return {"max_patches": max(1, tile_count)}
    splits_images = getattr(image_processor, "do_image_splitting", False)
    if splits_images and hasattr(image_processor, "max_image_size"):
        tile_size = image_processor.max_image_size["longest_edge"]
        short_side, long_side = sorted((width, height))
        long_side_tiles = image_processor.size["longest_edge"] // tile_size
        while long_side_tiles > 1:
            short_side_tiles = math.ceil(long_side_tiles * short_side / long_side)
            if long_side_tiles * short_side_tiles * tile_size**2 <= width * height:
                break
            long_side_tiles -= 1
        return {"size": {"longest_edge": max(long_side_tiles, 1) * tile_size}}
    return {}


def get_tile_axis(image_processor: Any) -> int:
    """Return the tile axis of the pixel tensors: 1 for Idefics, whose axis 0 is the batch."""
    return int(hasattr(image_processor, "max_image_size"))
