"""SigLIP, which embeds phrases and image regions as unit vectors in one space."""

from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from la3d.models.edge.encoders import pretrained
from la3d.models.edge.encoders.onnx_session import OnnxSession
from la3d.models.edge.encoders.preprocessing import crop_boxes, embed_patches, resize_to_patch_grid
from la3d.runtime.cuda_graphs import CudaGraphRunner, pad_batch
from la3d.runtime.devices import get_fastest_dtype
from la3d.utils.arrays import Array
from la3d.utils.cancellation import raise_if_cancelled

EMBEDDING_WIDTH = 768
PATCH_SIZE = 16  # pixels
IMAGE_PATCH_COUNT = 400
CROP_SIZE_PX = 10 * PATCH_SIZE
TEXT_TOKEN_COUNT = 64  # SigLIP pools its last position, and was trained with exactly this padding
TEXT_BATCH_SIZE = 32
UNNAMED_LABEL = "object"


def load_tokenizer() -> Any:
    """Load SigLIP's tokenizer, downloading it if necessary."""
    directory = pretrained.download_encoder(pretrained.SIGLIP)
    return transformers.SiglipTokenizer.from_pretrained(directory)


def tokenize_phrases(tokenizer: Any, phrases: list[str]) -> Tensor:
    """Return the (n, TEXT_TOKEN_COUNT) token ids of `phrases`, each in a caption template."""
    return tokenizer(
        [f"a photo of a {phrase}" for phrase in phrases],
        padding="max_length",
        max_length=TEXT_TOKEN_COUNT,
        truncation=True,
        split_special_tokens=True,
        return_tensors="pt",
    ).input_ids


class Siglip(nn.Module):
    """SigLIP's text encoder, vision encoder and pooling head, in forms that export to ONNX."""

    def __init__(self, source: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.hf_model = pretrained.load_encoder(transformers.SiglipModel, source, device, dtype)
        self.logit_scale = self.hf_model.logit_scale

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        """Map (n, length) token ids to (n, EMBEDDING_WIDTH)."""
        return self.hf_model.text_model(tokens).pooler_output

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Map (n, 3, height, width) `pixels` to (n, patches, EMBEDDING_WIDTH)."""
        vision = self.hf_model.vision_model
        embeddings = vision.embeddings
        patches = embed_patches(
            pixels, embeddings.patch_embedding, embeddings.position_embedding.weight
        )
        return vision.post_layernorm(vision.encoder(patches).last_hidden_state)

    def pool_patches(self, patches: Tensor, biases: Tensor) -> Tensor:
        """Pool each image's `patches` once for each row of attention `biases`.

        Args:
            patches: (n, patches, EMBEDDING_WIDTH).
            biases: (m, patches), added to the attention logits.

        Returns:
            (n, m, EMBEDDING_WIDTH).
        """
        head = self.hf_model.vision_model.head
        attention = head.attention  # its own forward pass would export with static shapes
        head_shape = (attention.num_heads, attention.head_dim)
        projections = zip(
            (head.probe, patches, patches),
            attention.in_proj_weight.chunk(3),
            attention.in_proj_bias.chunk(3),
            strict=True,
        )
        query, keys, values = (
            functional.linear(inputs, weight, bias).reshape(inputs.shape[0], -1, *head_shape)
            for inputs, weight, bias in projections
        )
        logits = (query * keys).sum(3).transpose(1, 2)[:, :, None] / attention.head_dim**0.5
        weights = (logits + biases).softmax(3).to(values.dtype)  # (n, heads, m, patches)
        attended = weights @ values.transpose(1, 2)
        pooled = attention.out_proj(attended.transpose(1, 2).flatten(2))
        return pooled + head.mlp(head.layernorm(pooled))


class _OnnxSiglip:
    """The interface of `Siglip`, on ONNX Runtime."""

    def __init__(self) -> None:
        self.encode_tokens = OnnxSession("siglip_text")
        self.encode_pixels = OnnxSession("siglip_vision")
        self.pool_patches = OnnxSession("siglip_head")
        weights_path = pretrained.download_encoder(pretrained.SIGLIP) / "model.safetensors"
        with safe_open(weights_path, "pt") as file:
            self.logit_scale = file.get_tensor("logit_scale").clone()


class SiglipEncoder:
    """Embeds text, crops and pooled patches. A `dtype` of int8 selects ONNX Runtime.

    Attributes:
        logit_scale: The factor from a cosine similarity to a logit.
    """

    def __init__(
        self,
        device: torch.device,
        source: Any = pretrained.SIGLIP,
        tokenizer: Any = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype = dtype or get_fastest_dtype(device)
        self._device = device
        self._model = _OnnxSiglip() if dtype == torch.int8 else Siglip(source, device, dtype)
        self._tokenizer = tokenizer or load_tokenizer()
        self._text_runner = CudaGraphRunner(self._model.encode_tokens)
        self._image_runner = CudaGraphRunner(self._model.encode_pixels)
        self._crop_runner = CudaGraphRunner(self._encode_and_pool)
        self.logit_scale = float(self._model.logit_scale.exp())

    def encode_text(self, phrases: list[str]) -> Tensor:
        """Return the (n, EMBEDDING_WIDTH) embeddings of `phrases`."""
        raise_if_cancelled()
        tokens = tokenize_phrases(self._tokenizer, phrases).to(self._device)
        pooled = [
            self._text_runner(pad_batch(batch))[: len(batch)]
            for batch in tokens.split(TEXT_BATCH_SIZE)
        ]
        return functional.normalize(torch.cat(pooled).float(), dim=-1)

    def encode_crops(self, image: Array, boxes: Array) -> Tensor:
        """Return (n, EMBEDDING_WIDTH) embeddings, from one pass over each of (n, 4) `boxes`."""
        raise_if_cancelled()
        crops = crop_boxes(image, boxes, CROP_SIZE_PX, margin=1.1, min_aspect=0.6)
        pooled = self._crop_runner(pad_batch(self._normalize_images(crops)))[: len(crops)]
        return functional.normalize(pooled.float(), dim=-1)

    def encode_patches(self, image: Array) -> Tensor:
        """Return (rows, columns, EMBEDDING_WIDTH) patch features, from one pass over `image`."""
        raise_if_cancelled()
        resized = resize_to_patch_grid(image, IMAGE_PATCH_COUNT, PATCH_SIZE)
        patches = self._image_runner(self._normalize_images([resized]))
        return patches.reshape(len(resized) // PATCH_SIZE, -1, EMBEDDING_WIDTH)

    def pool_patches(self, patches: Tensor, weights: Array) -> Tensor:
        """Pool `patches` under each of (n, rows * columns) `weights`, to (n, EMBEDDING_WIDTH)."""
        biases = torch.from_numpy(weights).log().float().to(self._device)
        pooled = self._model.pool_patches(patches.flatten(0, 1)[None], biases)
        return functional.normalize(pooled[0].float(), dim=-1)

    def _normalize_images(self, images: list[Array]) -> Tensor:
        return pretrained.normalize_images(images, pretrained.SIGLIP_STATISTICS, self._device)

    def _encode_and_pool(self, pixels: Tensor) -> Tensor:
        patches = self._model.encode_pixels(pixels)
        return self._model.pool_patches(patches, patches.new_zeros(1, patches.shape[1]))[:, 0]
