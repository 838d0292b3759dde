"""Conversion of a conversation to tokens and a loss mask."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from la3d.core.frame import check_image_size
from la3d.data.curation.conversations import Conversation, Turn
from la3d.models.vlm.chat_template import ChatTemplate
from la3d.models.vlm.prompts import DETECT_2D_PROMPT, PromptBuilder
from la3d.sequence.formats.base import SequenceFormat
from la3d.sequence.grammar import DecodingConstraints
from la3d.sequence.teacher_forcing import TargetSequence, order_objects
from la3d.utils.report import check_condition


@dataclass(frozen=True, kw_only=True, eq=False)
class Example:
    """A tokenized conversation."""

    source_location: str
    image: Path | None
    image_size: tuple[int, int]
    """Width and height in pixels."""
    tokens: list[int]
    loss_mask: list[bool]
    token_types: dict[str, Tensor]
    """Those of the conversation's prefix; the remaining tokens are of type 0."""
    dropped_turn_count: int = 0


class ConversationTokenizer:
    """Tokenizes conversations with a VLM's chat template and sequence format."""

    def __init__(self, chat: ChatTemplate, sequence_format: SequenceFormat) -> None:
        self.chat = chat
        self._format = sequence_format
        self._prompt_builder = PromptBuilder(chat.encode)

    def create_example(
        self,
        conversation: Conversation,
        source_location: str,
        max_tokens: int,
        rng: np.random.Generator,
    ) -> Example:
        """Tokenize the leading turns of `conversation` that fit entirely in `max_tokens`.

        Raises:
            ValueError: The image size is invalid, or the first turn does not fit.
        """
        chat = self.chat
        prefix = chat.text_prefix
        if conversation.image:
            check_image_size(*conversation.size)
            prefix = chat.get_image_prefix(*conversation.size)
        tokens = list(prefix.tokens)
        loss_mask = [False] * len(tokens)
        turn_count = 0
        for turn in conversation.turns:
            prompt_text, response, response_mask = self._tokenize_turn(turn, conversation, rng)
            separator = chat.turn_separator[1:] if turn_count else []
            prompt = [*separator, *chat.encode(prompt_text), *chat.generation_prompt]
            if len(tokens) + len(prompt) + len(response) + 1 > max_tokens:
                break
            tokens += [*prompt, *response, chat.turn_separator[0]]
            # The end-of-turn token is a target only in chat, since the grammar ends other turns.
            loss_mask += [*[False] * len(prompt), *response_mask, turn.prompt_type == "chat"]
            turn_count += 1
        check_condition(turn_count, f"the first turn does not fit a pack of {max_tokens} tokens")
        return Example(
            source_location=source_location,
            image=conversation.image,
            image_size=conversation.size,
            tokens=tokens,
            loss_mask=loss_mask,
            token_types=prefix.token_types,
            dropped_turn_count=len(conversation.turns) - turn_count,
        )

    def _tokenize_turn(
        self, turn: Turn, conversation: Conversation, rng: np.random.Generator
    ) -> tuple[str, list[int], list[bool]]:
        """Return the prompt's text, the response's tokens, and their loss mask."""
        if turn.prompt_type == "chat":
            tokens = list(self.chat.encode(self.chat.response_prefix + turn.answer))
            return turn.text, tokens, [True] * len(tokens)
        image_size = np.array(conversation.size)
        fractions = turn.boxes_2d / np.tile(image_size, 2)
        if turn.boxes is None or conversation.camera is None:
            constraints = DecodingConstraints()
            target = TargetSequence(constraints, self._format, list(fractions), is_2d_only=True)
            return DETECT_2D_PROMPT.format(turn.text), target.tokens, target.loss_mask
        indices = list(range(len(fractions)))
        if turn.prompt_type == "box":
            text, constraints = self._prompt_builder.build_box_prompt(fractions, turn.names)
        elif turn.click is not None:
            text, constraints = self._prompt_builder.build_click_prompt(turn.click / image_size)
        else:
            text, constraints = self._prompt_builder.build_phrase_prompt(turn.text)
            indices = order_objects(self._format.layout, fractions, turn.boxes.center[:, 2], rng)
        boxes = [(turn.boxes_2d[index], turn.boxes.take(index)) for index in indices]
        target = TargetSequence.from_boxes(constraints, self._format, boxes, conversation.camera)
        return text, target.tokens, target.loss_mask
