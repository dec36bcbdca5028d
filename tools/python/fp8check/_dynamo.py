"""Keeping `torch.compile` from running a function eagerly once it has seen a few shapes."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ._patching import Patches, replaced

# Each has its present name first, and then that of older releases.
_LIMITS = (
    ("recompile_limit", "cache_size_limit"),
    ("accumulated_recompile_limit", "accumulated_cache_size_limit"),
)
_LIMIT_TESTS = ("exceeds_recompile_limit", "exceeds_cache_size_limit")


def _limits(dynamo: Any) -> list[str]:
    present = ([name for name in names if hasattr(dynamo.config, name)] for names in _LIMITS)
    return [names[0] for names in present if names]


@contextlib.contextmanager
def _without_limits(dynamo: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _limits(dynamo):
            stack.enter_context(replaced(dynamo.config, name, sys.maxsize))
        # The function may set a limit of its own, as torch.compile(recompile_limit=) does.
        frames = getattr(dynamo, "convert_frame", None)
        for name in _LIMIT_TESTS:
            if hasattr(frames, name):
                stack.enter_context(replaced(frames, name, lambda *_: (False, "")))
        yield


ALWAYS_COMPILING = Patches({"torch._dynamo": _without_limits})


def has_compiled() -> bool:
    """Whether Dynamo has compiled any function that still exists."""
    with contextlib.suppress(KeyError, AttributeError):  # not loaded, or laid out otherwise
        return any(seen() for seen in sys.modules["torch._dynamo"].convert_frame.input_codes.seen)
    return False


def clear_full_caches() -> None:
    """Makes Dynamo forget each function that has reached a limit, so that it compiles it again.

    Before a check, such a function would run eagerly in it. After one, it would for its user.
    """
    dynamo: Any = sys.modules.get("torch._dynamo")
    with contextlib.suppress(AttributeError):  # it is not loaded, or is laid out otherwise
        limit = min((getattr(dynamo.config, name) for name in _limits(dynamo)), default=sys.maxsize)
        for code in filter(None, [seen() for seen in dynamo.convert_frame.input_codes.seen]):
            if len(dynamo.eval_frame._debug_get_cache_entry_list(code)) >= limit:
                dynamo.eval_frame.reset_code(code)
