"""A child process that answers questions, and the memory that it shares with its parent."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

_GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


class Died(Exception):
    pass


class Hung(Exception):
    pass


def die_with_parent() -> None:
    """Strictly, with the thread that started this process."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def python_running(code: str) -> list[str]:
    """The words that start a Python which finds modules where this one does."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; {code}"]


class SharedMemory:
    def __init__(self, file: int | None = None) -> None:
        # /dev/shm is tiny in a container, and not every build of Python has os.memfd_create.
        self.file = _LIBC.memfd_create(b"fp8check", 1) if file is None else file
        if self.file < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.file)
        self._bytes = np.empty(0, np.uint8)

    def parts(self, sizes: Sequence[int]) -> list[Any]:
        """Arrays of bytes, which are the same in each process that asks for these sizes."""
        if (total := sum(sizes)) > len(self._bytes):
            os.ftruncate(self.file, max(total, os.fstat(self.file).st_size))
            self._bytes = np.frombuffer(mmap.mmap(self.file, total), np.uint8)
        ends = itertools.accumulate(sizes)
        return [self._bytes[end - size : end] for size, end in zip(sizes, ends, strict=True)]


class Process:
    """`code` must call `parent()`, and answer each question that it receives."""

    def __init__(self, code: str, environment: Mapping[str, str]) -> None:
        self.memory = SharedMemory()
        self._connection, theirs = Pipe()
        with theirs:
            files = [theirs.fileno(), self.memory.file]
            on_main_thread = threading.current_thread() is threading.main_thread()
            self._child = subprocess.Popen(
                [*python_running(code), *map(str, [*files, int(on_main_thread)])],
                pass_fds=files,
                env={**os.environ, **environment},
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._connection, self._child)

    def ask(self, question: Any, seconds: float) -> Any:
        try:
            self._connection.send(question)
            deadline = time.monotonic() + seconds
            # A process that the kernel forked may hold the pipe open after the child's death.
            while not self._connection.poll(min(0.5, seconds)):
                if self._child.poll() is not None:
                    raise EOFError
                if time.monotonic() >= deadline:
                    raise Hung
            answer = self._connection.recv()
        except (EOFError, OSError):
            status = _stop(self._connection, self._child)
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Died(how) from None
        except BaseException:  # a hang, or Ctrl-C
            _kill(self._child)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer


def parent() -> tuple[Connection, SharedMemory]:
    """The child's ends."""
    pipe, memory, on_main_thread = map(int, sys.argv[1:])
    del sys.argv[1:]
    if on_main_thread:  # otherwise a hung kernel would keep its GPU after the run was killed
        die_with_parent()
    return Connection(pipe), SharedMemory(memory)


def _kill(child: subprocess.Popen[bytes]) -> None:
    """With all that it started, such as a compiler that holds a library's build lock."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def _stop(connection: Connection, child: subprocess.Popen[bytes]) -> int:
    connection.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    _kill(child)
    # One that is stuck in a GPU's driver may never end.
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.wait(_GRACE_SECONDS)
    return -signal.SIGKILL
