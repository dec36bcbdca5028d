from __future__ import annotations

import functools
import shlex
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from . import _adapters, _core
from ._loading import Kernel, loadable_name, title_of
from ._runner import Setup
from ._worker import InProcess, Worker

if TYPE_CHECKING:
    from ._core import _Sources


class Subject:
    """A function or an adapter under test. It is loaded when it is first needed."""

    def __init__(
        self,
        impl: Kernel | str,
        kernel: str,
        arch: str,
        framework: str,
        device: str,
        supports: Mapping[str, str],
        timeout: float = 0,
        profile: str = "",
    ) -> None:
        if not isinstance(impl, str) and not callable(impl):
            raise _core.Error(f"expected a function or its name, but got {type(impl).__name__}")
        if timeout and not isinstance(impl, str):
            raise _core.Error(
                'timeout= needs a worker process: name the function, as "module:name"'
            )
        _core.inputs(kernel)  # a wrong name is reported before anything is loaded
        adapter = _adapters.find(impl, kernel)
        self.name = impl if isinstance(impl, str) else title_of(impl)
        self.keys = adapter.default_keys() if adapter else {}
        self.supports = {**(adapter.supports if adapter else {}), **supports}
        self._setup = Setup(impl, kernel, arch and _core.arch(arch), framework, device)
        self.profile = profile
        self._timeout = timeout
        self._lock = threading.Lock()

    @functools.cached_property
    def _runner(self) -> InProcess | Worker:
        if isinstance(self._setup.impl, str):
            return Worker(self._setup, self._timeout)
        return InProcess(self._setup, loadable_name(self._setup.impl))

    @functools.cached_property
    def arch(self) -> str:
        if self._setup.arch:
            return self._setup.arch
        if self._runner.place.gpu is None:
            raise _core.Error(
                "the function runs on the host, so no GPU decides the arch: name one, such as cpu"
            )
        return self._runner.place.gpu[0]

    @functools.cached_property
    def function(self) -> _core.Function:
        arch = self._setup.arch if self._runner.place.gpu else self.arch
        return _core.Function(self.name, self._runner, arch, self._runner.place.gpu)

    def run(self, case: _core.Case) -> _core.Verdict:
        with self._lock:
            return self.function.run(case, self.supports)

    def shrink(
        self, case: _core.Case, folder: Path, verdict: _core.Verdict, earlier: list[_core.Verdict]
    ) -> None:
        with self._lock:
            self.function.shrink(case, self.supports, str(folder), verdict, earlier)

    def versions(self) -> dict[str, str]:
        return self._runner.versions()

    def sources(self) -> _Sources:
        return self._runner.sources()

    def notes(self) -> dict[str, str]:
        """For a case file that holds its outputs."""
        gpu = self._runner.place.gpu
        return {"source": self.name, **({"device": gpu[1]} if gpu else {})}

    def repeating(self, file: Path, verify_fails: bool) -> str:
        """The command that runs a saved case again, or judges it if the function has no name."""
        impl = self._setup.impl
        name = impl if isinstance(impl, str) else loadable_name(impl)
        profile = ["--profile", self.profile] if self.profile else []
        if name is None and verify_fails:
            return shlex.join(["fp8check", "verify", str(file), *profile])
        name = name or "MODULE:FUNCTION"
        words = ["fp8check", "run", str(file), "--impl", name, *profile]
        if self._timeout:
            words += ["--timeout", f"{self._timeout:g}"]
        if ":" in name or self._setup.device:
            place = self._runner.place
            words += ["--framework", place.framework, "--device", place.device]
        if "strided" in self.supports:
            words += ["--supports", f"strided={self.supports['strided']}"]
        return shlex.join(words)
