"""numpy arrays and torch tensors behind one interface. Elements only ever move as bytes."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from . import _core

_ALIGNMENT = 256

# torch, numpy and ml_dtypes agree on these spellings.
_SPELLINGS = {
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
    "e8m0": "float8_e8m0fnu",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    **{name: name for name in ("int8", "uint8", "int32", "int64")},
}
_NAMES = {spelling: name for name, spelling in _SPELLINGS.items()}
_NUMPY_DTYPES = {
    name: np.dtype(getattr(ml_dtypes, spelling, spelling)) for name, spelling in _SPELLINGS.items()
}


@functools.cache
def dtype_name(dtype: Any) -> str:
    """fp8check's name for a dtype of either framework, or the framework's if there is none."""
    spelling = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    return _NAMES.get(spelling, spelling)


class Numpy:
    name = "numpy"
    device = "cpu"

    def gpu(self) -> tuple[str, str] | None:
        return None

    def versions(self) -> dict[str, Any]:
        return {"numpy": np.__version__}

    def as_current(self) -> Any:
        return contextlib.nullcontext()

    def dtype(self, name: str) -> Any:
        return _NUMPY_DTYPES[name]

    def allocate(self, size: int) -> Any:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size]

    def upload(self, memory: Any, piece: Any) -> None:
        memory[: len(piece)] = piece

    def download(self, memory: Any, piece: Any) -> None:
        piece[:] = memory[: len(piece)]

    def view(
        self, memory: Any, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Any:
        return np.ndarray(shape, self.dtype(dtype), memory, offset, strides)

    def wait(self) -> None:
        pass

    def is_busy_recording(self) -> bool:
        return False

    def copy(self, array: Any) -> Any:
        return array.copy()

    def assign(self, target: Any, array: Any) -> None:
        target[...] = array

    def to_bytes(self, array: Any) -> Any:
        """A flat numpy array of uint8, which may share the memory."""
        flat = np.asarray(array).ravel()
        return (flat if flat.flags.aligned else flat.copy()).view(np.uint8)

    def from_bytes(self, dtype: str, shape: Sequence[int], data: Any) -> Any:
        return data.view(self.dtype(dtype)).reshape(shape)

    def is_finite(self, array: Any) -> bool:
        return bool(np.isfinite(array).all())


class Torch:
    name = "torch"

    def __init__(self, device: Any) -> None:
        self._torch = import_torch()
        try:
            self._device = self._torch.device(device)
        except RuntimeError as error:
            raise _core.Error(f"device {device!r} is not one of torch's: {error}") from None
        self.device = str(self._device)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu and (self._device.index or 0) >= self._torch.cuda.device_count():
            raise _core.Unavailable(f"torch finds no GPU '{device}' here")

    def gpu(self) -> tuple[str, str] | None:
        """The arch and the product name."""
        if not self._on_gpu:
            return None
        found = self._torch.cuda.get_device_properties(self._device)
        if self._torch.version.hip:
            return found.gcnArchName.partition(":")[0], found.name
        return f"sm_{found.major}{found.minor}", found.name

    def versions(self) -> dict[str, Any]:
        built = self._torch.version
        return {"torch": self._torch.__version__, "cuda": built.cuda, "hip": built.hip}

    def as_current(self) -> Any:
        """Triton and most libraries launch on the current GPU, wherever the tensors are."""
        return self._torch.cuda.device(self._device) if self._on_gpu else contextlib.nullcontext()

    def dtype(self, name: str) -> Any:
        if not hasattr(self._torch, _SPELLINGS[name]):
            raise _core.Unavailable(f"this torch has no {_SPELLINGS[name]}: pip install -U torch")
        return getattr(self._torch, _SPELLINGS[name])

    def allocate(self, size: int) -> Any:
        memory = self._torch.empty(size + _ALIGNMENT, dtype=self._torch.uint8, device=self._device)
        start = -memory.data_ptr() % _ALIGNMENT
        return memory[start : start + size]

    def upload(self, memory: Any, piece: Any) -> None:
        memory[: len(piece)].copy_(self._torch.frombuffer(piece, dtype=memory.dtype))

    def download(self, memory: Any, piece: Any) -> None:
        self._torch.frombuffer(piece, dtype=memory.dtype).copy_(memory[: len(piece)])

    def view(
        self, memory: Any, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Any:
        typed = self.dtype(dtype)
        first = memory[offset : offset + typed.itemsize].view(typed)
        return first.as_strided(shape, [stride // typed.itemsize for stride in strides])

    def wait(self) -> None:
        if self._on_gpu:
            self._torch.cuda.synchronize(self._device)

    def is_busy_recording(self) -> bool:
        """Whether a graph is being compiled or captured, so that tensors have no values yet."""
        return bool(
            self._torch.compiler.is_compiling()
            or (self._on_gpu and self._torch.cuda.is_current_stream_capturing())
        )

    def copy(self, array: Any) -> Any:
        return self._codes(array).clone().view(array.dtype)

    def assign(self, target: Any, array: Any) -> None:
        self._codes(target).copy_(self._codes(array))

    def to_bytes(self, array: Any) -> Any:
        return Numpy().to_bytes(self._codes(array).cpu().numpy())

    def from_bytes(self, dtype: str, shape: Sequence[int], data: Any) -> Any:
        if math.prod(shape) == 0:
            return self._torch.empty(shape, dtype=self.dtype(dtype), device=self._device)
        flat = self._torch.frombuffer(np.require(data, requirements="W"), dtype=self.dtype(dtype))
        return flat.reshape(shape).to(self._device)

    def is_finite(self, array: Any) -> bool:
        return bool((array.float() if array.element_size() == 1 else array).isfinite().all())

    def _codes(self, array: Any) -> Any:
        return array.detach().view(getattr(self._torch, f"int{8 * array.element_size()}"))


Arrays = Numpy | Torch


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise _core.Unavailable(f"torch cannot be imported ({error}): pip install torch") from None
    return torch


def arrays_of(value: Any) -> Arrays | None:
    """The framework and device of an array; None for any other value."""
    if isinstance(value, np.ndarray):
        return Numpy()
    tensor_type: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(value, tensor_type):
        return Torch(value.device)
    return None


def arch_of(gpu: tuple[str, str] | None) -> str:
    """The arch of the GPU that holds the tensors, for a caller who named none."""
    if not gpu:
        raise _core.Error('no tensor is on a GPU to decide the arch: name one, as in arch="sm_90"')
    return gpu[0]


def pack(name: str, array: Any) -> _core._Packed:
    arrays = arrays_of(array)
    if arrays is None:
        raise _core.Error(f"'{name}' must be a tensor or an array, but is {type(array).__name__}")
    dtype = dtype_name(array.dtype)
    if dtype not in _SPELLINGS:
        raise _core.Error(f"tensor '{name}' is {dtype}, which fp8check does not take")
    return dtype, list(array.shape), arrays.to_bytes(array)
