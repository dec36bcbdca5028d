"""Catching the call in which a NaN is born."""

import functools
import inspect
import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from . import _core
from ._arrays import arrays_of
from ._loading import title_of
from ._tensors import case_of

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_serial_numbers = itertools.count(1)


def watch(
    fn: Callable[_Parameters, _Result],
    *,
    kernel: str,
    arch: str | None = None,
    inputs: Callable[..., Mapping[str, Any]] | None = None,
    path: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> Callable[_Parameters, _Result]:
    """`fn`, wrapped to save the first call whose finite inputs give NaN or Inf as a case file.

    `inputs` takes the arguments of `fn`, and returns the case's tensors by name, with any keys that
    vary. By default they are the arguments that have those names. Each call waits for the GPU.
    """
    input_names = _core.inputs(kernel)
    values_of = inputs or functools.partial(_by_name, inspect.signature(fn), input_names)
    name = f"{kernel}-nan-{os.getpid()}-{next(_serial_numbers)}.safetensors"
    file = Path(path or Path("fp8check-failures") / name).absolute()
    watcher = _Watcher(title_of(fn), kernel, arch, input_names, file)

    @functools.wraps(fn)
    def watched(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result = fn(*args, **kwargs)
        if not watcher.is_done:
            watcher.look({**keys, **values_of(*args, **kwargs)}, result)
        return result

    return watched


def _by_name(signature: inspect.Signature, inputs: list[str], /, *args: Any, **kwargs: Any) -> Any:
    named = {**signature.bind(*args, **kwargs).arguments, **kwargs}
    return {
        name: value
        for name, value in named.items()
        if arrays_of(value) and (name in inputs or name.startswith("out"))
    }


@dataclass
class _Watcher:
    title: str
    kernel: str
    arch: str | None
    input_names: list[str]
    path: Path
    calls: int = 0
    is_done: bool = False

    def look(self, values: dict[str, Any], result: Any) -> None:
        results = list(result) if isinstance(result, tuple | list) else [result]
        results = [value for value in results if arrays_of(value)]
        given = {name: value for name, value in values.items() if arrays_of(value)}
        places = filter(None, map(arrays_of, [*results, *given.values()]))
        if any(arrays.is_busy_recording() for arrays in places):
            return
        self.calls += 1
        if self.calls == 1:
            self._case(values, results)  # a wrong set-up shows now, and not when the NaN comes
        written = [value for name, value in given.items() if name not in self.input_names]
        read = [value for name, value in given.items() if name in self.input_names]
        if all(map(_is_finite, [*results, *written])) or not all(map(_is_finite, read)):
            return
        self.is_done = True
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            while self.path.exists():  # an earlier NaN may never come again
                self.path = self.path.with_stem(f"{self.path.stem}-{next(_serial_numbers)}")
            source = f"fp8check.watch: call {self.calls} of {self.title}"
            self._case(values, results).save(str(self.path), {"source": source})
            outcome = f"To see where it arose: fp8check verify {self.path}"
        except (OSError, _core.Error) as error:  # the model goes on
            outcome = f"It could not be saved: {error}"
        message = f"call {self.calls} of {self.title} gave NaN or Inf from finite inputs."
        warnings.warn(f"{message} {outcome}", RuntimeWarning, stacklevel=3)

    def _case(self, values: dict[str, Any], results: list[Any]) -> _core.Case:
        try:
            blank = _core.with_blank_outputs(case_of("", self.kernel, self.arch, values))
            shapes = {name: shape for name, (_, shape, _) in blank.outputs().items()}
            absent = [name for name in shapes if values.get(name) is None]
            names = list(shapes) if len(results) == len(shapes) else absent
            if absent and len(results) != len(names):
                raise _core.Error(f"it returned {len(results)} arrays for {', '.join(absent)}")
            outputs = {
                name: _reshaped(name, result, shapes[name])
                for name, result in zip(names, results, strict=False)
            }
            filled = case_of("", self.kernel, self.arch, {**values, **outputs})
            return _core.with_complete_contract(filled)
        except _core.Error as error:
            raise _core.Error(f"cannot watch {self.title}: {error} (see inputs=)") from None


def _reshaped(name: str, result: Any, shape: Any) -> Any:
    """Models keep batch dimensions that a kernel flattens."""
    if math.prod(result.shape) != math.prod(shape) or list(result.shape[-1:]) != shape[-1:]:
        raise _core.Error(f"'{name}' has shape {list(result.shape)}, but must have {shape}")
    return result.reshape(shape)


def _is_finite(array: Any) -> bool:
    arrays = arrays_of(array)
    return arrays is None or arrays.is_finite(array)
