"""Running a function on tensors of many shapes, in batches of one shape each.

A forward pass is hundreds of small kernels, which take longer to launch than to execute. On a GPU, the pass over each
frequent batch shape is therefore captured as a CUDA graph, and the graphs are replayed on concurrent streams.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

type TensorDict = dict[str, Tensor]
type BatchFunction = Callable[[Tensor], TensorDict]  # takes a batch on the device, and must not synchronize with it

STREAM_COUNT = 8
MIN_CALLS_BEFORE_CAPTURE = 2  # a capture takes as long as several calls
_LAUNCH_LOCK = threading.Lock()  # a capturing stream would also capture another thread's kernels


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    static_input: Tensor
    static_outputs: TensorDict

    def replay(self, batch: Tensor) -> TensorDict:
        self.static_input.copy_(batch)
        self.graph.replay()
        return {name: output.clone() for name, output in self.static_outputs.items()}


class _StreamGraphCache:
    """A CUDA stream and its graphs by input shape. They never run concurrently, so they share one memory pool."""

    def __init__(self, function: BatchFunction, device: torch.device) -> None:
        self._function = function
        self.stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._call_counts = Counter[torch.Size]()
        self._graphs: dict[torch.Size, _CapturedGraph] = {}

    def run_batch(self, batch: Tensor) -> TensorDict:
        with torch.cuda.stream(self.stream):
            if batch.shape in self._graphs:
                return self._graphs[batch.shape].replay(batch)
            outputs = self._function(batch)  # this also loads the kernels, which is not allowed during a capture
            self._call_counts[batch.shape] += 1
            free_bytes, total_bytes = torch.cuda.mem_get_info()
            if self._call_counts[batch.shape] >= MIN_CALLS_BEFORE_CAPTURE and free_bytes > total_bytes / 2:
                self._graphs[batch.shape] = self._capture_graph(torch.empty_like(batch))
            return outputs

    def _capture_graph(self, static_input: Tensor) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        # The `torch.cuda.graph` context manager would synchronize the device and empty the allocator's cache.
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        try:
            return _CapturedGraph(graph, static_input, self._function(static_input))
        finally:
            graph.capture_end()


class BatchRunner:
    """Applies `function` to batches of equally shaped tensors, without gradients. It is thread-safe."""

    def __init__(self, function: BatchFunction, device: torch.device, max_batch_size: int = 16) -> None:
        self._function = function
        self._device = device
        self._max_batch_size = max_batch_size
        self._caches = [
            _StreamGraphCache(function, device) for _ in range(STREAM_COUNT if device.type == "cuda" else 0)
        ]
        self._cache_by_shape: defaultdict[torch.Size, _StreamGraphCache] = defaultdict(
            lambda: self._caches[len(self._cache_by_shape) % STREAM_COUNT]
        )

    @torch.no_grad()
    def __call__(self, tensors: Sequence[Tensor]) -> list[tuple[list[int], TensorDict]]:
        """Return, for each batch, the indices of its members in `tensors` and the function's outputs.

        As with any torch operation, the caller may use or free the inputs and outputs at once, on its current stream.
        """
        batches = [
            (indices, self._stack_on_device([tensors[index] for index in indices]))
            for indices in self._group_by_shape(tensors)
        ]
        if not self._caches:
            return [(indices, self._function(batch)) for indices, batch in batches]
        with _LAUNCH_LOCK:
            caller_stream = torch.cuda.current_stream(self._device)
            streams = {self._cache_by_shape[batch.shape].stream for _, batch in batches}
            for stream in streams:
                stream.wait_stream(caller_stream)
            try:
                results = [(indices, self._cache_by_shape[batch.shape].run_batch(batch)) for indices, batch in batches]
            finally:
                # This also keeps the caller's stream, which allocated `batches`, from reusing their memory too early.
                for stream in streams:
                    caller_stream.wait_stream(stream)
        # The outputs were allocated on other streams, which could otherwise reuse the memory of a freed output while
        # kernels that read it are still queued on the caller's stream.
        for _, outputs in results:
            for output in outputs.values():
                output.record_stream(caller_stream)
        return results

    def _group_by_shape(self, tensors: Sequence[Tensor]) -> Iterator[list[int]]:
        """Yield the indices of each batch. On a GPU, batch sizes are powers of two, to limit the number of graphs."""
        indices_by_shape = defaultdict(list)
        for index, tensor in enumerate(tensors):
            indices_by_shape[tensor.shape].append(index)
        for indices in indices_by_shape.values():
            while indices:
                available_size = 1 << (len(indices).bit_length() - 1) if self._caches else len(indices)
                batch_size = min(self._max_batch_size, available_size)
                yield indices[:batch_size]
                indices = indices[batch_size:]

    def _stack_on_device(self, tensors: list[Tensor]) -> Tensor:
        """Stack `tensors` with their strides preserved, so that each one is a single memory copy."""
        shape = (len(tensors), *tensors[0].shape)
        strides = (tensors[0].numel(), *tensors[0].stride())
        batch = tensors[0].new_empty_strided(shape, strides, device=self._device)
        torch._foreach_copy_(batch.unbind(), tensors, non_blocking=True)
        return batch
