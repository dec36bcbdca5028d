"""Seeing a call's Triton launches, and choosing the configs of its autotuners.

Configs vary for one autotuned kernel at a time. Only the winning config is checked under Inductor,
for a launch from another thread, and for an autotuner that does not go through Autotuner.run.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from typing import Any

from ._kernel_names import setting_text, triton_name
from ._patching import Patches, replaced

# For each autotuner, what it has learnt in one check. With this in place of its own state, it tunes
# at each new key as it would in a new process, and its own caches get no choice of ours.
TunerStates = MutableMapping[Any, dict[str, Any]]
_LEARNT = ("cache", "best_config", "configs_timings", "bench_time")

_calls: dict[int, TritonCall | None] = {}  # by thread: the process's other threads are left alone


def cannot_compile(error: BaseException) -> bool:
    """Whether Triton says that a kernel cannot be built for these arguments, or is too large."""
    kinds = {x.__name__ for x in type(error).__mro__ if x.__module__.startswith("triton")}
    named = kinds & {"CompilationError", "OutOfResources", "PTXASError"}
    return bool(named) or "PassManager::run failed" in str(error)


class TritonCall:
    """What Triton does in one call of a function under test.

    `lengths` are those of the call's tensors, or None if nobody asks what it launches. `forced` is
    a key of `configs`, from an earlier call. `wait` waits for the GPU.
    """

    def __init__(
        self,
        states: TunerStates,
        wait: Callable[[], None],
        lengths: Collection[int] | None,
        forced: str,
    ) -> None:
        self._states, self._wait, self._lengths, self._forced = states, wait, lengths, forced
        self._undo = contextlib.ExitStack()
        self._taken: set[Any] = set()
        self._tuned: list[str] = []  # the settings that the running autotuner chooses
        self.launches: list[str] = []
        self.symbols: set[str] = set()  # what a profiler calls them
        # The configs that survived pruning, each with its kernel, and whether it won every time.
        self.configs: dict[str, tuple[str, bool]] = {}
        self.ran_forced = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()
        with _HOOKS, self._undo:
            self._undo.callback(_calls.__setitem__, thread, _calls.get(thread))
            _calls[thread] = self
            for tuner in list(self._states):
                self._take_over(tuner)
            yield

    def tune(self, run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """In place of Autotuner.run, which is `run`."""
        self._take_over(tuner)
        if self._lengths is None or len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        kernel, pruned = _name_of(tuner), _pruned(tuner, args, kwargs)
        varying = _varying([*tuner.configs, *pruned])
        survivors = {_label(kernel, config, varying): config for config in pruned}
        with replaced(self, "_tuned", varying):
            if self._forced in survivors:
                ran_before, self.ran_forced = self.ran_forced, True
                try:
                    with replaced(tuner, "configs", [survivors[self._forced]]):
                        return run(tuner, *args, **kwargs)
                except Exception as error:
                    if not cannot_compile(error):
                        raise
                    self.ran_forced = ran_before
            result = run(tuner, *args, **kwargs)
        winner = _label(kernel, tuner.best_config, varying)
        for label in survivors:
            self.configs[label] = kernel, label == winner and self.configs.get(label, ("", True))[1]
        return result

    def launch(self, run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """In place of JITFunction.run, which is `run`."""
        if self._lengths is None or kwargs.get("warmup"):
            return run(kernel, *args, **kwargs)
        given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
        settings = {name: given.get(name, usual) for name, usual in _constexprs(kernel.fn).items()}
        options = sorted(kwargs.keys() - {*kernel.arg_names, "grid", "warmup"})
        settings |= {name: kwargs[name] for name in options}
        plain = {name: getattr(value, "value", value) for name, value in settings.items()}
        tuned = {name: given[name] for name in self._tuned if name in given}
        self.launches.append(triton_name(_name_of(kernel), tuned, plain, self._lengths))
        try:
            compiled = run(kernel, *args, **kwargs)
        except Exception as error:
            if cannot_compile(error):
                self.launches.pop()
            raise
        self.symbols.add(getattr(compiled, "name", ""))
        return compiled

    def _try_config(self, launch: Callable[[], None], **options: Any) -> list[float]:
        """In place of the benchmark. One launch shows any output that the tuner does not reset.

        All times are equal, so the first config that compiles wins, on any machine.
        """
        before = len(self.launches)
        launch()
        self._wait()  # if this config faults, it stays in the path
        del self.launches[before:]
        return [1.0, 1.0, 1.0]

    def _take_over(self, tuner: Any) -> None:
        if tuner in self._taken:
            return
        self._taken.add(tuner)
        learnt = self._states.get(tuner, {"cache": {}})
        theirs = _exchange(tuner, {**learnt, "do_bench": self._try_config, "cache_results": False})

        @self._undo.callback
        def give_back() -> None:
            ours = _exchange(tuner, theirs)
            self._states[tuner] = {name: ours[name] for name in _LEARNT if name in ours}


def _exchange(tuner: Any, state: dict[str, Any]) -> dict[str, Any]:
    members = vars(tuner)
    names = (*_LEARNT, "nargs", "do_bench", "cache_results")
    old = {name: members.pop(name) for name in names if name in members}
    members.update(state)
    return old


def _name_of(kernel: Any) -> str:
    while not inspect.isfunction(kernel) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", "kernel"))


@functools.lru_cache(maxsize=256)
def _constexprs(fn: Callable[..., Any]) -> dict[str, Any]:
    """With their defaults."""
    parameters = inspect.signature(fn).parameters.values()
    return {x.name: x.default for x in parameters if "constexpr" in str(x.annotation)}


def _pruned(tuner: Any, args: Any, kwargs: Any) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return list(tuner.prune_configs(dict(kwargs)))
    except Exception:  # noqa: BLE001 - if the autotuner prunes here too, it raises this itself
        return []


def _settings(config: Any) -> dict[str, Any]:
    options = {name: value for name, value in vars(config).items() if name != "kwargs"}
    return {**config.kwargs, **options}


def _varying(configs: Iterable[Any]) -> list[str]:
    """The names of the settings in which they differ."""
    each = [_settings(config) for config in configs]
    names = dict.fromkeys(name for settings in each for name in settings)
    return [x for x in names if any(settings.get(x) != each[0].get(x) for settings in each)]


def _label(kernel: str, config: Any, varying: list[str]) -> str:
    settings = _settings(config)
    shown = [setting_text(x, settings[x]) for x in varying if settings.get(x) is not None]
    return f"{' '.join(shown)} of {kernel}"


def _hook(kind: str, handler: Callable[..., Any]) -> Callable[[Any], Any]:
    """Sends the launches of one of Triton's classes to a method of the thread's TritonCall."""

    def patch(module: Any) -> contextlib.AbstractContextManager[None]:
        own = getattr(module, kind).run

        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = _calls.get(threading.get_ident())
            return (functools.partial(handler, call, own) if call else own)(kernel, *args, **kwargs)

        return replaced(getattr(module, kind), "run", run)

    return patch


_HOOKS = Patches(
    {
        "triton.runtime.autotuner": _hook("Autotuner", TritonCall.tune),
        "triton.runtime.jit": _hook("JITFunction", TritonCall.launch),
        "triton.runtime.interpreter": _hook("InterpretedFunction", TritonCall.launch),
    }
)
