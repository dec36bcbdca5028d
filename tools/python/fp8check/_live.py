"""Judging the first call at each new shape of a function in a live model."""

from __future__ import annotations

import atexit
import collections
import os
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

from . import _core
from ._arrays import Numpy, arrays_of, pack
from ._forms import as_given_to_checker, is_scalar_scale
from ._report import Report

_MOST_SAVED = 10  # each file holds the layer's weights
# Engines warm up on zeros, which prove nothing. After this many such calls at a shape, it is tried
# again at every power of two.
_FIRST_TRIES = 4


class LiveJudge:
    def __init__(
        self, title: str, kernel: str, arch: str | None, file_for: Callable[[], Path]
    ) -> None:
        self._input_names = _core.inputs(kernel)
        self._file_for = file_for
        self._calls = _core.JudgedCalls(title, kernel, _core.arch(arch) if arch else "the GPU")
        self._tries: collections.Counter[Hashable] = collections.Counter()
        self._settled: set[Hashable] = set()
        self._failures = 0
        self._lock = threading.Lock()
        self._process = os.getpid()  # a forked child reports only if it judges a call itself
        atexit.register(self._print)

    def claim(self, values: Mapping[str, Any]) -> Hashable | None:
        """What sets this call's shape apart, if the call is to be judged."""
        shape = tuple(
            (name, (tuple(x.shape), str(x.dtype)) if arrays_of(x) else str(x))
            for name, x in values.items()
            if not (name in self._input_names and is_scalar_scale(name, x))
        )
        self._tries[shape] += 1
        calls = self._tries[shape]
        is_due = calls <= _FIRST_TRIES or calls.bit_count() == 1
        return shape if is_due and shape not in self._settled else None

    def copy_inputs(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """To the host, before the call can overwrite them."""
        packed = {
            name: pack(name, as_given_to_checker(name, value, values.get(f"{name}_layout")))
            for name, value in values.items()
            if name in self._input_names and arrays_of(value)
        }
        return {name: Numpy().from_bytes(*each).copy() for name, each in packed.items()}

    def judge(self, shape: Hashable, name: str, case: _core.Case) -> None:
        with self._lock:
            self._process = os.getpid()
            file = str(self._file_for()) if self._failures < _MOST_SAVED else ""
            verdict = self._calls.judge(case, name, file)
            self._failures += verdict == "fail"
            if verdict != "skipped":
                self._settled.add(shape)

    def give_up(self, shape: Hashable, name: str, error: Exception) -> None:
        """The call is reported as not run. `shape` is None if even that is unknown."""
        with self._lock:
            if shape is None and None in self._settled:
                return
            self._settled.add(shape)
            why = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
            self._calls.add_unjudged(name, f"it could not be judged: {why}")

    def report(self) -> Report:
        with self._lock:
            return Report(self._calls.report())

    def _print(self) -> None:
        if os.getpid() == self._process:
            print(f"fp8check.watch:\n{self.report()}", file=sys.stderr)
