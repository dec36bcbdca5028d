"""The files of a kernel's code, by which `merge` tells one build from another."""

from __future__ import annotations

import sys
import sysconfig
from pathlib import Path

from . import _core
from ._loading import file_of


def _is_installed(file: str) -> bool:
    """Whether it is Python's own, or pip put it there."""
    return "-packages/" in file or file.startswith(sysconfig.get_path("stdlib") + "/")


class Sources:
    """Each file's checksum is taken just after it is loaded, since it may be edited later.

    For an adapter these are the Python files of its library, which may compile others on each
    machine. For a function they are its package's, and those of all modules that are not installed.
    """

    def __init__(self, package: str, kernel_file: str) -> None:
        self._package = package
        self._kernel_file = kernel_file  # empty for an adapter
        self._seen: set[str] = set()
        self._updates = 0
        self.found: _core._Sources = {}
        self.update()

    def update(self) -> None:
        self._updates += 1
        # A kernel's first call may load a library, even if it imports nothing.
        if self._updates > 2 and len(sys.modules) == len(self._seen):
            return
        loaded = set(sys.modules)
        new, self._seen = loaded - self._seen, loaded
        paths = {name: file_of(name) for name in new if self._is_own(name)}
        if self._kernel_file:
            paths[Path(self._kernel_file).name] = self._kernel_file
        self.found = _core.with_sources(self.found, paths, self._kernel_file)

    def _is_own(self, module: str) -> bool:
        package, file = module.partition(".")[0], file_of(module)
        if not self._kernel_file:
            return package == self._package and file.endswith(".py")
        if not file or file == self._kernel_file or package in ("fp8check", "__main__"):
            return False
        return package == self._package or not _is_installed(file_of(package) or file)
