"""Device selection, device capabilities and memory release."""

import ctypes
import gc
import os
import platform

import torch
from torch.utils._triton import has_triton

from la3d.errors import InputError
from la3d.utils.disk_cache import get_cache_directory

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    """Return the device `name`; `auto` prefers CUDA. Raise InputError if it is unavailable."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error


def supports_compilation(device: torch.device) -> bool:
    """Return whether `torch.compile` supports `device`. A Jetson's torch may lack Triton."""
    return device.type == "cuda" and has_triton()


def trim_heap() -> None:
    """Return freed heap memory, which glibc otherwise retains, to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_memory() -> None:
    """Collect garbage, and release unused GPU and heap memory."""
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def set_kernel_cache_directory() -> None:
    """Cache compiled kernels in la3d's cache directory, since a reboot clears torch's default."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(get_cache_directory("kernels"))


def has_int4(device: torch.device) -> bool:
    """Return whether `device` is an Ampere or later GPU."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def has_packed_float16(device: torch.device) -> bool:
    """Return whether `device` is a CPU with FBGEMM's float16 kernels."""
    return device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")


def has_fp8(device: torch.device) -> bool:
    """Return whether `device` is an Ada, Hopper or later GPU, and Triton is installed."""
    return supports_compilation(device) and torch.cuda.get_device_capability(device) >= (8, 9)


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float32, which beats emulation."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def get_inference_dtype(device: torch.device) -> torch.dtype:
    """Like `get_fastest_dtype`, but float16 on older GPUs: its range suffices for inference."""
    dtype = get_fastest_dtype(device)
    return torch.float16 if device.type == "cuda" and dtype == torch.float32 else dtype


def get_dtype_name(dtype: torch.dtype) -> str:
    """Return the name of `dtype` without its module, such as `float32`."""
    return str(dtype).removeprefix("torch.")
