"""Seeing which kernels a call launches, with torch's profiler. It covers both CUDA and ROCm.

The profiler adds about 4 ms to each case, on an H100 with torch 2.11.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from ._arrays import import_torch
from ._patching import replaced


@contextlib.contextmanager
def recording_kernels(symbols: set[str]) -> Iterator[None]:
    """Adds the kernels' names to `symbols`, or none if the profiler is missing or in use."""
    torch = import_torch()
    running: list[Any] = []

    def stop() -> None:
        with contextlib.suppress(Exception):
            profile = running.pop()
            profile.use_device = None  # or it waits for the GPU, and after a fault never stops
            profile.__exit__(None, None, None)
            on_gpu = torch.autograd.DeviceType.CUDA
            events = profile.kineto_results.events()
            symbols.update(
                x.name() for x in events if x.device_type() == on_gpu and not x.is_user_annotation()
            )

    def give_way(profile: Any) -> Any:
        """There is one profiler in a process, and the function wants it."""
        stop()
        symbols.clear()
        return prepare(profile)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            profiler = torch.autograd.profiler
            if not profiler._is_profiler_enabled and not torch.autograd._profiler_enabled():
                prepare = profiler.profile._prepare_trace
                own = profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)
                running.append(own.__enter__())
                stack.callback(stop)
                stack.enter_context(replaced(profiler.profile, "_prepare_trace", give_way))
        yield
        torch.cuda.synchronize()
