"""Between a function and its name, "package.module:function" or "path/file.py:function"."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _core

Kernel = Callable[..., Any]


def load(name: str) -> Kernel:
    module, _, path = name.rpartition(":")
    try:
        found = _import_file(Path(module)) if module.endswith(".py") else _import(module)
    except _core.Error:
        raise
    except ImportError as error:
        raise _core.Unavailable(f"importing {module}: {missing_library(error)}") from error
    except (Exception, SystemExit) as error:
        raise _core.Error(f"importing {module} raised {error!r}") from error
    for part in path.split("."):
        found = getattr(found, _core.find_name("function", part, _public(found, part)))
    if not callable(found):
        raise _core.Error(f"{name} is a {type(found).__name__}, and not a function")
    return found  # type: ignore[no-any-return]


def missing_library(error: ImportError) -> str:
    library = (error.name or "").partition(".")[0]
    return f"{error}: install {library or 'what is missing'}, or a version of it that has this"


def _public(holder: Any, wanted: str) -> list[str]:
    if hasattr(holder, wanted):
        return [wanted]
    return [name for name, value in vars(holder).items() if callable(value)][-20:]


def _import(module: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise _core.Error(f"no module '{module}' is installed, or in this folder") from None
        raise


def _import_file(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise _core.Error(f"there is no file {file}")
    sys.path[:0] = [str(file.resolve().parent), os.getcwd()]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def title_of(fn: Kernel) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{named.__module__}:{named.__qualname__}"


def file_of(module: str) -> str:
    # Some modules make up any attribute that they are asked for.
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def source_of(impl: Kernel | str) -> tuple[str, str]:
    """The package and the file of a function that has been loaded. Either may be empty."""
    module = (impl if isinstance(impl, str) else title_of(impl)).rpartition(":")[0]
    if module.endswith(".py"):
        return "", module
    return module.partition(".")[0], file_of(module)


def loadable_name(fn: Kernel) -> str | None:
    """A name by which another process finds this very function, if it has one."""
    module_name, _, path = title_of(fn).partition(":")
    module = sys.modules.get(module_name)
    file = getattr(module, "__file__", None)
    # Importing a script would run it again.
    if file is None or module_name == "__main__" or getattr(module, path, None) is not fn:
        return None
    return f"{module_name if '.' in module_name else os.path.relpath(file)}:{path}"
