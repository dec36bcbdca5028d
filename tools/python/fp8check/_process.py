"""A child process that answers questions, and the memory that it shares with its parent."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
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
_IPC_PRIVATE = _IPC_RMID = 0
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.shmat.restype = ctypes.c_ssize_t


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


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class SharedMemory:
    """System V's, since /dev/shm is tiny in a container, and `ulimit -f` limits a memfd."""

    def __init__(self, known_id: int | None, size: int) -> None:
        self.size = size
        self.id = known_id
        if self.id is None:
            self.id = _checked(_LIBC.shmget(_IPC_PRIVATE, ctypes.c_size_t(size), 0o600))
        try:
            address = _checked(_LIBC.shmat(self.id, None, 0))
        finally:
            _LIBC.shmctl(self.id, _IPC_RMID, None)  # it lasts while a process has it attached
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, _LIBC.shmdt, ctypes.c_void_p(address))
        self._bytes = np.frombuffer(memoryview(memory), np.uint8)

    def parts(self, sizes: Sequence[int]) -> list[Any]:
        """Arrays of bytes, which are the same in each process that asks for these sizes."""
        ends = itertools.accumulate(sizes)
        return [self._bytes[end - size : end] for size, end in zip(sizes, ends, strict=True)]


class Process:
    """`code` must call `parent()`, and answer each question that it receives."""

    def __init__(self, code: str, environment: Mapping[str, str]) -> None:
        self._memory: SharedMemory | None = None
        self._connection, theirs = Pipe()
        with theirs:
            files = [theirs.fileno()]
            on_main_thread = threading.current_thread() is threading.main_thread()
            self._child = subprocess.Popen(
                [*python_running(code), *map(str, [*files, int(on_main_thread)])],
                pass_fds=files,
                env={**os.environ, **environment},
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._connection, self._child)

    def memory_of(self, size: int) -> SharedMemory:
        """At least this many bytes, which the child finds by their id."""
        if self._memory is None or self._memory.size < size:
            self._memory = SharedMemory(None, size)
        return self._memory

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


def parent() -> Connection:
    """The child's end."""
    pipe, on_main_thread = map(int, sys.argv[1:])
    del sys.argv[1:]
    if on_main_thread:  # otherwise a hung kernel would keep its GPU after the run was killed
        die_with_parent()
    return Connection(pipe)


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
