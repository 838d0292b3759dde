"""Real VLM architectures at tiny sizes, with random weights."""

import torch
import transformers

from la3d.models.vlm.network import Vlm
from la3d.models.vlm.paper_model import Composition, compose_model, create_byte_tokenizer

VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
LANGUAGE_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def create_chat_template(image_text):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
        f"{{{{ '{image_text}' if p.type == 'image' else p.text }}}}"
        "{% endfor %}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def create_paper_model():
    composition = Composition(vision=VISION_CONFIG, language=LANGUAGE_CONFIG, tile=32, max_tiles=4)
    return compose_model(composition, torch.float32)


def create_qwen3_vl():
    control_tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = create_byte_tokenizer(*control_tokens)
    start, image, end, video = tokenizer.convert_tokens_to_ids(control_tokens)
    rope_parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text_config = {"vocab_size": len(tokenizer), "head_dim": 8, "rope_parameters": rope_parameters}
    config = transformers.Qwen3VLConfig(
        text_config=LANGUAGE_CONFIG | text_config,
        vision_config={
            "depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2,
            "out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0],
        },
        image_token_id=image, video_token_id=video,
        vision_start_token_id=start, vision_end_token_id=end,
    )  # fmt: skip
    size = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size=size),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=create_chat_template("".join(control_tokens[:3])),
    )
    return transformers.Qwen3VLForConditionalGeneration(config), processor


def create_llava_gemma():
    """Return a model whose decoder `CachedTransformer` does not support."""
    tokenizer = create_byte_tokenizer("<image>")
    text_config = {
        "model_type": "gemma2",
        "vocab_size": len(tokenizer),
        "head_dim": 8,
        "sliding_window": 16,
    }
    config = transformers.LlavaConfig(
        text_config=LANGUAGE_CONFIG | text_config,
        vision_config=VISION_CONFIG
        | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_select_strategy="full",
        vision_feature_layer=-1,
    )
    processor = transformers.LlavaProcessor(
        transformers.SiglipImageProcessor(size={"height": 32, "width": 32}),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="full",
        chat_template=create_chat_template("<image>"),
    )
    return transformers.LlavaForConditionalGeneration(config), processor


ARCHITECTURES = {
    "paper": create_paper_model,
    "qwen3_vl": create_qwen3_vl,
    "llava_gemma": create_llava_gemma,
}


def create_tiny_vlm(architecture, layout):
    torch.manual_seed(0)
    vlm = Vlm(*ARCHITECTURES[architecture](), layout)
    with torch.no_grad():
        for parameter in vlm.parameters():  # large enough to expose position errors
            parameter.add_(0.2 * torch.randn_like(parameter))
    return vlm.eval()
