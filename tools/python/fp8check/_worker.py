"""A Runner in another process, where a crash or a hang fails one case and ends nothing else."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _adapters, _core
from ._process import Died, Hung, Process, SharedMemory, parent, python_running
from ._runner import Buffer, Place, Runner, Setup

if TYPE_CHECKING:
    from ._core import _Buffer, _Sources

_USUAL_SECONDS = 600
_COMPILING_SECONDS = 3600  # for a library that builds the kernels of a table when it is called
_MOST_FAILED_STARTS = 3  # in a row


class Worker:
    def __init__(self, setup: Setup, timeout: float) -> None:
        self._setup = setup
        self._timeout = timeout
        self._adapter = _adapters.find(setup.impl, setup.kernel)
        self._environment: Mapping[str, str] = {}
        self._process: Process | None = None
        self._failed_starts: list[str] = []
        self._versions: dict[str, str] = {}
        self._sources: _Sources = {}
        self.place = self._start()

    def __call__(
        self, arch: str, keys: dict[str, str], tuning: dict[str, str], fields: list[_Buffer]
    ) -> tuple[str, str]:
        # A library reads its variables once.
        environment = self._adapter.library.environment(tuning) if self._adapter else {}
        if environment != self._environment:
            self._process, self._environment, self._failed_starts = None, environment, []
        if self._process is None and len(self._failed_starts) < _MOST_FAILED_STARTS:
            try:
                self._start()
            except (_core.Error, _core.Unavailable, OSError) as error:
                self._failed_starts.append(str(error))
        process, self._process = self._process, None
        if process is None:
            return "unavailable", f"its process cannot start again: {self._failed_starts[-1]}"

        buffers = [Buffer(*one) for one in fields]
        sized = [
            one._replace(pieces={at: len(x) for at, x in one.pieces.items()}) for one in buffers
        ]
        try:
            memory = process.memory_of(sum(_pieces(sized)))
        except OSError as error:
            return "unavailable", f"no memory can be shared with its process: {error}"
        pairs = list(zip(_pieces(buffers), memory.parts(_pieces(sized)), strict=True))
        for own, shared in pairs:
            shared[:] = own
        seconds = self._timeout or (_COMPILING_SECONDS if environment else _USUAL_SECONDS)
        try:
            (answer, reason), is_healthy, self._versions, sources = process.ask(
                (arch, keys, tuning, sized, memory.id, memory.size), seconds
            )
        except Died as death:
            return "failed", f"the kernel crashed, or ended its process ({death})"
        except Hung:
            return "failed", f"the kernel timed out: it did not return in {seconds:g} s (--timeout)"
        for own, shared in pairs:
            own[:] = shared
        self._sources = {**sources, **self._sources} if sources else self._sources
        self._process = process if is_healthy else None
        return answer, reason

    def versions(self) -> dict[str, str]:
        return self._versions

    def sources(self) -> _Sources:
        return self._sources

    def _start(self) -> Place:
        process = Process("import fp8check._worker as w; w.serve()", self._environment)
        seconds = max(self._timeout, _USUAL_SECONDS)
        try:
            loaded: tuple[Place, _Sources] = process.ask(self._setup, seconds)
        except Died as death:
            message = f"loading {self._setup.impl} ended the process ({death})"
            raise _core.Unavailable(message) from None
        except Hung:
            message = f"loading {self._setup.impl} took over {seconds:g} s (--timeout)"
            raise _core.Unavailable(message) from None
        self._process, self._failed_starts = process, []
        self._sources = {**loaded[1], **self._sources}
        return loaded[0]


class InProcess:
    """A Runner in this process. Once a fault has made the GPU refuse all work from here, a function
    that another process can import goes on in a Worker, so that the fault costs one case."""

    def __init__(self, setup: Setup, name: str | None) -> None:
        self._runner: Runner | Worker = Runner(setup)
        self.place = self._runner.place
        self._in_worker = name and dataclasses.replace(
            setup, impl=name, framework=self.place.framework, device=self.place.device
        )

    def __call__(
        self, arch: str, keys: dict[str, str], tuning: dict[str, str], fields: list[_Buffer]
    ) -> tuple[str, str]:
        if self._in_worker and isinstance(self._runner, Runner) and not self._runner.is_healthy():
            self._runner = Worker(self._in_worker, 0)
        return self._runner(arch, keys, tuning, fields)

    def versions(self) -> dict[str, str]:
        return self._runner.versions()

    def sources(self) -> _Sources:
        return self._runner.sources()


def command() -> list[str]:
    """The words that start the `fp8check` command as it runs here."""
    return python_running("import fp8check.__main__ as m; sys.exit(m._main())")


def serve() -> None:
    connection = parent()
    runner = memory = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            question = connection.recv()
            reply: object
            try:
                if runner is None:
                    runner = Runner(question)
                    reply = runner.place, runner.sources()
                else:
                    arch, keys, tuning, sized, memory_id, memory_size = question
                    if memory is None or memory.id != memory_id:
                        memory = SharedMemory(memory_id, memory_size)
                    known = runner.sources()
                    outcome = runner(arch, keys, tuning, _filled(sized, memory))
                    sources = None if runner.sources() is known else runner.sources()
                    reply = outcome, runner.is_healthy(), runner.versions(), sources
            except (_core.Error, _core.Unavailable) as error:
                reply = error
            sys.stdout.flush()
            connection.send(reply)


def _pieces(buffers: list[Buffer]) -> list[Any]:
    return [piece for buffer in buffers for piece in buffer.pieces.values()]


def _filled(sized: list[Buffer], memory: SharedMemory) -> list[_Buffer]:
    """With each piece in place of its length."""
    parts = iter(memory.parts(_pieces(sized)))
    return [one._replace(pieces={at: next(parts) for at in one.pieces}) for one in sized]
