"""Capturing a call in a CUDA or HIP graph, as serving engines do, to replay it on other data."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ._arrays import import_torch


class Graph:
    """Holds one captured call at a time, on the current GPU."""

    def __init__(self) -> None:
        self._cuda = import_torch().cuda
        self._stream = self._cuda.Stream()
        self._graph: Any = None
        self._result: Any = None

    def warm_up(self, call: Callable[[], Any]) -> None:
        """What a library sets up for each stream must be set up for real, and not in the graph."""
        trees = sys.modules.get("torch._inductor.cudagraph_trees")
        if trees and trees.get_manager(self._cuda.current_device(), False):
            raise RuntimeError("torch.compile makes graphs of its own in this process")
        with self._cuda.stream(self._stream):
            call()
        self._cuda.synchronize()

    def capture(self, call: Callable[[], Any]) -> None:
        """Raises what the function or the capture did."""
        self.discard()
        graph, pool = self._cuda.CUDAGraph(), self._cuda.graph_pool_handle()
        with warnings.catch_warnings(), self._cuda.stream(self._stream):
            warnings.simplefilter("ignore")  # that the graph is empty, which its replay will show
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with self._refusing_waits():
                    result = call()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self._end(graph, pool)
                raise
            self._end(graph, pool)
        self._cuda.synchronize()  # for any kernel that ran at once, on another stream
        self._graph, self._result = graph, result

    def replay(self) -> Any:
        """Returns what the captured call did, now with new values."""
        self._graph.replay()
        self._cuda.synchronize()
        return self._result

    def discard(self) -> None:
        if self._graph is not None:
            self._graph = self._result = None
            self._cuda.empty_cache()  # nothing else can use a graph's memory

    @contextlib.contextmanager
    def _refusing_waits(self) -> Iterator[None]:
        """torch then raises before it waits for the GPU, which would spoil the capture."""
        mode = self._cuda.get_sync_debug_mode()
        self._cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            self._cuda.set_sync_debug_mode(mode)

    def _end(self, graph: Any, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._recover(pool)
            raise

    def _recover(self, pool: Any) -> None:
        """After a spoilt capture, torch's allocator and generators act as if it were going on."""
        torch, device = import_torch(), self._cuda.current_device()
        for step in ("endAllocateToPool", "endAllocateCurrentStreamToPool", "releasePool"):
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(torch._C, f"_cuda_{step}")(device, pool)
        with contextlib.suppress(RuntimeError):  # a launch takes any error that is left over
            torch.zeros(1, device="cuda").add_(1)
        with contextlib.suppress(RuntimeError):
            empty = self._cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
