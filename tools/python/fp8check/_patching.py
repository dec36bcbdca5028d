"""Changing other libraries while a function under test runs, and changing them back."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

Patch = Callable[[Any], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while. If other code sets it meanwhile, that value stays."""
    original = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        if getattr(holder, name) is value:
            setattr(holder, name, original)


class Patches:
    """A context in which modules are patched: at once, or else as soon as they are imported.

    It imports nothing itself. Several threads may be in it, and the last to leave undoes it.
    """

    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self._patches = patches
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()
        self._awaited: set[str] = set()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            self._awaited = {name for name in self._patches if sys.modules.get(name) is None}
            # The list is replaced and not changed, since another thread may be going through it.
            sys.meta_path = [self, *sys.meta_path]
            for name in self._patches.keys() - self._awaited:
                self._apply(name)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        """Python asks this at each import."""
        if name not in self._awaited:
            return None
        self._awaited.remove(name)  # so that the usual finders answer
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._apply)  # type: ignore[assignment]
        return spec

    def _apply(self, name: str) -> None:
        # A release that is laid out otherwise runs as it is.
        with contextlib.suppress(AttributeError):
            if self._users > 0:
                self._undo.enter_context(self._patches[name](sys.modules[name]))


class _Loader:
    """Stands in for a module's own loader, and tells when the module is complete."""

    def __init__(self, spec: ModuleSpec, on_load: Callable[[str], None]) -> None:
        self._spec, self._on_load = spec, on_load
        self._own: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._own
        self._own.exec_module(module)
        self._on_load(self._spec.name)
