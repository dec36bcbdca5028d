"""Whether a function wants torch tensors or numpy arrays, by what its own code uses."""

import contextlib
import dis
import functools
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ._loading import Kernel

_TORCH = {"torch", "triton"}
_NUMPY = {"numpy", "ml_dtypes"}
# What only one of the two kinds of array has.
_TORCH_ATTRIBUTES = {
    *("to", "float", "half", "double", "cuda", "cpu", "is_cuda", "t"),
    *("contiguous", "is_contiguous", "data_ptr", "stride", "numel", "clone", "copy_", "zero_"),
    *("unsqueeze", "unflatten", "repeat_interleave", "new_empty", "new_zeros"),
}
_NUMPY_ATTRIBUTES = {"astype", "ctypes", "flags", "strides", "tobytes"}
_MOST_ENTRIES = 100
_MOST_STEPS = 6  # from one function or object to another


def framework_of(fn: Kernel) -> str:
    """The nearest sign decides: in `fn`, in what it calls, and last in its module's imports."""
    values: list[Any] = [fn]
    seen: dict[int, Any] = {}
    names_numpy = False  # as torch code does too, so this decides late
    for _ in range(_MOST_STEPS):
        values = [seen.setdefault(id(value), value) for value in values if id(value) not in seen]
        packages = _packages(values)
        own = [value for value in values if not _packages([value]) & _not_followed()]
        code = [x for f in own if isinstance(f, FunctionType) for x in _instructions(f.__code__)]
        packages |= {x.argval.partition(".")[0] for x in code if x.opname == "IMPORT_NAME"}
        attributes = set(_attributes_of_locals(code))
        # Code that calls `.numpy()` has tensors, and may use either kind of method afterwards.
        if packages & _TORCH or "numpy" in attributes:
            return "torch"
        if attributes & (_NUMPY_ATTRIBUTES | _TORCH_ATTRIBUTES):
            return "numpy" if attributes & _NUMPY_ATTRIBUTES else "torch"
        names_numpy = names_numpy or bool(packages & _NUMPY)
        values = [used for value in own for used in _used_by(value)]
    imported = _packages(getattr(inspect.unwrap(fn), "__globals__", {}).values())
    if names_numpy or (imported & _NUMPY and not imported & _TORCH):
        return "numpy"
    return "torch" if importlib.util.find_spec("torch") else "numpy"


@functools.cache
def _not_followed() -> set[str]:
    return {*_TORCH, *_NUMPY, "fp8check", *sys.stdlib_module_names} - {"functools", "builtins"}


def _packages(values: Iterable[Any]) -> set[str]:
    """Those that the values come from."""
    modules: list[Any] = []
    for value in values:
        if isinstance(value, ModuleType):
            modules.append(value.__name__)
        elif inspect.isroutine(value) or isinstance(value, type):
            modules.append(getattr(value, "__module__", None))
        modules += [base.__module__ for base in type(value).__mro__[:-1]]
    return {module.partition(".")[0] for module in modules if isinstance(module, str)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _attributes_of_locals(code: list[dis.Instruction]) -> Iterator[str]:
    """Those of what may be an array: not `np.double`, `config.flags` or `self.stride`."""
    may_be_array = True
    for instruction in code:
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if may_be_array:
                yield instruction.argval
        else:
            is_outer = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
            may_be_array = not is_outer and instruction.argval != "self"


def _used_by(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, dict | list | tuple):  # a table of kernels
        entries = value.values() if isinstance(value, dict) else value
        return [entry for entry in itertools.islice(entries, _MOST_ENTRIES) if callable(entry)]
    if isinstance(value, ModuleType | type):
        return []
    if not isinstance(value, FunctionType):
        members = getattr(value, "__dict__", {}).values()
        return [*members, type(value).__call__] if callable(value) else []
    names = {x.argval for x in _instructions(value.__code__) if x.opcode in dis.hasname}
    used = [value.__globals__[name] for name in names & value.__globals__.keys()]
    used += [*(value.__defaults__ or ()), *value.__annotations__.values()]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            used.append(cell.cell_contents)
    # As in `kernels.gemm(a, b)`.
    for holder in used:
        if isinstance(holder, ModuleType | type) and not _packages([holder]) & _not_followed():
            members = (vars(holder)[name] for name in names & vars(holder).keys())
            used += [new for new in members if all(new is not old for old in used)]
    return used
