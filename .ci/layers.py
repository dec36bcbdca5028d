"""Fails if an #include runs against the layers that docs/developing.md draws."""

import re
import sys
from pathlib import Path

CHECK = Path("tools/check")
# Each may include itself and those before it.
LAYERS = ["io", "core", "judge", "faults", "report", "run", "identify", "sweep", "selftest"]
BELOW_OPERATIONS = LAYERS[: LAYERS.index("faults") + 1]
# An operation includes another only if it is made of it.
MADE_OF = {
    "library": ["ops/gemm"],
    "ops/convert": ["ops/quant"],
    "ops/kv_store": ["ops/attention"],
    "ops/linear": ["ops/gemm", "ops/quant"],
    "ops/mma": ["ops/gemm"],
    "ops/moe": ["ops/gemm", "ops/quant"],
    "ops/rowwise": ["ops/quant"],
}


def layer_of(path: Path) -> str:
    """The folder that counts, for a path within the checker."""
    return "/".join(path.parts[:2]) if path.parts[0] == "ops" else path.parts[0]


def may_include(source: Path, layer: str) -> bool:
    if not source.is_relative_to(CHECK):
        return source.parts[0] == "tools" and (layer in LAYERS or source.parts[1] == "bench")
    own = layer_of(source.relative_to(CHECK))
    if own in LAYERS:
        return layer in LAYERS[: LAYERS.index(own) + 1]
    if own == "include":
        return False
    return own == "ops/registry.cpp" or layer in [own, *BELOW_OPERATIONS, *MADE_OF.get(own, [])]


def main() -> int:
    wrong = [
        f"{source}: must not include {header}"
        for folder in ("reference", "device", "tools")
        for source in sorted(Path(folder).rglob("*"))
        if source.suffix in (".h", ".cpp", ".cu")
        for header in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
        if (CHECK / header).exists() and not may_include(source, layer_of(Path(header)))
    ]
    print(*wrong, f"layers: {len(wrong)} includes run the wrong way", sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
