"""Guard zones behind the tensors that a torch function allocates for itself.

Most launchers make their own output, so a store with no mask never reaches the checker's buffers.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ._arrays import import_torch
from ._dynamo import has_compiled

_GUARD_BYTES = 1 << 14
_POISON = 0xA5
# Guarded tensors cannot be freed until the call ends.
_MOST_TENSORS = 32
_MOST_BYTES = 1 << 30

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty"}
_ALLOCATORS |= {"zeros", "zeros_like", "new_zeros"}
# These would show the function that a tensor's storage is longer than it asked for.
_USES_OF_STORAGE = {"untyped_storage", "storage", "_typed_storage", "resize_", "resize_as_", "set_"}


class StrayWrite(Exception):
    """The call wrote into a guard zone."""


class _Guarded(NamedTuple):
    memory: Any  # the tensor's bytes, and then the zone
    size: int
    name: str


class _Guards:
    def __init__(self, device: str) -> None:
        self._torch = import_torch()
        self._device_type = device.partition(":")[0]
        self.guarded: list[_Guarded] = []

    def call(self, function: Any, args: Any, options: dict[str, Any]) -> Any:
        """In place of each call of torch's."""
        name = getattr(function, "__name__", "")
        if not self._is_eager():
            return function(*args, **options)
        if name in _USES_OF_STORAGE:
            self._release(args[0])
        out = options.get("out")
        for tensor in out if isinstance(out, tuple | list) else [out]:
            self._release(tensor)  # torch may resize it
        result = function(*args, **options)
        if name in _ALLOCATORS and out is None and not options.get("pin_memory"):
            self._guard(result)
        return result

    def _is_eager(self) -> bool:
        """Under a transform, a tracer or a capture, a tensor is not plain memory."""
        torch = self._torch
        return not (
            torch._C._functorch.peek_interpreter_stack() is not None
            or torch._C._len_torch_dispatch_stack() > 0
            or torch.jit.is_tracing()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _is_plain(self, tensor: Any) -> bool:
        is_dense = type(tensor) is self._torch.Tensor and tensor.layout == self._torch.strided
        return is_dense and not tensor.requires_grad and tensor.device.type == self._device_type

    def _guard(self, tensor: Any) -> None:
        if not self._is_plain(tensor) or len(self.guarded) == _MOST_TENSORS:
            return
        size = tensor.untyped_storage().nbytes()
        if size == 0 or size + sum(one.size for one in self.guarded) > _MOST_BYTES:
            return
        memory = tensor.new_full([size + _GUARD_BYTES], _POISON, dtype=self._torch.uint8)
        memory[:size] = memory.new_empty(0).set_(tensor.untyped_storage())
        tensor.set_(memory.untyped_storage(), 0, tensor.shape, tensor.stride())
        caller = sys._getframe(3)
        where = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
        self.guarded.append(_Guarded(memory, size, f"{list(tensor.shape)} from {where}"))

    def _release(self, tensor: Any) -> None:
        """Gives a guarded tensor's storage its own length back, and keeps a copy of the zone."""
        for at, (memory, size, name) in enumerate(self.guarded if self._is_plain(tensor) else []):
            if memory.data_ptr() == tensor.untyped_storage().data_ptr():
                self.guarded[at] = _Guarded(memory[size:].clone(), 0, name)
                memory.untyped_storage().resize_(size)


@contextlib.contextmanager
def guarding_allocations(device: str, wait: Callable[[], None]) -> Iterator[None]:
    """Raises StrayWrite at the end. `wait` waits for the GPU."""
    if has_compiled():  # torch.compile would compile each shape again for the mode below
        yield
        return
    torch, guards = import_torch(), _Guards(device)

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
        def __torch_function__(
            self, function: Any, kinds: Any, args: Any = (), options: Any = None
        ) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **(options or {}))
            return guards.call(function, args, options or {})

    with Mode():
        yield
    wait()
    for memory, size, name in guards.guarded:
        if bool((memory[size:] != _POISON).any()):
            raise StrayWrite(f"the kernel wrote past the end of the tensor {name}")
