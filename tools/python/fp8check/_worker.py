"""A Runner in another process, where a crash fails one case and ends nothing else."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Any

from . import _core
from ._runner import Place, Runner, Setup

if TYPE_CHECKING:
    from ._core import _Buffer

# The worker finds modules where its parent does, and first of all this package.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; import fp8check._worker as w; w.serve()"
_GRACE_SECONDS = 5


class _Died(Exception):
    pass


class _Process:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)]
            self._child = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        weakref.finalize(self, _stop, self._connection, self._child)

    def ask(self, question: Any) -> Any:
        try:
            self._connection.send(question)
            # A process that the kernel forked may hold the pipe open after the worker's death.
            while not self._connection.poll(0.5):
                if self._child.poll() is not None:
                    raise EOFError
            answer = self._connection.recv()
        except (EOFError, OSError):
            status = _stop(self._connection, self._child)
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise _Died(how) from None
        except BaseException:  # Ctrl-C
            self._child.kill()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer


def _stop(connection: Connection, child: subprocess.Popen[bytes]) -> int:
    connection.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    child.kill()
    return child.wait()


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._process: _Process | None = None
        self.place = self._start()[1]

    def __call__(self, arch: str, keys: dict[str, str], buffers: list[_Buffer]) -> tuple[str, str]:
        process = self._process or self._start()[0]
        self._process = None
        try:
            answer, reason, images, is_healthy = process.ask((arch, keys, buffers))
        except _Died as death:
            return "failed", f"the kernel crashed, or ended its process ({death})"
        for buffer, image in zip(buffers, images, strict=True):
            buffer[-1][:] = image
        self._process = process if is_healthy else None
        return answer, reason

    def _start(self) -> tuple[_Process, Place]:
        process = _Process()
        try:
            place = process.ask(self._setup)
        except _Died as death:
            message = f"loading {self._setup.impl} ended the process ({death})"
            raise _core.Unavailable(message) from None
        self._process = process
        return process, place


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    connection = Connection(int(sys.argv[1]))
    del sys.argv[1:]
    runner = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            question = connection.recv()
            reply: object
            try:
                if runner is None:
                    runner = Runner(question)
                    reply = runner.place
                else:
                    answer, reason = runner(*question)
                    images = [buffer[-1] for buffer in question[-1]]
                    reply = answer, reason, images, runner.is_healthy()
            except (_core.Error, _core.Unavailable) as error:
                reply = error
            sys.stdout.flush()
            connection.send(reply)
