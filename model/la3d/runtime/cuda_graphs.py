"""CUDA graph capture and replay, since kernel launches dominate run time at batch size 1."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

MAX_GRAPHS = 128  # for each function; the least recently used one is evicted

_graphs_disabled = ContextVar("graphs_disabled", default=False)
_graph_lock = Lock()  # a process captures one graph at a time, and replays share static buffers


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_output: Tensor


@contextmanager
def disable_cuda_graphs() -> Iterator[None]:
    """Run every `CudaGraphRunner` eagerly within this context."""
    token = _graphs_disabled.set(True)
    try:
        yield
    finally:
        _graphs_disabled.reset(token)


def uses_cuda_graphs(tensor: Tensor) -> bool:
    """Return whether a `CudaGraphRunner` would replay a graph for `tensor`."""
    return tensor.is_cuda and not _graphs_disabled.get()


def round_up_to_power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least the positive `count`."""
    return 1 << (count - 1).bit_length()


def pad_batch(batch: Tensor) -> Tensor:
    """Zero-pad the first axis to a power of two under CUDA graphs, so that few graphs suffice."""
    padding = round_up_to_power_of_two(len(batch)) - len(batch) if uses_cuda_graphs(batch) else 0
    return torch.cat([batch, batch.new_zeros(padding, *batch.shape[1:])]) if padding else batch


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaGraphRunner:
    """Wraps a tensor function. On CUDA, it captures one graph for each set of shapes and options.

    The function must be idempotent, and must not read tensor values on the host.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._graphs: dict[Hashable, _CapturedGraph] = {}

    def __call__(self, *tensors: Tensor, **options: Hashable) -> Tensor:
        if not uses_cuda_graphs(tensors[0]):
            return self._function(*tensors, **options)
        with _graph_lock, torch.inference_mode(), torch.cuda.device(tensors[0].device):
            key = (*(tensor.shape for tensor in tensors), *options.items())
            captured = self._graphs.pop(key, None) or self._capture_graph(tensors, options)
            self._graphs[key] = captured  # reinserted last, as the most recently used
            if len(self._graphs) > MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            for static_input, tensor in zip(captured.static_inputs, tensors, strict=True):
                static_input.copy_(tensor)
            captured.graph.replay()
            return captured.static_output.clone()

    def _capture_graph(
        self, tensors: tuple[Tensor, ...], options: dict[str, Hashable]
    ) -> _CapturedGraph:
        static_inputs = [tensor.clone() for tensor in tensors]
        graph = torch.cuda.CUDAGraph()
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        stream = _get_capture_stream(static_inputs[0].device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # CUDA libraries must initialize before the capture
            self._function(*static_inputs, **options)
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            static_output = self._function(*static_inputs, **options)
        return _CapturedGraph(graph, static_inputs, static_output)
