"""Guard zones behind the tensors that a torch function allocates for itself.

Most launchers make their own output, so a store with no mask never reaches the checker's buffers.
"""

import contextlib
import sys
import traceback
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


class StrayWrite(Exception):
    """The call wrote into a guard zone."""


class _Guarded(NamedTuple):
    tensor: Any
    shape: list[int]
    zone: Any
    where: str


@contextlib.contextmanager
def guarding_allocations(device: str, wait: Callable[[], None]) -> Iterator[None]:
    """Raises StrayWrite at the end. `wait` waits for the GPU."""
    if has_compiled():  # torch.compile would compile each shape again for the mode below
        yield
        return
    torch = import_torch()
    allocators = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
    allocators |= {torch.zeros, torch.zeros_like, torch.Tensor.new_zeros}
    guarded: list[_Guarded] = []

    def guard(tensor: Any) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.requires_grad or tensor.device.type != device.partition(":")[0]:
            return
        size = tensor.untyped_storage().nbytes()
        held = sum(one.zone.storage_offset() for one in guarded)
        if size == 0 or len(guarded) == _MOST_TENSORS or held + size > _MOST_BYTES:
            return
        memory = torch.full([size + _GUARD_BYTES], _POISON, dtype=torch.uint8, device=tensor.device)
        memory[:size] = memory.new_empty(0).set_(tensor.untyped_storage())
        tensor.set_(memory.untyped_storage(), 0, tensor.shape, tensor.stride())
        caller = traceback.extract_stack(sys._getframe(2), limit=1)[0]
        where = f"{Path(caller.filename).name}:{caller.lineno}"
        guarded.append(_Guarded(tensor, list(tensor.shape), memory[size:], where))

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
        def __torch_function__(
            self, function: Any, kinds: Any, args: Any = (), options: Any = None
        ) -> Any:
            options = options or {}
            result = function(*args, **options)
            if torch.compiler.is_compiling() or function not in allocators:
                return result
            if not _is_special(torch, options):
                guard(result)
            return result

    with Mode():
        yield
    wait()
    for tensor, shape, zone, where in guarded:
        # A tensor that was resized may have grown into its zone.
        if list(tensor.shape) == shape and bool((zone != _POISON).any()):
            raise StrayWrite(f"the kernel wrote past the end of the tensor {shape} from {where}")


def _is_special(torch: Any, options: dict[str, Any]) -> bool:
    """Whether the tensor is not new, or must stay where it is."""
    in_graph = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(in_graph or options.get("out") is not None or options.get("pin_memory"))
