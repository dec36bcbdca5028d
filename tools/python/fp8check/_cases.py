"""Checking a function: on all of its cases at once, or on one in each test."""

from __future__ import annotations

import functools
import hashlib
import os
import unittest
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _core, _profile
from ._keys import Supports, key_texts, limit_texts
from ._loading import Kernel
from ._report import Report
from ._subject import Subject

Shape = Sequence[int] | Mapping[str, int] | str

_FAILURES = Path("fp8check-failures")
_MOST_SAVED = 3  # as many as a report shows in full


class _Check:
    """What the cases of one function share."""

    def __init__(self, subject: Subject, request: _core.Request, seed: int) -> None:
        self.subject, self.seed = subject, seed
        self._request = request
        self.planned = _core.plan(request)
        self.gap = functools.cache(self._gap)
        # A case that fails ahead of its own test may not fail again, as if only first calls do.
        self.early_failures: dict[str, _core.Verdict] = {}

    def report(self, verdicts: Sequence[_core.Verdict], *, whole: bool) -> Report:
        subject = self.subject
        versions, sources = subject.versions(), subject.sources()
        head = subject.function.new_report(self._request, not whole, versions, sources)
        return Report(verdicts, head)

    def _gap(self, probe: str | None) -> Report | None:
        """The report of the cases of this probe, or else of all, if each of them is skipped."""
        verdicts = []
        with _profile.using(self.subject.profile or None):
            for one in (one for one in self.planned if probe in (None, one.probe)):
                verdicts.append(self.subject.run(one.make()))
                if verdicts[-1].status == "fail":
                    self.early_failures[one.name] = verdicts[-1]
                if verdicts[-1].status != "skipped":
                    return None
            return self.report(verdicts, whole=True)


class Case:
    """One case of a function, from `cases`. Its tensors are built when it is run."""

    def __init__(self, shared: _Check, planned: _core.PlannedCase) -> None:
        self._shared = shared
        self._subject = shared.subject
        self._planned = planned
        self.name = self.__name__ = planned.name  # pytest takes a parameter's id from __name__

    def __repr__(self) -> str:
        return self.name

    def check(self) -> Report:
        return _run([self], most_saved=0, whole=False)[0]

    def assert_conforms(self) -> Report:
        """As `fp8check.assert_conforms`, but a refused case skips the test.

        It fails if the function refuses every case of this kind of probe.
        """
        __tracebackhide__ = True
        report, [verdict] = _run([self], most_saved=1, whole=False)
        if verdict.status != "skipped":
            return _demand_pass(report)
        gap = self._shared.gap(self._planned.probe if verdict.refuses_probe else None)
        if gap is None:
            raise unittest.SkipTest("; ".join(report.cases[0]["notes"]))
        return _demand_pass(gap)

    def _judge(self, save: bool, earlier: list[_core.Verdict]) -> _core.Verdict:
        made = self._planned.make()
        verdict = self._subject.run(made)
        if verdict.status != "fail":
            return self._shared.early_failures.get(self.name, verdict)
        if save:
            # Other functions and contracts have cases of the same name.
            test = os.environ.get("PYTEST_CURRENT_TEST")
            identity = repr((test, self._subject.name, made.arch, made.keys, self._shared.seed))
            digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
            file = _FAILURES / f"{self.name}-{digest}.safetensors"
            try:
                _FAILURES.mkdir(exist_ok=True)
                made.save(str(file), self._subject.notes())
                verdict.repeat = self._subject.repeating(file, _verify_fails(verdict))
            except (OSError, _core.Error) as error:
                verdict.repeat = f"not possible, as the case could not be saved: {error}"
            else:
                self._subject.shrink(made, _FAILURES, verdict, earlier)
        return verdict


def cases(
    fn: Kernel | str,
    *,
    kernel: str,
    arch: str | None = None,
    shapes: Iterable[Shape] = (),
    level: str = "standard",
    seed: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    supports: Supports | None = None,
    framework: str | None = None,
    device: Any = None,
    timeout: float | None = None,
    profile: _profile.File = None,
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
    subject = Subject(
        fn,
        kernel,
        arch or "",
        framework or "",
        where,
        limit_texts(supports),
        timeout or 0,
        _profile.path_of("profile", profile),
    )
    with _profile.using(profile):
        request = _core.make_request(
            kernel,
            subject.arch,
            [
                _shape_text(shape)
                for shape in ([shapes] if isinstance(shapes, str) else shapes or ())
            ],
            {**subject.keys, **key_texts(keys)},
            level,
            seed,
            _profile.path_of("checkpoint", checkpoint),
            subject.supports,
        )
        shared = _Check(subject, request, seed)
    return [Case(shared, one) for one in shared.planned]


def check(fn: Kernel | str, *, kernel: str, **options: Any) -> Report:
    """Runs `fn` on each of its cases, and judges every element. The options are as for `cases`."""
    return _run(cases(fn, kernel=kernel, **options), most_saved=0, whole=True)[0]


def assert_conforms(fn: Kernel | str, *, kernel: str, **options: Any) -> Report:
    """As `check`, but raises AssertionError with the report unless it is a pass.

    The first failing cases are saved in fp8check-failures/, both whole and shrunk.
    """
    __tracebackhide__ = True
    return _demand_pass(_run(cases(fn, kernel=kernel, **options), _MOST_SAVED, whole=True)[0])


def _run(
    chosen: Sequence[Case], most_saved: int, *, whole: bool
) -> tuple[Report, list[_core.Verdict]]:
    subject = chosen[0]._subject
    verdicts: list[_core.Verdict] = []
    failures = 0
    with _profile.using(subject.profile or None):
        for case in chosen:
            verdicts.append(case._judge(failures < most_saved, verdicts))
            failures += verdicts[-1].status == "fail"
        return chosen[0]._shared.report(verdicts, whole=whole), verdicts


def _verify_fails(verdict: _core.Verdict) -> bool:
    """Whether the fault lies in the saved outputs, and not in how the function ran."""
    return bool(Report([verdict]).cases[0]["wrong"])


def _demand_pass(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        raise AssertionError(str(report))
    return report


def _shape_text(shape: Shape) -> str:
    if isinstance(shape, Mapping):
        return ",".join(f"{name}={length}" for name, length in shape.items())
    if isinstance(shape, int):
        raise _core.Error("shapes= takes a list of shapes, such as [(6, 576, 7168)]")
    return shape if isinstance(shape, str) else "x".join(map(str, shape))
