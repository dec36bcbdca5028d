"""Calling a function on the checker's buffers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import _adapters, _core
from ._allocations import StrayWrite, guarding_allocations
from ._arrays import Arrays, Numpy, Torch, arrays_of, dtype_name, import_torch
from ._dynamo import ALWAYS_COMPILING
from ._forms import ResultPlaces
from ._framework import framework_of
from ._graph import Graph
from ._kernel_names import path_name
from ._keys import key_value
from ._loading import Kernel, load, missing_library, source_of
from ._profiler import recording_kernels
from ._sources import Sources
from ._triton import TritonCall, TunerStates, cannot_compile

_MOST_QUOTED = 260  # characters of an exception, so that the rest of a reason fits its buffer
# What code raises for inputs that it does not take. A NameError or a TypeError is a bug.
_REFUSALS = (AssertionError, ValueError, RuntimeError)
_DEVICE_FAULT = re.compile(
    r"(CUDA|HIP|Triton) error(?!.*(NOT_SUPPORTED|INVALID_VALUE))|illegal (memory|address|instr)"
    r"|device-side assert|misaligned address|launch fail|memory access fault",
    re.IGNORECASE,
)
_NOT_CAPTURED = "a call could not be captured in a CUDA or HIP graph, so that path was not replayed"

_Facts = tuple[dict[str, str], "_core._Sources", list[str]]


class Unsupported(Exception):
    """Raised by a function under test for a case that it does not take, which is then skipped."""


class ForAnotherGpu(Unsupported):
    """Raised by an adapter for a table's row."""


class _BadResult(Exception):
    pass


class Setup(NamedTuple):
    """What to run. Empty strings are for the runner to decide."""

    impl: Kernel | str
    kernel: str
    arch: str
    framework: str
    device: str


class Buffer(NamedTuple):
    """A tensor, in the memory around it. Lengths and places are in bytes."""

    name: str
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int
    slot: int  # names the memory, which lasts between calls
    size: int
    pieces: dict[int, Any]  # by offset, as arrays of uint8: all of the memory that matters


class Observation(NamedTuple):
    """As in run/kernel_host.h."""

    path: str = ""
    configs: tuple[tuple[str, str, bool], ...] = ()
    may_capture: bool = False


class _Captured(NamedTuple):
    graph: Graph
    arguments: dict[str, Any]
    tensors: dict[str, Any]


class Runner:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._adapter = _adapters.find(setup.impl, setup.kernel)
        if self._adapter is not None:
            self._adapter.library.require()
            self._fn = self._adapter.fn
        else:
            self._fn = load(setup.impl) if isinstance(setup.impl, str) else setup.impl
        self._arrays = self._choose_arrays()
        self.placement = {"framework": self._arrays.name, "device": self._arrays.device}
        self.gpu = self._arrays.gpu()
        self._on_gpu = self._arrays.device.startswith("cuda")
        if self._adapter is not None and not setup.device:
            self._adapter.require_gpu(self.gpu)
        self._inputs = _core.inputs(setup.kernel)
        try:
            self._signature = inspect.signature(getattr(self._fn, "forward", self._fn))
        except ValueError:  # a built-in function
            self._signature = inspect.signature(lambda **inputs: None)
        arch = self.gpu[0] if self.gpu else setup.arch
        product = self.gpu[1] if self.gpu else ""
        self.tables = self._adapter.own_tables(arch, product) if self._adapter else []
        self.observation = Observation()  # of the last call
        self._keys: dict[str, str] = {}  # of the last call
        self._places = ResultPlaces()
        self._first_path = ""  # of the last observed call
        self._first_symbols: set[str] = set()  # its kernels, other than Triton's
        self._tuners: TunerStates = weakref.WeakKeyDictionary()
        self._graph = functools.cache(Graph)
        self._captured: _Captured | None = None
        self._uncapturable: dict[str, str] = {}  # by path, the reason
        self._told: _Facts | None = None
        self._memory: dict[int, Any] = {}  # kept between calls, so that stale results show
        origin = (self._adapter.library.package, "") if self._adapter else source_of(setup.impl)
        self._sources = Sources(*origin)

    def __call__(
        self,
        arch: str,
        keys: dict[str, str],
        tuning: dict[str, str],
        fields: list[Any],
        mode: str,
        config: str,
    ) -> tuple[str, str]:
        """Takes the contract, a table's row and each Buffer's fields. It changes their pieces.

        `mode` and `config` are a CallMode of run/kernel_host.h. Returns "ok" and any kernel that it
        picked; or "unsupported", "failed" or "unavailable", and the reason. "raised" is
        "unsupported" where the call may be refused, and otherwise "failed". "other-gpu" is
        "unsupported" for a row that was tuned on another GPU. If it is "asked", "ok" has keys.
        """
        buffers = [Buffer(*one) for one in fields]
        self.observation, self._keys = Observation(), keys
        if self._adapter is not None and (refusal := self._adapter.refusal(arch, keys)):
            return "unsupported", refusal
        tuning.pop("picked", None)  # only the function may say so, and no column of a table
        if mode == "asked":
            return self._picked_keys({"arch": arch, **keys}, tuning, config)
        try:
            tensors = self._upload(buffers)
        except (RuntimeError, MemoryError) as error:
            return "unavailable", f"its buffers cannot be set up: {_describe(error)}"
        arguments_for = functools.partial(self._arguments, {"arch": arch, **keys}, tuning)
        arguments = arguments_for(tensors)
        lengths = {length for buffer in buffers for length in buffer.shape}
        observes = mode in ("observed", "forced")
        triton = TritonCall(self._tuners, self._arrays.wait, lengths if observes else None, config)
        symbols: set[str] = set()
        process = os.getpid()
        try:
            with self._arrays.as_current(), ALWAYS_COMPILING, triton.watching():
                if mode == "captured":
                    self._capture(arguments, lambda: self._upload(buffers), arguments_for)
                elif mode == "replayed":
                    self._replay(tensors)
                else:
                    self._call(
                        arguments, tensors, observes, symbols if mode == "observed" else None
                    )
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it becomes the verdict
            return self._answer(error)
        finally:
            if os.getpid() != process:  # the function forked, and its child came back here too
                os._exit(0)
            self._sources.update()
            picked = str(tuning.get("picked", ""))
            if mode == "observed":
                self._observe(triton, symbols - triton.symbols, lengths, picked)
            elif triton.ran_forced:
                self.observation = Observation(self._path(triton, lengths, picked, config))
        try:
            self._arrays.wait()
            for buffer in buffers:
                for start, piece in buffer.pieces.items():
                    self._arrays.download(self._memory[buffer.slot][start:], piece)
        except RuntimeError as error:
            return "failed", f"the kernel crashed: {_describe(error)}"
        return "ok", _encodable(picked)

    def is_healthy(self) -> bool:
        """After some faults, a GPU refuses all work from the process."""
        try:
            self._arrays.wait()
        except RuntimeError:
            return False
        return True

    def new_facts(self) -> _Facts | None:
        """The versions and files of what has been loaded, and any warning, if these have changed."""
        library = [self._adapter.library.package] if self._adapter else []
        found = {x: getattr(sys.modules.get(x), "__version__", None) for x in ("triton", *library)}
        found |= self._arrays.versions()
        versions = {name: str(number) for name, number in found.items() if number}
        warnings = [f"{_NOT_CAPTURED}: {reason}" for reason in self._uncapturable.values()]
        now = versions, self._sources.found, warnings[:1]
        before, self._told = self._told, now
        return None if now == before else now

    def _picked_keys(
        self, keys: dict[str, str], tuning: dict[str, str], lengths: str
    ) -> tuple[str, str]:
        assert self._adapter is not None and self._adapter.keys_at is not None
        pairs = (pair.split("=") for pair in lengths.split())
        shape = {name: int(length) for name, length in pairs}
        try:
            with self._arrays.as_current():
                picked = self._adapter.keys_at(shape, keys, tuning)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it becomes a warning
            return "unsupported" if isinstance(error, Unsupported) else "failed", _describe(error)
        return "ok", " ".join(f"{key}={value}" for key, value in picked.items())

    def _choose_arrays(self) -> Arrays:
        framework, device, arch = self._setup.framework, self._setup.device, self._setup.arch
        if not framework:
            wants_torch = self._adapter or device not in ("", "cpu")
            framework = "torch" if wants_torch else framework_of(self._fn)
        if _core.find_name("framework", framework, ["torch", "numpy"]) == "torch":
            use_gpu = not device and arch != "cpu" and import_torch().cuda.is_available()
            return Torch(device or ("cuda" if use_gpu else "cpu"))
        if device not in ("", "cpu"):
            raise _core.Error(f"numpy arrays cannot live on '{device}': use the framework torch")
        return Numpy()

    def _upload(self, buffers: list[Buffer]) -> dict[str, Any]:
        tensors = {}
        for name, dtype, shape, strides, offset, slot, size, pieces in buffers:
            if len(self._memory.get(slot, ())) != size:
                self._memory.pop(slot, None)
                self._memory[slot] = self._arrays.allocate(size)
            for start, piece in pieces.items():
                self._arrays.upload(self._memory[slot][start:], piece)
            tensors[name] = self._arrays.view(self._memory[slot], dtype, shape, strides, offset)
        self._arrays.wait()
        return tensors

    def _arguments(
        self, keys: dict[str, str], tuning: dict[str, str], tensors: dict[str, Any]
    ) -> dict[str, Any]:
        parameters = self._signature.parameters
        inputs = [name for name in tensors if name in self._inputs]
        arguments = {name: tensors[name] for name in tensors if name in {*inputs, *parameters}}
        # A parameter with a default is the function's own, even if a key has the same name.
        for name, parameter in parameters.items():
            if name in arguments or parameter.default is not parameter.empty:
                continue
            if name in self._inputs:
                arguments[name] = None
            elif name == "tuning":
                arguments[name] = tuning
            elif name in keys:
                arguments[name] = key_value(name, keys[name], self._arrays)
        try:
            self._signature.bind(**arguments)
        except TypeError as error:
            raise _core.Error(
                f"the function must take the keyword arguments {', '.join(inputs)}, but it takes "
                f"({', '.join(parameters)}): {error}"
            ) from None
        return arguments

    def _observe(
        self, triton: TritonCall, symbols: set[str], lengths: set[int], picked: str
    ) -> None:
        self._first_symbols = symbols
        self._first_path = self._path(triton, lengths, picked, "")
        self.observation = Observation(
            self._first_path,
            tuple((_encodable(name), *config) for name, config in triton.configs.items()),
            self._on_gpu and self._first_path not in self._uncapturable,
        )

    def _path(self, triton: TritonCall, lengths: set[int], picked: str, config: str) -> str:
        launched = path_name(triton.launches, self._first_symbols, lengths)
        reported = picked and (f"{picked}, config {config}" if config else picked)
        # An adapter reports a row's key, such as M=16, which stands for other code in each table.
        return _encodable((launched or reported) if self._adapter else (reported or launched))

    def _capture(
        self,
        arguments: dict[str, Any],
        upload: Callable[[], dict[str, Any]],
        arguments_for: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        try:
            graph = self._graph()
            graph.warm_up(lambda: self._fn(**arguments))
            # What a function derives from a tensor and keeps is stale now, and so is in the graph.
            tensors = upload()
            fresh = arguments_for(tensors)
            graph.capture(lambda: self._fn(**fresh))
            self._captured = _Captured(graph, fresh, tensors)
        except Exception as error:
            self._uncapturable.setdefault(self._first_path, _describe(error))
            raise Unsupported from error

    def _replay(self, tensors: dict[str, Any]) -> None:
        captured, self._captured = self._captured, None
        if captured is None or any(
            tensor.data_ptr() != captured.tensors[name].data_ptr()
            for name, tensor in tensors.items()
        ):
            raise Unsupported("no graph was captured on these buffers")
        try:
            self._take_result(captured.graph.replay(), captured.arguments, captured.tensors)
        finally:
            with contextlib.suppress(RuntimeError):  # the fault has been raised already
                captured.graph.discard()

    def _call(
        self,
        arguments: dict[str, Any],
        tensors: dict[str, Any],
        is_watched: bool,
        symbols: set[str] | None,
    ) -> None:
        """`symbols`, unless it is None, gets the names of the kernels that run on a GPU."""
        # The memory that the function allocates next is likely to be these copies', and poisoned.
        for name, tensor in tensors.items():
            if name not in self._inputs and name not in arguments:
                self._arrays.copy(tensor)
        with contextlib.ExitStack() as stack:
            if is_watched and self._arrays.name == "torch":
                stack.enter_context(guarding_allocations(self._arrays.device, self._arrays.wait))
            if symbols is not None and self._on_gpu:
                stack.enter_context(recording_kernels(symbols))
            result = self._fn(**arguments)
        self._take_result(result, arguments, tensors)

    def _take_result(self, result: Any, arguments: dict[str, Any], tensors: dict[str, Any]) -> None:
        outputs = [name for name in tensors if name not in self._inputs]
        returned = [name for name in outputs if name not in arguments]
        results = list(result) if isinstance(result, tuple | list) else [result]
        if not returned and len(results) != len(outputs):
            return
        if len(results) > len(outputs):  # a static quantizer hands its scale back
            results = [x for x in results if x is not arguments.get("scale")]
        if len(results) not in (len(outputs), len(returned)):
            raise _BadResult(f"{len(results)} values, but must return {', '.join(outputs)}")
        self._arrays.wait()  # for work on any other stream
        names = outputs if len(results) == len(outputs) else returned
        for name, value in zip(names, results, strict=True):
            place = self._places.place_for(value, tensors[name], self._keys.get(f"{name}_layout"))
            if name in returned:
                self._arrays.assign(place, self._as_output(name, value, place))
            elif value is not tensors[name] and arrays_of(value) and self._adapter is None:
                # Callers use what it returns, so that must be what was judged.
                given = self._arrays.to_bytes(self._as_output(name, value, place))
                if not np.array_equal(given, self._arrays.to_bytes(place)):
                    raise _BadResult(f"other values than it wrote into its parameter '{name}'")

    def _as_output(self, name: str, value: Any, target: Any) -> Any:
        arrays = arrays_of(value)
        if arrays is None:
            raise _BadResult(
                f"{type(value).__name__} for '{name}': it must return an array, or take a "
                f"parameter '{name}' and write into it"
            )
        dtype = dtype_name(value.dtype)
        got, wanted = (f"{dtype_name(x.dtype)} {list(x.shape)}" for x in (value, target))
        if got != wanted:
            key = self._signature.parameters.get(f"{name}_dtype")
            unset = key is not None and key.default is not key.empty
            hint = f"; '{name}_dtype' has a default, so it was not passed" if unset else ""
            if not unset and name == "out" and value.shape == target.shape:
                hint = f"; if that is meant, set the contract key out_dtype={dtype}"
            raise _BadResult(f"{got} for '{name}', but the contract says {wanted}{hint}")
        if arrays.name != self._arrays.name:
            return self._arrays.from_bytes(dtype, value.shape, arrays.to_bytes(value))
        return value

    def _answer(self, error: BaseException) -> tuple[str, str]:
        if isinstance(error, _core.Unavailable):
            return "unavailable", _one_line(error)
        if isinstance(error, ForAnotherGpu):
            return "other-gpu", _one_line(error)
        if isinstance(error, Unsupported) and self.is_healthy():
            return "unsupported", _one_line(error) or "the function does not support it"
        if isinstance(error, _BadResult):
            return "failed", f"the function returned {error}"
        if isinstance(error, StrayWrite):
            return "failed", str(error)
        if isinstance(error, ImportError):
            return "unavailable", missing_library(error)
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return "unavailable", _describe(error)
        if not self.is_healthy() or _DEVICE_FAULT.search(str(error)):
            return "failed", f"the kernel crashed: {_describe(error)}"
        is_refusal = isinstance(error, _REFUSALS) and not isinstance(error, RecursionError)
        is_refusal = is_refusal or cannot_compile(error)
        given = f"framework={self._arrays.name} and device={self._arrays.device}"
        return "raised" if is_refusal else "failed", (
            f"the function raised {_describe(error)}. It got its inputs with {given}"
        )


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _one_line(error: BaseException) -> str:
    text = _encodable(" ".join(str(error).split()))
    half = _MOST_QUOTED // 2
    return text if len(text) <= _MOST_QUOTED else f"{text[:half]} ... {text[-half:]}"


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    return f"{where}: {_one_line(error) or frame.line}"
