"""Opening a function, in this process or in a worker. The worker's supervisor is in C++."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Mapping

from . import _adapters, _core
from ._keys import limit_texts
from ._loading import Kernel, loadable_name, title_of
from ._runner import Runner, Setup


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
        timeout: float,
        plans_shapes: bool = False,
    ) -> None:
        """`plans_shapes` says that no user and no table chooses the shapes."""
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
        self._own_limits = adapter.supports if adapter else {}
        self._plan_within = adapter.plan_within if adapter and plans_shapes else None
        self._given_limits = supports
        self._has_picked_keys = bool(adapter and adapter.keys_at)
        self._setup = Setup(impl, kernel, arch and _core.arch(arch), framework, device)
        self._timeout = timeout
        # The checker borrows these two for as long as the subject is open.
        self._variables_for = adapter.library.environment if adapter else None
        self._runner: Runner | None = None
        self._placement: dict[str, str] = {}

    @functools.cached_property
    def opened(self) -> _core.Subject:
        setup = self._setup
        if not isinstance(setup.impl, str):
            self._runner = runner = Runner(setup)
            # After a GPU fault, it goes on in a worker if another process can import it.
            framework, device = runner.placement["framework"], runner.placement["device"]
            setup = setup._replace(impl=self._impl, framework=framework, device=device)
        serving = _python_running("import fp8check._subject as s; s.serve()")
        argv = [*serving, *map(str, setup)] if setup.impl else []
        subject, self._placement = _core.open_function(
            self.name,
            setup.arch,
            self._runner,
            argv,
            self._timeout,
            self._variables_for,
            {**self._own_limits, **self._given_limits} if self._plan_within else {},
            self._has_picked_keys,
        )
        return subject

    @property
    def supports(self) -> dict[str, str]:
        planned = limit_texts(self._plan_within(self.arch)) if self._plan_within else {}
        return {**self._own_limits, **planned, **self._given_limits}

    @property
    def arch(self) -> str:
        return self._setup.arch or self.opened.arch

    @functools.cached_property
    def _impl(self) -> str:
        """The name by which another process finds the function; empty if it has none."""
        impl = self._setup.impl
        return impl if isinstance(impl, str) else loadable_name(impl) or ""

    def named(self) -> _core._Named:
        """The options that open it in the command, once it is open here."""
        if self._impl and ":" not in self._impl and not self._setup.device:  # an adapter
            return self._impl, "", "", self._timeout
        return self._impl, self._placement["framework"], self._placement["device"], self._timeout


def _python_running(code: str) -> list[str]:
    """The arguments that start a Python which finds modules where this one does."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; {code}"]


def command() -> list[str]:
    """The arguments that start the `fp8check` command as it runs here."""
    return _python_running("import fp8check.__main__ as m; sys.exit(m._main())")


def serve() -> None:
    """The main function of a worker."""
    setup = Setup(*sys.argv[1:])
    del sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a crash loses no line
    _core.serve(str(setup.impl), lambda: Runner(setup))
