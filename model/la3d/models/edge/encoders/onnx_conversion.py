"""Exports the encoders to ONNX and quantizes them to int8, calibrated on synthetic images."""

import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import Tensor, nn

from la3d.core.categories import load_categories
from la3d.models.edge.encoders import dinov2, pretrained, siglip
from la3d.models.edge.encoders.detr import Detr, preprocess_detr_image
from la3d.models.edge.encoders.onnx_session import get_entry_paths, get_graph_path, get_input_name
from la3d.models.edge.encoders.preprocessing import resize_to_patch_grid
from la3d.runtime.devices import CPU
from la3d.utils.arrays import Array
from la3d.utils.disk_cache import commit_entry

FLOAT_NODE_SUBSTRINGS = ("/model/conv1/", "/layer1.0/", "/encoder/layer.0/", "/encoder/layers.0/")
"""The first layers stay in float32: they have the largest quantization error, and cost little."""
CALIBRATION_IMAGE_COUNT = 4
CALIBRATION_NAME_STRIDE = 150  # every such category name calibrates the text encoder
DINO_CALIBRATION_PATCH_COUNT = 200
MIN_WEIGHT_TO_BIAS_RATIO = 1e-4


def _draw_dead_leaves(seed: int, width: int = 640, height: int = 480) -> Array:
    """Draw the dead leaves model: overlapping discs, with the statistics of natural images."""
    rng = np.random.default_rng(seed)
    image = np.zeros((height, width, 3), np.uint8)
    radii = np.sort(3 / rng.uniform(0.01, 1, 40 * 3**seed) ** 0.9)[::-1]
    for radius in [width, *radii]:
        color = rng.uniform(0, 255) + rng.normal(0, 50, 3)
        center = (int(rng.integers(width)), int(rng.integers(height)))
        cv2.circle(image, center, int(radius), color.tolist(), cv2.FILLED, cv2.LINE_AA)
    return image


def _create_calibration_pixels(statistics: Any, patch_count: int, patch_size: int) -> list[Tensor]:
    samples = []
    for seed in range(CALIBRATION_IMAGE_COUNT):
        image = resize_to_patch_grid(_draw_dead_leaves(seed), patch_count, patch_size)
        samples.append(pretrained.normalize_images([image], statistics, CPU))
    return samples


class _SmoothedLinear(nn.Module):
    """Moves half of each input channel's range into the weights, as SmoothQuant does.

    Otherwise a few outlier channels would leave the others only one or two bits.
    """

    def __init__(self, linear: nn.Linear, input_peaks: Tensor) -> None:
        super().__init__()
        # A channel that is inactive in calibration may be active on a real image.
        input_peaks = input_peaks.clamp(min=input_peaks.median() + 1e-3)
        self.gains = (linear.weight.abs().amax(dim=0) / input_peaks).sqrt() + 1e-9
        linear.weight = nn.Parameter(linear.weight / self.gains, requires_grad=False)
        self.linear = linear

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs * self.gains)


class _MethodModule(nn.Module):
    """Exposes a method of `model` as `forward`, for export."""

    def __init__(self, model: nn.Module, method_name: str) -> None:
        super().__init__()
        self.model = model
        self._method_name = method_name

    def forward(self, *inputs: Tensor) -> Tensor:
        return getattr(self.model, self._method_name)(*inputs)


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Tensor]) -> None:
        self._feeds = ({get_input_name(0): sample.contiguous().numpy()} for sample in samples)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def _smooth_linear_layers(model: nn.Module, encoder: nn.Module, samples: list[Tensor]) -> None:
    """Replace the linear layers of `encoder`, calibrated by running `model` on `samples`."""
    linears = {
        name: module for name, module in encoder.named_modules() if isinstance(module, nn.Linear)
    }
    input_peaks: dict[nn.Module, Tensor] = {}

    def record_peak(linear: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        peak = inputs[0].abs().flatten(0, -2).amax(dim=0)
        input_peaks[linear] = peak.maximum(input_peaks.get(linear, peak))

    hooks = [linear.register_forward_pre_hook(record_peak) for linear in linears.values()]
    for sample in samples:
        model(sample)
    for hook, (name, linear) in zip(hooks, linears.items(), strict=True):
        hook.remove()
        encoder.set_submodule(name, _SmoothedLinear(linear, input_peaks[linear]))


def _export_graph(
    model: nn.Module, inputs: list[Tensor], dynamic_axes: list[list[int]], path: Path
) -> None:
    """Export with constant folding, which fuses each batch norm into its convolution."""
    traced_path = path.with_name("traced.onnx")
    input_names = [get_input_name(index) for index in range(len(inputs))]
    torch.onnx.export(
        model.eval(),
        tuple(inputs),
        traced_path,
        input_names=input_names,
        dynamic_axes=dict(zip(input_names, dynamic_axes, strict=True)),
        opset_version=20,
        dynamo=False,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(traced_path, options, ["CPUExecutionProvider"])


def _list_quantizable_nodes(path: Path, *op_types: str) -> list[str]:
    names = (node.name for node in onnx.load(path).graph.node if node.op_type in op_types)
    return [name for name in names if not any(text in name for text in FLOAT_NODE_SUBSTRINGS)]


def _fix_dead_channels(path: Path) -> None:
    """Raise near-zero convolution weights, whose int32 biases overflow in older quantizers."""
    model = onnx.load(path)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Conv" and len(node.input) == 3:
            _, weight_name, bias_name = node.input
            weight = numpy_helper.to_array(tensors[weight_name]).copy()
            bias = numpy_helper.to_array(tensors[bias_name])
            min_weight = MIN_WEIGHT_TO_BIAS_RATIO * np.abs(bias)
            is_dead = np.abs(weight).max(axis=(1, 2, 3)) < min_weight
            weight[is_dead, 0, 0, 0] = min_weight[is_dead]
            tensors[weight_name].CopyFrom(numpy_helper.from_array(weight, weight_name))
    onnx.save(model, path)


def _export_int8_transformer(
    model: nn.Module, encoder: nn.Module, samples: list[Tensor], dynamic_axes: list[int], path: Path
) -> None:
    """Export `model`, with the matrix products of its submodule `encoder` in dynamic int8."""
    _smooth_linear_layers(model, encoder, samples)
    _export_graph(model, samples[:1], [dynamic_axes], path)
    node_names = [name for name in _list_quantizable_nodes(path, "MatMul") if "/encoder/" in name]
    # These inputs center on 128, unlike a ReLU's, so AVX2's sums overflow without reduce_range.
    quantization.quantize_dynamic(
        path, path, ["MatMul"], nodes_to_quantize=node_names, per_channel=True, reduce_range=True
    )


def _export_detr(path: Path) -> None:
    """Quantize only the backbone: the transformer is fast, and its boxes are sensitive to error."""
    model = Detr(pretrained.DETR, CPU, torch.float32)
    model.hf_model.set_attn_implementation("eager")  # its graph has fewer guards
    images = map(_draw_dead_leaves, range(CALIBRATION_IMAGE_COUNT))
    samples = [preprocess_detr_image(image, CPU) for image in images]
    _export_graph(model, [samples[0][..., :64, :96]], [[2, 3]], path)
    _fix_dead_channels(path)
    node_names = _list_quantizable_nodes(path, "Conv", "Add", "Relu")  # pooling is faster in float
    quantization.quantize_static(
        path,
        path,
        _CalibrationReader(samples),
        quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_quantize=[name for name in node_names if "backbone" in name],
        per_channel=True,
    )


def _export_dino(path: Path) -> None:
    model = dinov2.Dino(pretrained.DINO, CPU, torch.float32)
    samples = _create_calibration_pixels(
        pretrained.IMAGENET_STATISTICS, DINO_CALIBRATION_PATCH_COUNT, dinov2.PATCH_SIZE
    )
    _export_int8_transformer(model, model.hf_model.encoder, samples, [2, 3], path)


def _export_dino_crops(path: Path) -> None:
    model = dinov2.Dino(pretrained.DINO, CPU, torch.float32)
    pixels = torch.zeros(2, 3, dinov2.CROP_SIZE_PX, dinov2.CROP_SIZE_PX)
    _export_graph(model, [pixels], [[0]], path)


def _export_siglip_vision(path: Path) -> None:
    model = siglip.Siglip(pretrained.SIGLIP, CPU, torch.float32)
    samples = _create_calibration_pixels(
        pretrained.SIGLIP_STATISTICS, siglip.IMAGE_PATCH_COUNT, siglip.PATCH_SIZE
    )
    encoder = model.hf_model.vision_model.encoder
    _export_int8_transformer(_MethodModule(model, "encode_pixels"), encoder, samples, [2, 3], path)


def _export_siglip_text(path: Path) -> None:
    model = siglip.Siglip(pretrained.SIGLIP, CPU, torch.float32)
    names = list(load_categories())[::CALIBRATION_NAME_STRIDE]
    samples = list(siglip.tokenize_phrases(siglip.load_tokenizer(), names).split(1))
    encoder = model.hf_model.text_model.encoder
    _export_int8_transformer(_MethodModule(model, "encode_tokens"), encoder, samples, [1], path)


def _export_siglip_head(path: Path) -> None:
    model = siglip.Siglip(pretrained.SIGLIP, CPU, torch.float32)
    inputs = [torch.zeros(2, 5, siglip.EMBEDDING_WIDTH), torch.zeros(3, 5)]
    _export_graph(_MethodModule(model, "pool_patches"), inputs, [[0, 1], [0, 1]], path)


EXPORTERS: dict[str, Callable[[Path], None]] = {
    "detr": _export_detr,
    "dino": _export_dino,
    "dino_crops": _export_dino_crops,
    "siglip_vision": _export_siglip_vision,
    "siglip_text": _export_siglip_text,
    "siglip_head": _export_siglip_head,
}


def save_graph(graph: onnx.ModelProto, part: str, staging_directory: Path) -> None:
    """Write `graph` to `staging_directory`, then commit it as the cache entry of `part`.

    The weights go in a separate file, which is memory-mapped, so unused ones take no memory.
    """
    graph_path, weights_path = (staging_directory / path.name for path in get_entry_paths(part))
    onnx.save(graph, graph_path, "protobuf", save_as_external_data=True, location=weights_path.name)
    shutil.copymode(graph_path, weights_path)  # onnx makes it readable only by its owner
    commit_entry([graph_path, weights_path], get_graph_path(part).parent)


@torch.no_grad()
def convert_part(part: str) -> None:
    """Export `part`, a key of EXPORTERS, to the cache."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "graph.onnx")
        EXPORTERS[part](path)
        save_graph(onnx.load(path), part, Path(directory))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        convert_part(argument)
