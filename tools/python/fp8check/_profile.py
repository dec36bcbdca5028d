"""A profile belongs to the whole process, so calls with different ones must take turns."""

import contextlib
import os
import threading
from collections.abc import Iterator

from . import _core

File = str | os.PathLike[str] | None


def path_of(option: str, file: File) -> str:
    """Empty for None. An empty path is more likely an unset variable than a wish for none."""
    if file == "":
        raise _core.Error(f"{option}= is empty: give a path, or None")
    return os.fspath(file or "")


class _Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._file = ""
        self._threads: list[int] = []  # once for each call under way

    @contextlib.contextmanager
    def using(self, profile: File) -> Iterator[None]:
        file, thread = path_of("profile", profile), threading.get_ident()
        with self._changed:
            if thread not in self._threads:
                self._changed.wait_for(lambda: not self._threads or self._file == file)
            elif file not in ("", self._file):  # from the function under test
                raise _core.Error("a call inside a check cannot have a profile of its own")
            if file and not self._threads:
                _core.use_profile(file)
                self._file = file
            self._threads.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._threads.remove(thread)
                if self._file and not self._threads:
                    _core.use_profile("")
                    self._file = ""
                self._changed.notify_all()


using = _Turns().using
