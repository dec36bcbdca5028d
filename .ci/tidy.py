"""Runs clang-tidy on C++ files, skipping each source that passed with the same inputs before.

usage: tidy.py BUILD_DIR CACHE_DIR FILE...    (from the project's root)

A header is checked through a source that includes it, and a source with the rest of its folder.
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

TIDY = "clang-tidy-22"
ROOT = Path.cwd()


class Source:
    def __init__(self, path: Path, command: list[str]) -> None:
        self.path = path
        self.compiler, *self.flags = command
        self._inputs: list[Path] = []

    def inputs(self) -> list[Path]:
        """This file, and every header that it includes."""
        if not self._inputs:
            command = [self.compiler, *self.flags, "-w", "-M", str(self.path)]
            rule = subprocess.check_output(command, text=True)
            names = shlex.split(rule.replace("\\\n", " "))[1:]
            self._inputs = [Path(name).resolve() for name in names]
        return self._inputs

    def key(self) -> str:
        """Differs if clang-tidy's answer can, and is the same in any checkout."""
        parts = [tidy_version(), *self.flags]
        parts += [f"{path} {digest(path)}" for path in [ROOT / ".clang-tidy", *self.inputs()]]
        return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


@cache
def tidy_version() -> str:
    return subprocess.check_output([TIDY, "--version"], text=True).splitlines()[0]


@cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else "missing"


def read_sources(build: Path) -> dict[Path, Source]:
    sources: dict[Path, Source] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        command = shlex.split(entry["command"])
        if path.parent.name == "Unity":
            # The static analyser looks into included sources only from a file of such a name.
            path = Path(shutil.copy(path, path.with_name(f"UnifiedSource_{path.name}")))
        sources.setdefault(path, Source(path, command[: command.index("-o")]))
    # CMake records no command for what nvcc compiles.
    cuda = "clang++-22 -x cuda --cuda-host-only -nocudalib -std=c++20 -Idevice -Idevice/include"
    for path in [*ROOT.glob("device/**/*.cu"), *ROOT.glob("docs/examples/*.cu")]:
        sources[path] = Source(path, [*cuda.split(), '-DFP8CHECK_CUDA_LIBRARIES=""'])
    for path in ROOT.glob("property_tests/**/*.cu"):
        sources[path] = Source(path, [*cuda.split(), "-Ireference/src", "-Ireference/include"])
    return sources


def choose(files: list[Path], sources: dict[Path, Source]) -> tuple[list[Source], list[Path]]:
    """Sources that cover the files, and the files that the host's compiler never reads."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(Source.inputs, sources.values()))
    chosen: list[Source] = []
    unread = []
    # Sources come first, since they cover most headers.
    for file in sorted(files, key=lambda file: file.suffix == ".h"):
        if any(file in source.inputs() for source in chosen):
            continue
        users = [source for source in sources.values() if file in source.inputs()]
        if users:
            chosen.append(min(users, key=lambda source: len(source.inputs())))
        else:
            unread.append(file)
    return chosen, unread


def check(source: Source, passes: Path) -> bool:
    passed = passes / source.key()
    if passed.exists():
        return True
    # The compilers' own warnings are the build's concern.
    command = [TIDY, "--quiet", str(source.path), "--", *source.flags, "-w"]
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    if result.returncode == 0:
        passed.touch()
    else:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    build, passes, *files = (Path(argument).resolve() for argument in sys.argv[1:])
    passes.mkdir(parents=True, exist_ok=True)
    chosen, unread = choose(files, read_sources(build))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda source: check(source, passes), chosen))
    for file in unread:
        print(f"{file.relative_to(ROOT)}: no clang-tidy, as no host target reads it")
    print(f"clang-tidy: {results.count(False)} of {len(chosen)} sources have findings")
    # Only GPU compilers read some headers, but every source must have a target.
    return 0 if all(results) and all(file.suffix == ".h" for file in unread) else 1


if __name__ == "__main__":
    sys.exit(main())
