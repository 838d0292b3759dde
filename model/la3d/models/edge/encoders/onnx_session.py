"""ONNX Runtime sessions for the encoders on a CPU, from a cache of mostly int8 graphs."""

import logging
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from la3d.errors import InputError
from la3d.models.edge.encoders import pretrained
from la3d.runtime.devices import trim_heap
from la3d.utils.disk_cache import CacheWriter, acquire_writer, get_cache_directory, verify_entry

HAS_INT8 = find_spec("onnxruntime") is not None  # its wheels lag behind new Python versions
if HAS_INT8:
    import onnxruntime

CONVERSION_VERSION = 3  # increment it to invalidate cached graphs
CONVERTER_MODULE = "la3d.models.edge.encoders.onnx_conversion"
INT8_PARTS = ("detr", "dino", "siglip_vision", "siglip_text")
FLOAT_PARTS = ("dino_crops", "siglip_head")  # int8 crops would cost a point of AP3D
PARTS = INT8_PARTS + FLOAT_PARTS

_session_executor = ThreadPoolExecutor(1)  # sessions are created while Python builds the model


def get_graph_path(part: str) -> Path:
    """Return the cache path of `part`, which changes with the converter, runtime and weights."""
    cache_key = (CONVERSION_VERSION, onnxruntime.__version__, *pretrained.SOURCES)
    digest = sha256(repr(cache_key).encode()).hexdigest()[:12]
    return get_cache_directory("int8") / f"{part}-{digest}.onnx"


def get_input_name(index: int) -> str:
    """Return the name of a graph's input at `index`."""
    return f"input_{index}"


def get_entry_paths(part: str) -> tuple[Path, Path]:
    """Return the cache paths of the graph of `part` and of its external weights."""
    path = get_graph_path(part)
    return path, path.with_suffix(".weights")


def _convert_invalid_parts(writer: CacheWriter) -> None:
    """Convert in a child process, which isolates the converter's memory and log output."""
    invalid_parts = [part for part in PARTS if not verify_entry(get_entry_paths(part))]
    if not invalid_parts:  # another process converted them while this one waited for the lock
        return
    for source in pretrained.SOURCES:  # in the parent, where progress and errors are visible
        pretrained.download_encoder(source)
    logging.getLogger("la3d").warning(
        "Converting encoders to int8, since the cache has no valid copy of: %s",
        ", ".join(invalid_parts),
    )
    process = writer.run_module(CONVERTER_MODULE, invalid_parts)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise ChildProcessError(f"the converter exited with {process.returncode}: {last_line}")


def ensure_converted(part: str) -> None:
    """Verify the files of `part`. If they are invalid, convert all invalid parts.

    Raises:
        InputError: Conversion is needed and fails, or the cache is not writable.
    """
    if verify_entry(get_entry_paths(part)):  # without the lock: a valid cache may be read-only
        return
    directory = get_graph_path(part).parent
    try:
        with acquire_writer(directory) as writer:
            _convert_invalid_parts(writer)
    except OSError as error:
        raise InputError(
            f"the int8 encoder {part} is missing or corrupt, and cannot be written to {directory} "
            f"({error}); run `la3d fetch` with write access to it, or use the precision `full`"
        ) from error


def _create_session(part: str, thread_count: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise quantization is moved before DETR's max pooling, which is slow in uint8.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # An arena never shrinks. Only DETR's buffers are too large for malloc to reuse.
    options.enable_cpu_mem_arena = part == "detr"
    session = onnxruntime.InferenceSession(get_graph_path(part), options, ["CPUExecutionProvider"])
    trim_heap()
    return session


class OnnxSession:
    """Runs one of PARTS on CPU tensors, converting it first if necessary."""

    def __init__(self, part: str) -> None:
        ensure_converted(part)
        self._session = _session_executor.submit(_create_session, part, torch.get_num_threads())
        self._is_quantized = part in INT8_PARTS

    def __call__(self, batch: Tensor, *shared_inputs: Tensor) -> Tensor:
        """Return the graph's output for `batch`. `shared_inputs` apply to all of its samples."""
        # An int8 batch would share one scale, making each result depend on the other samples.
        batches = batch.split(1) if self._is_quantized else [batch]
        return torch.cat([self._run_graph(samples, *shared_inputs) for samples in batches])

    def _run_graph(self, *inputs: Tensor) -> Tensor:
        input_feed = {
            get_input_name(index): tensor.contiguous().numpy()
            for index, tensor in enumerate(inputs)
        }
        return torch.from_numpy(self._session.result().run(None, input_feed)[0])
