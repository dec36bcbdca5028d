"""Watching a function in a live model, for the call in which a NaN is born, or a wrong one."""

import contextlib
import functools
import inspect
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from . import _core
from ._arrays import arrays_of
from ._forms import is_scalar_scale
from ._live import LiveJudge
from ._loading import title_of
from ._report import Report
from ._tensors import case_of

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Result_co = TypeVar("_Result_co", covariant=True)

_serial_numbers = itertools.count(1)


class Watched(Protocol[_Parameters, _Result_co]):
    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result_co: ...

    def report(self) -> Report:
        """On the calls that have been judged so far. It needs `judge=True`."""


def watch(
    fn: Callable[_Parameters, _Result],
    *,
    kernel: str,
    arch: str | None = None,
    inputs: Callable[..., Mapping[str, Any]] | None = None,
    path: str | os.PathLike[str] | None = None,
    judge: bool = False,
    **keys: Any,
) -> Watched[_Parameters, _Result]:
    """`fn`, wrapped to save the first call whose finite inputs give NaN or Inf as a case file.

    `inputs` takes the arguments of `fn`, and returns the case's tensors by name, with any keys that
    vary. By default they are the arguments that have those names. Each call waits for the GPU.

    With `judge`, it also judges the first call at each new shape, saves those that fail, and prints
    a report at exit. The wrapper's `report()` returns that report at any time.
    """
    input_names = _core.inputs(kernel)
    tensors_of = inputs or functools.partial(_by_name, inspect.signature(fn), input_names)
    folder = Path(path).parent if path else Path("fp8check-failures")
    new_file = functools.partial(_new_file, folder.absolute(), kernel)
    nan_file = Path(path).absolute() if path else new_file("nan")
    watcher = _Watcher(title_of(fn), kernel, arch, input_names, nan_file)
    live = LiveJudge(watcher.title, kernel, arch, lambda: new_file("wrong")) if judge else None

    @functools.wraps(fn)
    def watched(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        def values() -> dict[str, Any]:
            return {**keys, **tensors_of(*args, **kwargs)}

        if live is not None:
            return watcher.call_and_judge(live, lambda: fn(*args, **kwargs), values)
        result = fn(*args, **kwargs)
        if not watcher.is_done:
            watcher.look(values(), result)
        return result

    def report() -> Report:
        if live is None:
            raise _core.Error("no call is judged unless watch() is given judge=True")
        return live.report()

    watched.report = report  # type: ignore[attr-defined]
    return cast("Watched[_Parameters, _Result]", watched)


def _new_file(folder: Path, kernel: str, what: str) -> Path:
    return folder / f"{kernel}-{what}-{os.getpid()}-{next(_serial_numbers)}.safetensors"


def _by_name(signature: inspect.Signature, inputs: list[str], /, *args: Any, **kwargs: Any) -> Any:
    named = {**signature.bind(*args, **kwargs).arguments, **kwargs}
    return {
        name: value
        for name, value in named.items()
        if (arrays_of(value) and (name in inputs or name.startswith("out")))
        or (name in inputs and is_scalar_scale(name, value))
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

    def call_and_judge(
        self, live: LiveJudge, call: Callable[[], _Result], values: Callable[[], dict[str, Any]]
    ) -> _Result:
        """Only the function's own errors reach the model. Any other is in the report."""
        shape, copies = None, None
        try:
            before = values()
            if not _is_recording(before.values()) and (shape := live.claim(before)) is not None:
                copies = live.copy_inputs(before)
        except Exception as error:  # noqa: BLE001
            live.give_up(shape, f"call-{self.calls + 1}", error)
        result = call()
        with contextlib.suppress(Exception):
            self.look(values(), result)
        if copies is not None:
            name = f"call-{self.calls}"
            try:
                live.judge(shape, name, self._case({**values(), **copies}, _arrays_in(result)))
            except Exception as error:  # noqa: BLE001
                live.give_up(shape, name, error)
        return result

    def look(self, values: dict[str, Any], result: Any) -> None:
        results = _arrays_in(result)
        given = {name: value for name, value in values.items() if arrays_of(value)}
        if _is_recording([*results, *given.values()]):
            return
        self.calls += 1
        if self.is_done:
            return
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
            arch = self.arch or next((gpu[0] for x in results if (gpu := _gpu_of(x))), None)
            blank = _core.with_blank_outputs(case_of("", self.kernel, arch, values))
            shapes = {name: shape for name, (_, shape, _) in blank.outputs().items()}
            absent = [name for name in shapes if values.get(name) is None]
            names = list(shapes) if len(results) == len(shapes) else absent
            if absent and len(results) != len(names):
                raise _core.Error(f"it returned {len(results)} arrays for {', '.join(absent)}")
            outputs = {
                name: _reshaped(name, result, shapes[name])
                for name, result in zip(names, results, strict=False)
            }
            filled = case_of("", self.kernel, arch, {**values, **outputs})
            return _core.with_complete_contract(filled)
        except _core.Error as error:
            raise _core.Error(f"cannot watch {self.title}: {error} (see inputs=)") from None


def _arrays_in(result: Any) -> list[Any]:
    results = result if isinstance(result, tuple | list) else [result]
    return [value for value in results if arrays_of(value)]


def _gpu_of(value: Any) -> tuple[str, str] | None:
    arrays = arrays_of(value)
    return arrays.gpu() if arrays else None


def _is_recording(values: Iterable[Any]) -> bool:
    return any(arrays.is_busy_recording() for arrays in filter(None, map(arrays_of, values)))


def _reshaped(name: str, result: Any, shape: Any) -> Any:
    """Models keep batch dimensions that a kernel flattens."""
    if name == "out_scale":  # the checker takes it as a vector too, or column-major
        return result if result.ndim <= 2 else result.reshape(-1, result.shape[-1])
    if math.prod(result.shape) != math.prod(shape) or list(result.shape[-1:]) != shape[-1:]:
        raise _core.Error(f"'{name}' has shape {list(result.shape)}, but must have {shape}")
    return result.reshape(shape)


def _is_finite(array: Any) -> bool:
    arrays = arrays_of(array)
    return arrays is None or arrays.is_finite(array)
