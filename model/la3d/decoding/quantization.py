"""Linear projections with full-precision or quantized weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from la3d.errors import InputError
from la3d.runtime.devices import has_int4, has_packed_float16

FP8_DTYPE = torch.float8_e4m3fn
INT4_GROUP_SIZE = 64  # weights that share a scale and a zero point
MAX_WEIGHT_MEMORY_FRACTION = 0.7  # of a GPU's memory; above it, `auto` selects int4


class Projection(nn.Module):
    """Linear layers that share an (n, width) input, merged into one matrix product."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        self.register_buffer("weight", torch.cat([layer.weight for layer in layers]))
        self.register_buffer("bias", torch.cat(biases) if biases else None)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


def _quantize_to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quantized `matrix` and its (rows, 1) scales."""
    row_maxima = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12)
    scales = row_maxima / torch.finfo(FP8_DTYPE).max
    return (matrix / scales).to(FP8_DTYPE), scales


class Fp8Projection(Projection):
    """Stores fp8 weights with one scale for each row. It is fast only when compiled."""

    scales: Tensor

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__(*layers)
        self.weight, scales = _quantize_to_fp8(self.weight)
        self.register_buffer("scales", scales.T)

    def forward(self, inputs: Tensor) -> Tensor:
        if len(inputs) == 1:  # bound by memory bandwidth, so quantizing the input gains nothing
            product = ((self.weight.float() * inputs).sum(dim=1) * self.scales).to(inputs.dtype)
        else:
            quantized_inputs, input_scales = _quantize_to_fp8(inputs)
            product = torch._scaled_mm(
                quantized_inputs,
                self.weight.T,
                input_scales,
                self.scales,
                out_dtype=inputs.dtype,
                use_fast_accum=True,
            )
        return product if self.bias is None else product + self.bias


class Int4Projection(Projection):
    """Stores group-wise int4 weights for PyTorch's tinygemm kernels."""

    scales_and_zeros: Tensor

    def __init__(self, *layers: nn.Linear) -> None:
        """Raise InputError if the kernels do not support the shape of the merged weight."""
        super().__init__(*layers)
        if self.weight.shape[0] % 16 or self.weight.shape[1] % INT4_GROUP_SIZE:
            raise InputError(
                f"int4 needs weight shapes that are multiples of (16, {INT4_GROUP_SIZE}), "
                f"not {tuple(self.weight.shape)}"
            )
        groups = self.weight.float().unflatten(1, (-1, INT4_GROUP_SIZE))
        minima, maxima = groups.aminmax(dim=2, keepdim=True)
        scales = ((maxima - minima) / 15).clamp(min=1e-8)
        levels = ((groups - minima) / scales).round().flatten(1).int()
        scales_and_zeros = torch.cat([scales, minima + 8 * scales], dim=2).transpose(0, 1)
        scales_and_zeros = scales_and_zeros.to(self.weight.dtype).contiguous()
        self.register_buffer("scales_and_zeros", scales_and_zeros)
        if levels.is_cuda:
            packed_levels = (levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8)
            self.weight = torch._convert_weight_to_int4pack(packed_levels, INT4_GROUP_SIZE // 16)
        else:
            self.weight = torch._convert_weight_to_int4pack_for_cpu(levels, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        matmul = torch._weight_int4pack_mm if inputs.is_cuda else torch._weight_int4pack_mm_for_cpu
        product = matmul(inputs.contiguous(), self.weight, INT4_GROUP_SIZE, self.scales_and_zeros)
        return product if self.bias is None else product + self.bias


class Float16Projection(Projection):
    """Stores float16 weights for a CPU, and accumulates in float32."""

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__(*layers)
        self._packed_weight = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)
        del self.weight

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16.default(inputs, self._packed_weight)


QUANTIZED_PROJECTIONS = {"fp8": Fp8Projection, "int4": Int4Projection, "float16": Float16Projection}


def select_precision(model: nn.Module, device: torch.device) -> str:
    """Resolve `auto` to `full` or a key of QUANTIZED_PROJECTIONS, for `model` on `device`."""
    parameters = list(model.parameters())
    if has_packed_float16(device) and parameters[0].dtype == torch.float32:
        return "float16"
    if has_int4(device):
        weight_bytes = sum(parameter.nbytes for parameter in parameters)
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        if weight_bytes > MAX_WEIGHT_MEMORY_FRACTION * total_bytes:
            return "int4"
    return "full"
