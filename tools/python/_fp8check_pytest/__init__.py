"""A pytest plug-in that reports failing fp8check cases by their fault, and not one by one.

pytest loads it in every run, so it stands outside the package and imports that only when needed.
"""

from collections.abc import Generator
from typing import Any

import pytest

_MOST_LISTED = 3


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: Any) -> Generator[None, Any, None]:
    """Under xdist, the attribute travels with the test's result."""
    outcome = yield
    if call.excinfo and hasattr(call.excinfo.value, "fp8check_json"):
        outcome.get_result().fp8check_json = call.excinfo.value.fp8check_json


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter: Any) -> Generator[None, Any, None]:
    failed = terminalreporter.stats.get("failed", [])
    cases = [test for test in failed if hasattr(test, "fp8check_json")]
    if len(cases) < 2:
        yield
        return
    by_function: dict[str, list[Any]] = {}
    for test in cases:
        by_function.setdefault(test.nodeid.partition("[")[0], []).append(test)
    for function, tests in by_function.items():
        _report_faults(terminalreporter, function, tests)
    if terminalreporter.config.getoption("verbose") <= 0:
        terminalreporter.stats["failed"] = [test for test in failed if test not in cases]
    yield
    terminalreporter.stats["failed"] = failed  # for the counts in the last line


def _report_faults(terminal: Any, function: str, tests: list[Any]) -> None:
    from fp8check._failures import describe_faults

    terminal.write_sep("=", f"fp8check: the faults in {function}", red=True)
    terminal.write_line(describe_faults([test.fp8check_json for test in tests]))
    for test in tests[:_MOST_LISTED]:
        terminal.write_line(f"FAILED {test.nodeid}")
    if len(tests) > _MOST_LISTED:
        more = len(tests) - _MOST_LISTED
        terminal.write_line(f"... and {more} more. pytest -v prints each test's own report.")
