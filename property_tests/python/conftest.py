"""These tests run against the installed package: see docs/python.md."""

import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shell(monkeypatch):
    """Runs a command line, with this Python's programs first and the test kernels importable."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)

    def run(line):
        return subprocess.run(shlex.split(line), capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def provide(monkeypatch):
    """Makes each function importable under its "module:name", in place of a library's."""

    def install(entry_points):
        modules = {}
        for entry, fn in entry_points.items():
            module, _, name = entry.partition(":")
            setattr(modules.setdefault(module, types.ModuleType(module)), name, fn)
            monkeypatch.setitem(sys.modules, module, modules[module])

    return install
