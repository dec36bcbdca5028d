"""Checks what the installed wheel and its sdist hold.

usage: contents.py SDIST
"""

import importlib.metadata
import re
import sys
import tarfile
from pathlib import Path

import fp8check

wheel = importlib.metadata.distribution("fp8check")
package = Path(fp8check.__file__).resolve().parent

# Every library that the module brought in is the wheel's copy, though this machine has its own.
loaded = re.findall(r"/\S+/lib(?:tbb|fmt|hwy|boost)\S+", Path("/proc/self/maps").read_text())
assert set(map(Path, loaded)) == set(package.with_name("fp8check.libs").iterdir()), loaded

expected = {"boost", "cli11", "eigen", "fmt", "highway", "json", "nanobind", "robin-map", "tbb"}
for back_end, name in ("cuda", "cuda-runtime"), ("hip", "hip"):
    if (package / f"libfp8check-{back_end}.so").exists():
        expected.add(name)
notices = {
    file.parent.name
    for file in wheel.files
    if file.match("*.dist-info/licenses/third-party/*/*") and b"opyright" in file.read_binary()
}
assert notices == expected, notices ^ expected

with tarfile.open(sys.argv[1]) as sdist:
    built = [name for name in sdist.getnames() if re.search(r"^[^/]+/build|\.(s?o|pyc)$", name)]
assert not built, built
