"""Contract keys and limits, between Python's values and the text that the checker takes."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from . import _core
from ._arrays import Arrays, dtype_name

Limit = int | float | range | bool | str
Supports = Mapping[str, Limit]
File = str | os.PathLike[str] | None


def key_texts(keys: Mapping[str, Any]) -> dict[str, str]:
    return {name: _text(name, value) for name, value in keys.items() if value is not None}


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return dtype_name(value) if name.endswith("_dtype") else str(value)


def key_value(name: str, text: str, arrays: Arrays) -> Any:
    """What a function gets for a key: a dtype, a bool, a number, or else the text."""
    if name.endswith("_dtype"):
        with contextlib.suppress(KeyError):
            return arrays.dtype(text)
    if text in ("true", "false"):
        return text == "true"
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text


def limit_texts(supports: Supports | None) -> dict[str, str]:
    """As --supports takes them."""
    if supports is not None and not isinstance(supports, Mapping):
        raise _core.Error('supports= takes a dict, such as {"K": 128, "strided": False}')
    return {name: _limit(name, limit) for name, limit in (supports or {}).items()}


def _limit(name: str, limit: Limit) -> str:
    if not isinstance(limit, range):
        return _text(name, limit)
    if limit.start % limit.step != 0:
        raise _core.Error(f"supports {name}={limit}: it must start at a multiple of its step")
    return f"{limit.start}..{limit.stop - 1}/{limit.step}"


def path_of(option: str, file: File) -> str:
    """Empty for None. An empty path is more likely an unset variable than a wish for none."""
    if file == "":
        raise _core.Error(f"{option}= is empty: give a path, or None")
    return os.fspath(file or "")
