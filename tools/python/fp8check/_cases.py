"""Checking a function: on all of its cases at once, or on one in each test."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import unittest
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import _core
from ._dynamo import clear_full_caches
from ._failures import failure
from ._keys import File, Supports, key_texts, limit_texts, path_of
from ._loading import Kernel
from ._report import Report
from ._subject import Subject

Shape = Sequence[int] | Mapping[str, int] | str

_MOST_SAVED = 3  # of the first failures; the first of each further fault is saved too


class _Check:
    """What the cases of one function share."""

    def __init__(self, subject: Subject, suite: _core.Suite) -> None:
        self._subject, self._suite = subject, suite
        self._lock = threading.Lock()  # a subject has one set of buffers
        self.gap = functools.cache(self._gap)
        self._failed_tests = 0
        self._saved_faults: set[str] = set()

    def run(self, index: int | None, most_saved: int, fail_fast: bool = False) -> Report:
        """Of one case, or else of all."""
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        with self._running():
            opened, named = self._subject.opened, self._subject.named()
            return Report(self._suite.run(opened, index, most_saved, test, named, fail_fast))

    def run_test(self, index: int) -> Report:
        """Runs one case, and saves it if it is among the first failures or shows a further fault."""
        saves = self._failed_tests < _MOST_SAVED
        report = self.run(index, most_saved=int(saves))
        if report.verdict != "fail":
            return report
        self._failed_tests += 1
        new_faults = set(report.cases[0]["confirmed"]) - self._saved_faults
        self._saved_faults |= new_faults
        if saves or not new_faults:
            return report
        again = self.run(index, most_saved=1)
        return again if again.verdict == "fail" else report

    def _gap(self, probe: str) -> Report | None:
        """The report of the cases of this probe, or else of all, if each of them is skipped."""
        with self._running():
            report = self._suite.gap(self._subject.opened, probe)
        return None if report is None else Report(report)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock:
            clear_full_caches()
            try:
                yield
            finally:
                clear_full_caches()


class Case:
    """One case of a function, from `cases`. Its tensors are built when it is run."""

    def __init__(self, shared: _Check, index: int, name: str) -> None:
        self._shared, self._index = shared, index
        self.name = self.__name__ = name  # pytest takes a parameter's id from __name__

    def __repr__(self) -> str:
        return self.name

    def check(self) -> Report:
        return self._shared.run(self._index, most_saved=0)

    def assert_conforms(self) -> Report:
        """As `fp8check.assert_conforms`, but a refused case skips the test.

        It fails if the function refuses every case of this kind of probe.
        """
        __tracebackhide__ = True
        report = self._shared.run_test(self._index)
        case = report.cases[0]
        if case["verdict"] == "fail":
            error = failure(str(report))
            vars(error)["fp8check_json"] = report.to_json()  # for the pytest plug-in
            raise error
        if case["verdict"] != "skipped":
            return _demand_pass(report)
        gap = self._shared.gap(next((x["what"] for x in case["refused"] if not x["optional"]), ""))
        if gap is None:
            raise unittest.SkipTest("; ".join(case["notes"]))
        return _demand_pass(gap)


def cases(
    fn: Kernel | str,
    *,
    kernel: str,
    arch: str | None = None,
    shapes: Iterable[Shape] = (),
    level: str = "standard",
    seed: int = 1,
    checkpoint: File = None,
    supports: Supports | None = None,
    framework: str | None = None,
    device: Any = None,
    timeout: float | None = None,
    profile: File = None,
    **keys: Any,
) -> list[Case]:
    """The cases of `fn`, for `pytest.mark.parametrize`.

    `fn` gets the inputs as keyword arguments. It returns the outputs, or takes them as parameters
    and writes into them. A string, an adapter's name or "module:function", runs in a worker
    process, where each call has `timeout` seconds. `supports` states its limits, as in
    {"K": 128, "M": range(1, 65), "strided": False}, and waives a kind of probe, as in
    {"ties-a": False}. Any other keyword is a key of the contract.
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**64:
        raise _core.Error(f"seed={seed!r} must be a whole number from 0 to 2^64-1")
    if timeout is not None and not (isinstance(timeout, int | float) and 1e-3 <= timeout <= 1e7):
        raise _core.Error(f"timeout={timeout!r} must be a number of seconds, from 0.001 to 10^7")
    where = "" if device is None else str(device)
    limits = limit_texts(supports)
    given = [_shape_text(x) for x in ([shapes] if isinstance(shapes, str) else shapes or ())]
    subject = Subject(
        fn, kernel, arch or "", framework or "", where, limits, timeout or 0, not given
    )
    suite = _core.Suite(
        kernel,
        subject.arch,
        given,
        {**subject.keys, **key_texts(keys)},
        level,
        seed,
        path_of("checkpoint", checkpoint),
        subject.supports,
        path_of("profile", profile),
    )
    shared = _Check(subject, suite)
    return [Case(shared, index, name) for index, name in enumerate(suite.names())]


def check(fn: Kernel | str, *, kernel: str, fail_fast: bool = False, **options: Any) -> Report:
    """Runs `fn` on each of its cases, and judges every element. The options are as for `cases`.

    With `fail_fast`, it stops at the first failure.
    """
    return cases(fn, kernel=kernel, **options)[0]._shared.run(None, 0, bool(fail_fast))


def assert_conforms(
    fn: Kernel | str, *, kernel: str, fail_fast: bool = False, **options: Any
) -> Report:
    """As `check`, but raises AssertionError with the report unless it is a pass.

    The first failing cases are saved in fp8check-failures/, both whole and shrunk.
    """
    __tracebackhide__ = True
    shared = cases(fn, kernel=kernel, **options)[0]._shared
    return _demand_pass(shared.run(None, _MOST_SAVED, bool(fail_fast)))


def _demand_pass(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        raise failure(str(report))
    return report


def _shape_text(shape: Shape) -> str:
    if isinstance(shape, Mapping):
        return ",".join(f"{name}={length}" for name, length in shape.items())
    if isinstance(shape, int):
        raise _core.Error("shapes= takes a list of shapes, such as [(6, 576, 7168)]")
    return shape if isinstance(shape, str) else "x".join(map(str, shape))
