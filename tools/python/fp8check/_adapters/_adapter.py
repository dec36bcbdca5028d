"""What an adapter declares."""

import glob
import importlib.machinery
import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _core
from .._keys import Supports, limit_texts
from .._loading import Kernel
from ._environment import aiter_environment

Tensor = Any
Register = Callable[[Kernel], Kernel]

HALF = ("bf16", "f16")
ANY_FLOAT = (*HALF, "f32")
CONTIGUOUS = {"strided": False}
ANYWHERE = ("sm_", "gfx", "cpu")

# These keys say how a result is judged, and ask nothing of the function.
_FREEDOMS = {"accumulate", "partials", "splits", "deterministic", "unit"}


@dataclass(frozen=True)
class Library:
    module: str  # "package", or "package.module" where the package's name alone is ambiguous
    install: str
    # The variables that point it at the table of a row.
    environment: Callable[[Mapping[str, str]], Mapping[str, str]] = lambda tuning: {}

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def is_installed(self) -> bool:
        """Imports nothing, since these libraries take many seconds to load."""
        package, _, part = self.module.partition(".")
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:  # a bare folder of that name is no library
            return False
        folders = spec.submodule_search_locations or []
        return not part or importlib.machinery.PathFinder.find_spec(part, folders) is not None

    def files(self, pattern: str) -> list[Path]:
        """Those in its package's folder that match."""
        spec = importlib.util.find_spec(self.package)
        folders = (spec and spec.submodule_search_locations) or []
        return sorted(file for folder in folders for file in Path(folder).glob(pattern))

    def require(self) -> None:
        if not self.is_installed():
            raise _core.Unavailable(f"{self.package} is not installed: {self.install}")


TORCH = Library("torch", "pip install torch")
TORCHAO = Library("torchao", "pip install torchao")
VLLM = Library("vllm", "pip install vllm")
SGLANG = Library("sglang", "pip install sglang")
AITER = Library("aiter.ops", "install it from https://github.com/ROCm/aiter", aiter_environment)
DEEPGEMM = Library("deep_gemm", "install it from https://github.com/deepseek-ai/DeepGEMM")
FMS = Library("fms_mo", "pip install fms-model-optimizer ibm-fms")


@dataclass(frozen=True)
class Adapter:
    name: str
    kernel: str
    library: Library
    fn: Kernel
    archs: tuple[str, ...]
    keys: Mapping[str, Sequence[str]]
    supports: Mapping[str, str]
    run_on: str
    tables: Sequence[str]

    def own_tables(self, arch: str, product: str) -> list[str]:
        """With no product's name, those of every GPU. A table's reader tells which is which."""
        device = glob.escape(re.sub(r"[\s/]+", "_", product)) or "*"
        # vLLM has one set of tables for the experts on every kind of H200.
        devices = {device, "NVIDIA_H200"} if "H200" in device.split("_") else {device}
        patterns = [x.format(arch=arch, device=device) for x in self.tables for device in devices]
        files = {file for pattern in patterns for file in self.library.files(pattern)}
        return sorted(str(file) for file in files)

    def default_keys(self) -> dict[str, str]:
        return {key: values[0] for key, values in self.keys.items()}

    def runs_on(self, arch: str) -> bool:
        return arch.startswith(self.archs)

    def require_gpu(self, gpu: tuple[str, str] | None) -> None:
        if not self.runs_on("cpu" if gpu is None else gpu[0]):
            wanted = ", ".join(arch + "*" * (not arch[-1].isdigit()) for arch in self.archs)
            found = "it would run on the CPU" if gpu is None else f"this one is {gpu[0]}"
            raise _core.Unavailable(
                f"{self.name} needs a GPU that torch can use ({wanted}): {found}"
            )

    def refusal(self, arch: str, keys: Mapping[str, str]) -> str:
        """Why the library cannot be held to this contract; empty if it can."""
        free = _FREEDOMS | set(self.keys) | set(inspect.signature(self.fn).parameters)
        chosen = {key: value for key, value in keys.items() if key in free}
        usual = _core.with_complete_contract(_core.make_case("", self.kernel, arch, chosen, {}, {}))
        for key, value in keys.items():
            allowed = self.keys.get(key, [usual.keys.get(key, value)])
            if value not in allowed:
                return f"{self.name} takes {key}={'|'.join(allowed)}, and not {value}"
        return ""


ADAPTERS: dict[tuple[str, str], Adapter] = {}


def adapter(
    name: str,
    kernel: str,
    library: Library,
    *,
    archs: Sequence[str] = ("sm_", "gfx"),
    supports: Supports | None = None,
    run_on: str = "",
    tables: Sequence[str] = (),
    **keys: Sequence[str],
) -> Register:
    """Registers a function of torch tensors, which imports its library only when it is called.

    archs:    how the names of the archs that it runs on begin.
    run_on:   the hardware on which it has really been run.
    tables:   patterns for the tuning tables that it reads, in its library's folder. They may have
              {arch}, and {device} for the GPU's name.
    keys:     the values that it takes for a key, its default first. A key that is neither here nor
              a parameter of the function must keep the operation's default, or the case is skipped.

    Adapters that have options in common share a `functools.partial` of this function.
    """

    def register(fn: Kernel) -> Kernel:
        ADAPTERS[name, kernel] = Adapter(
            name, kernel, library, fn, tuple(archs), keys, limit_texts(supports), run_on, tables
        )
        return fn

    return register
