"""How a failure reaches a test runner. One fault fails hundreds of tests."""

import functools
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from . import _core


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


def describe_faults(reports: Sequence[str]) -> str:
    """The faults in the JSON reports of single cases, as a whole check of each kernel gives them."""
    by_kernel: dict[tuple[str, str], list[Any]] = {}
    for report in map(json.loads, reports):
        by_kernel.setdefault((report["subject"], report["cases"][0]["kernel"]), []).append(report)
    texts = []
    for (subject, kernel), group in by_kernel.items():
        joined = group[0] | {"cases": [case for report in group for case in report["cases"]]}
        texts.append(_core.describe_faults(json.dumps(joined)).decode(errors="replace").rstrip())
        keys = [(report["passes_with"] or {}).get("keys") for report in group]
        if keys[0] and keys.count(keys[0]) == len(keys):
            given = ", ".join(f"{key}={value!r}" for key, value in keys[0].items())
            texts.append(f"They pass with {given}. Declare that only if it is meant to work so.")
        texts.append(f"FAIL: {subject}: {kernel}.")
    return "\n".join(texts)
