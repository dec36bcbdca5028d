"""The kernels that libraries ship, by name and kernel. Each module here adds one operation's."""

import functools
import importlib
import pkgutil

from .. import _core
from ._adapter import ADAPTERS, Adapter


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


def listing() -> str:
    lines = ["Adapters (--impl), with whether their library is here, and where each has been run:"]
    for (name, kernel), adapter in sorted(_all().items(), key=lambda entry: entry[0][::-1]):
        state = "installed" if adapter.library.is_installed() else "not installed"
        lines.append(f"  {kernel:<12} {name:<18} {state:<14} {adapter.run_on or 'never run'}")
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
