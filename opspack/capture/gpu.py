"""The streams and the memory pool of one graphed step."""

import contextlib
import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from opspack.runtime import driver

_BATCHES_AHEAD = 2


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device, self._api = device, driver.api()
        self._side, self._copying = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._last = torch.cuda.current_stream(device)
        self._uploads: deque[torch.cuda.Event] = deque()
        self._open: torch.cuda.CUDAGraph | None = None
        self._anchor: torch.cuda.CUDAGraph | None = None  # A pool cannot be used again once its last graph is gone.

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Calls share buffers, so each waits for the one before, whatever their streams."""
        with torch.cuda.device(self.device):
            if (stream := torch.cuda.current_stream()) != self._last:
                stream.wait_stream(self._last)
                self._last = stream
            yield

    def upload(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Copies those on the host while earlier steps still run. Their memory may be reused once this returns."""
        if all(tensor.device == self.device for tensor in tensors):
            return tensors
        self._uploads.append(self._last.record_event())
        if len(self._uploads) > _BATCHES_AHEAD:  # Or a fast host would fill the GPU with batches.
            self._uploads.popleft().synchronize()
        with torch.cuda.stream(self._copying):
            copies = [tensor.to(self.device, non_blocking=True) if tensor.is_cpu else tensor for tensor in tensors]
        self._copying.synchronize()
        for copy, tensor in zip(copies, tensors, strict=True):
            if copy is not tensor:
                copy.record_stream(self._last)
        return [copy.to(self.device) for copy in copies]

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """On the stream that captures. Autograd and cuBLAS keep state for each stream, which a warm-up must make."""
        self._side.wait_stream(self._last)
        try:
            with torch.cuda.stream(self._side):
                yield
        finally:
            self._last.wait_stream(self._side)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Callable[[], Callable[[], None] | None]]:
        """Gives `cut`, which returns the replay of what was queued since the last cut, or `None` if nothing was."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The pool cannot take the warm-up's memory, and a capture cannot free it.
        collects = gc.isenabled()
        gc.disable()  # Destroying another graph would end this capture.
        try:
            with torch.cuda.stream(self._side):
                if self._anchor is None:
                    self._begin()
                    self._anchor = self._abandon()
                self._begin()
                try:
                    yield self._cut
                finally:
                    self._abandon()
        finally:
            if collects:
                gc.enable()

    def _begin(self) -> None:
        graph, pool = torch.cuda.CUDAGraph(), None if self._anchor is None else self._anchor.pool()
        graph.capture_begin(pool, capture_error_mode="thread_local")  # A loader's thread may go on pinning memory.
        self._open = graph

    def _cut(self) -> Callable[[], None] | None:
        graph = self._open
        assert graph is not None
        _, status, _, _, *_, last_nodes = self._api.cuStreamGetCaptureInfo(self._side.cuda_stream)
        if status == self._api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE and not last_nodes:
            return None
        graph.capture_end()
        self._open = None
        self._begin()
        return graph.replay

    def _abandon(self) -> torch.cuda.CUDAGraph | None:
        """torch restores its allocators and generators only when a capture ends well, so an empty one is ended."""
        graph, self._open = self._open, None
        if graph is not None:
            api, stream = self._api, self._side.cuda_stream
            failed, discarded = api.cuStreamEndCapture(stream)
            if not failed:
                api.cuGraphDestroy(discarded)
            driver.checked(api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
        return graph
