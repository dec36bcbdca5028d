"""The kernels that libraries ship, by name and kernel. Each module here adds one operation's."""

import functools
import importlib
import pkgutil
import textwrap

from .. import _core
from ._adapter import ADAPTERS, Adapter

_WIDTH = 100  # of a listing


@functools.cache
def _all() -> dict[tuple[str, str], Adapter]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return ADAPTERS


def find(impl: object, kernel: str) -> Adapter | None:
    """None for a function, or the name of one."""
    if not isinstance(impl, str) or ":" in impl:
        return None
    try:
        _core.find_name("adapter", impl, sorted({name for name, _ in _all()}))
    except _core.Error as error:
        raise _core.Error(f"{error}; name a function of your own as module:function") from None
    if (impl, kernel) not in _all():
        kernels = ", ".join(other for name, other in _all() if name == impl)
        raise _core.Error(f"the adapter {impl} has no {kernel} (it has: {kernels})")
    return _all()[impl, kernel]


def listing(only: str = "") -> str:
    """Of one kernel's adapters, or else of all."""
    adapters = [_all()[key] for key in sorted(_all(), key=lambda key: key[::-1])]
    adapters = [adapter for adapter in adapters if only in ("", adapter.kernel)]
    if not adapters:
        return f"No adapter runs a library's {only}.\n"
    lines = ["Adapters (--impl), with whether their library is here, and where each has been run:"]
    width = max(len(adapter.name) for adapter in adapters)
    for adapter in adapters:
        kernel = "" if only else f"{adapter.kernel:<16}"
        state = "installed" if adapter.library.is_installed() else "not installed"
        start = f"  {kernel}{adapter.name:<{width}}  {state:<13}  "
        run_on = textwrap.wrap(adapter.run_on or "never run", _WIDTH - len(start))
        lines.append(start + ("\n" + " " * len(start)).join(run_on))
    return "\n".join(lines) + "\n"


def advice(kernel: str, arch: str) -> str:
    """For a user who has tested the built-in kernel."""
    names = [
        adapter.name
        for adapter in _all().values()
        if adapter.kernel == kernel and adapter.runs_on(arch) and adapter.library.is_installed()
    ]
    if not names:
        return ""
    return f"fp8check: to test an installed library's own kernel, add --impl {' or '.join(names)}\n"
