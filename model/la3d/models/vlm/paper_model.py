"""The paper's model: SigLIP, a two-layer MLP and Qwen2, over 448 px tiles and a thumbnail.

It reuses InternVL's modules from `transformers`, with SigLIP as the vision encoder.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GotOcr2ImageProcessor,
    InternVLConfig,
    InternVLForConditionalGeneration,
    InternVLProcessor,
    InternVLVideoProcessor,
    Qwen2Config,
    Qwen2ForCausalLM,
    Qwen2Tokenizer,
    SiglipVisionConfig,
    SiglipVisionModel,
)
from transformers.configuration_utils import SubConfigSpec

from la3d.models.checkpoint_io import load_weights

IMAGE_TOKENS = {
    "start_image_token": "<IMG_START>",
    "context_image_token": "<IMG_CONTEXT>",
    "end_image_token": "<IMG_END>",
    "video_token": "<video>",  # required by the processor
}
CHAT_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}"
    "{{ '<IMG_CONTEXT>\n' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
PATCH_MERGE_SIZE = 2  # a square of this many patches a side becomes one token


class PaperConfig(InternVLConfig):
    """InternVL's configuration with a SigLIP vision encoder."""

    model_type = "locate_anything_3d"
    sub_configs_defaults: ClassVar = InternVLConfig.sub_configs_defaults | {
        "vision_config": SubConfigSpec(config_class=SiglipVisionConfig)
    }


class PaperModel(InternVLForConditionalGeneration):
    """InternVL's model under the model type of `PaperConfig`."""

    config_class = PaperConfig


AutoConfig.register(PaperConfig.model_type, PaperConfig)
AutoModelForImageTextToText.register(PaperConfig, PaperModel)


@dataclass(kw_only=True)
class Composition:
    """`vision` and `language` are each a hub name, a directory, or a random model's config."""

    vision: Any = "google/siglip-so400m-patch14-384"
    language: Any = "Qwen/Qwen2-7B-Instruct"
    tile: int = 448
    """The side of a tile in pixels."""
    max_tiles: int = 12
    """Excluding the thumbnail."""

    def __post_init__(self) -> None:
        if self.tile < 1 or self.max_tiles < 1:
            raise ValueError(
                f"tile and max_tiles must be positive, not {self.tile} and {self.max_tiles}"
            )


def create_byte_tokenizer(*control_tokens: str) -> Any:
    """Return a byte-level tokenizer with `control_tokens`, which needs no download."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *control_tokens], special_tokens=True)
    return tokenizer


def _create_vision_encoder(source: Any, tile_size: int, dtype: torch.dtype) -> Any:
    """Return SigLIP without its pooling head, with position embeddings for `tile_size` pixels."""
    if isinstance(source, str):
        config = SiglipVisionConfig.from_pretrained(source)
        config.vision_use_head = False
        model = load_weights(SiglipVisionModel, source, dtype=dtype, config=config)
    else:
        config = SiglipVisionConfig(**source, vision_use_head=False)
        model = AutoModel.from_config(config, dtype=dtype)
    config = model.config
    token_size = PATCH_MERGE_SIZE * config.patch_size
    if tile_size % token_size:
        raise ValueError(f"tile must be a multiple of {token_size} pixels, not {tile_size}")
    pretrained = model.embeddings
    old_grid_size = config.image_size // config.patch_size
    new_grid_size = tile_size // config.patch_size
    grid = pretrained.position_embedding.weight.T.unflatten(1, [old_grid_size] * 2)
    grid = functional.interpolate(grid[None].float(), new_grid_size, mode="bicubic")
    config.image_size = tile_size
    model.embeddings = type(pretrained)(config).to(dtype)
    model.embeddings.patch_embedding = pretrained.patch_embedding
    model.embeddings.position_embedding.weight.data.copy_(grid[0].flatten(1).T)
    return model


def _create_language_model(source: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    if isinstance(source, str):
        model = load_weights(AutoModelForCausalLM, source, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    else:
        tokenizer = create_byte_tokenizer()
        config = Qwen2Config(**{"vocab_size": len(tokenizer), **source})
        model = Qwen2ForCausalLM._from_config(config, dtype=dtype)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(IMAGE_TOKENS)
    tokenizer.add_tokens(list(IMAGE_TOKENS.values()), special_tokens=True)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


@torch.no_grad()
def compose_model(composition: Composition, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return the model of `composition` (with a new projector) and its processor."""
    vision = _create_vision_encoder(composition.vision, composition.tile, dtype)
    language, tokenizer = _create_language_model(composition.language, dtype)
    tokens_per_tile = (composition.tile // vision.config.patch_size // PATCH_MERGE_SIZE) ** 2
    config = PaperConfig(
        vision_config=vision.config,
        text_config=language.config,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=tokens_per_tile,
        downsample_ratio=1 / PATCH_MERGE_SIZE,
        vision_feature_select_strategy="full",
        tie_word_embeddings=language.config.tie_word_embeddings,
    )
    with torch.device("meta"):
        model = PaperModel(config)
    backbone = model.model
    backbone.multi_modal_projector = type(backbone.multi_modal_projector)(config).to(dtype)
    backbone.vision_tower = vision
    backbone.language_model = language.model
    model.lm_head = language.lm_head
    image_processor = GotOcr2ImageProcessor(
        size={"height": composition.tile, "width": composition.tile},
        max_patches=composition.max_tiles,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    return model, InternVLProcessor(
        image_processor,
        tokenizer,
        InternVLVideoProcessor(),
        tokens_per_tile,
        chat_template=CHAT_TEMPLATE,
    )
