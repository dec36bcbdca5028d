"""The report that Python callers get."""

import json
from typing import Any

from . import _core


class Report:
    """The outcome of a check. It prints as the command's report, and is true only if it passed."""

    def __init__(self, report: _core.Report) -> None:
        self._json = report.to_json()
        self._text = report.to_text().decode(errors="replace").rstrip()

    @property
    def verdict(self) -> str:
        """One of "pass", "fail" and "not-run"."""
        return str(json.loads(self._json)["verdict"])

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def cases(self) -> list[dict[str, Any]]:
        """As in the JSON report."""
        return list(json.loads(self._json)["cases"])

    def to_text(self, verbose: bool = False) -> str:
        """As it prints. With `verbose`, every failing case and all details, as with --verbose."""
        if not verbose:
            return self._text
        return _core.to_verbose_text(self._json).decode(errors="replace").rstrip()

    def to_json(self) -> str:
        return self._json

    def to_junit(self) -> str:
        return _core.to_junit(self._json).decode(errors="replace")

    def to_html(self) -> str:
        return _core.to_html(self._json).decode(errors="replace")

    def to_markdown(self) -> str:
        """As in a job summary."""
        return _core.to_markdown(self._json).decode(errors="replace")

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text
