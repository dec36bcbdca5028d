"""These tests run against the installed package: see docs/python.md."""

import os
import shlex
import subprocess
import sys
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
