"""How a failure reaches a test runner. One fault fails hundreds of tests."""

import functools
import os
import sys

from . import _core
from ._report import Report

_UNEXPLAINED = b""


def failure(message: str) -> AssertionError:
    """pytest prints it as it prints `pytest.fail(pytrace=False)`: the message, and no source."""
    if "PYTEST_CURRENT_TEST" not in os.environ or "pytest" not in sys.modules:
        return AssertionError(message)
    return _pytest_failure()(message)


@functools.cache
def _pytest_failure() -> type[AssertionError]:
    """To all but pytest, it is a plain AssertionError."""
    bases = (AssertionError, sys.modules["pytest"].fail.Exception)
    members = {
        "__module__": "builtins",
        "__reduce__": lambda self: (AssertionError, self.args),
        "pytrace": False,
        "msg": property(lambda self: self.args[0]),
    }
    return type("AssertionError", bases, members)


class FailedTests:
    """The faults of one function that the tests in this process have reported in full."""

    def __init__(self) -> None:
        # By fault, the case whose report named it as certain, and the first that named it at all.
        self._certain: dict[bytes, str] = {}
        self._suspected: dict[bytes, str] = {}

    def message(self, report: Report) -> str:
        """The report of a case that failed, or one line if earlier tests' reports say as much."""
        case = report.cases[0]
        name = case["name"]
        certain = _core.certain_faults(report.to_json())
        suspects = certain or [kind.encode() for kind in case["diagnosis"]] or [_UNEXPLAINED]
        if certain:
            firsts = [self._certain.setdefault(fault, name) for fault in certain]
        else:
            firsts = [self._suspected[x] for x in suspects if x in self._suspected] or [name]
        if name in firsts or "PYTEST_CURRENT_TEST" not in os.environ:
            # Wrong outputs that fit no fault may come of any that gave wrong outputs.
            for fault in [*suspects, _UNEXPLAINED] if case["method"] else suspects:
                self._suspected.setdefault(fault, name)
            return str(report)
        if certain:
            return f"{str(report).splitlines()[0]}; reported in full for {firsts[0]}"
        return f"FAIL perhaps for the same reason as {firsts[0]}; run it alone for its own report"
