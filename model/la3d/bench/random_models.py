"""Full-size models with random weights, which need no download."""

from dataclasses import replace

import numpy as np
import torch
from transformers import DetrConfig, Dinov2Config, SiglipConfig

from la3d.core.categories import load_categories
from la3d.models.edge.checkpoint import SHIPPED_DIRECTORY, load_checkpoint
from la3d.models.edge.encoders.detr import DetrProposalGenerator, Proposals
from la3d.models.edge.encoders.dinov2 import DinoEncoder
from la3d.models.edge.encoders.siglip import SiglipEncoder
from la3d.models.edge.grounding.image_features import Encoders
from la3d.models.edge.model import EdgeModel
from la3d.models.vlm.network import Vlm
from la3d.models.vlm.paper_model import Composition, compose_model, create_byte_tokenizer
from la3d.runtime.devices import get_fastest_dtype
from la3d.sequence.layout import Layout
from la3d.utils.arrays import Array

SIGLIP_400M_CONFIG = {
    "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27,
    "num_attention_heads": 16, "image_size": 384, "patch_size": 14,
}  # fmt: skip
QWEN2_7B_CONFIG = {
    "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
    "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064,
    "max_position_embeddings": 32768,
}  # fmt: skip
DINO_SMALL_CONFIG = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
DETR_CLASS_COUNT = 91
INJECTED_CLASS = "chair"
INJECTED_BOX_COUNT = 3


class _InjectingProposalGenerator(DetrProposalGenerator):
    """Runs DETR and then adds boxes, since random weights detect nothing."""

    def __call__(self, image: Array) -> Proposals:
        proposals = super().__call__(image)
        rng = np.random.default_rng(image[0, 0])
        # One box in each column of a square grid over the image, in units of its cells.
        corners = np.column_stack([np.arange(INJECTED_BOX_COUNT), rng.random(INJECTED_BOX_COUNT)])
        grid_boxes = np.hstack([corners, corners + 0.9])
        boxes = grid_boxes * np.tile(image.shape[1::-1], 2) / INJECTED_BOX_COUNT
        probabilities = np.tile(np.equal(self.classes, INJECTED_CLASS), (INJECTED_BOX_COUNT, 1))
        return replace(
            proposals,
            boxes=np.vstack([boxes, proposals.boxes]),
            probabilities=np.vstack([probabilities, proposals.probabilities]),
        )


def create_random_edge_model(device: torch.device) -> EdgeModel:
    """Return `edge` with random encoders and its shipped decoder. It detects three chairs."""
    torch.manual_seed(0)
    categories = load_categories().values()
    class_names = sorted({name for category in categories for name in category.detector_classes})
    padded_names = [*class_names, *["N/A"] * DETR_CLASS_COUNT][:DETR_CLASS_COUNT]
    encoders = Encoders(
        _InjectingProposalGenerator(device, DetrConfig(id2label=dict(enumerate(padded_names)))),
        DinoEncoder(device, Dinov2Config(**DINO_SMALL_CONFIG)),
        SiglipEncoder(device, SiglipConfig(text_config=NO_SPECIAL_TOKENS), create_byte_tokenizer()),
        get_fastest_dtype(device),
    )
    return EdgeModel(load_checkpoint(SHIPPED_DIRECTORY), encoders, device)


def create_random_paper_model(device: torch.device, layout: Layout) -> Vlm:
    """Return SigLIP-400M with Qwen2-7B on `device`, for sequences in `layout`."""
    torch.manual_seed(0)
    composition = Composition(vision=SIGLIP_400M_CONFIG, language=QWEN2_7B_CONFIG)
    with device:
        vlm = Vlm(*compose_model(composition, get_fastest_dtype(device)), layout)
    torch.nn.init.normal_(vlm.added.outputs, std=0.02)
    return vlm
