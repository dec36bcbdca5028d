"""What an adapter declares."""

import fnmatch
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
Lengths = Mapping[str, int]
Keys = Mapping[str, str]
# It gets a shape, the contract's keys with "arch", and the row of a table.
KeysAt = Callable[[Lengths, Keys, dict[str, str]], Keys]

HALF = ("bf16", "f16")
ANY_FLOAT = (*HALF, "f32")
CONTIGUOUS = {"strided": False}
ANYWHERE = ("sm_", "gfx", "cpu")
UNSET = ""  # as the default of an optional key, it leaves the key out of the contract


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
    keys_at: KeysAt | None
    plan_within: Callable[[str], Supports] | None

    def own_tables(self, arch: str, product: str) -> list[str]:
        """With no product's name, those of every GPU. A table's reader tells which is which."""
        device = glob.escape(re.sub(r"[\s/]+", "_", product)) or "*"
        # vLLM has one set of tables for the experts on every kind of H200.
        devices = {device, "NVIDIA_H200"} if "H200" in device.split("_") else {device}
        patterns = [x.format(arch=arch, device=device) for x in self.tables for device in devices]
        files = {file for pattern in patterns for file in self.library.files(pattern)}
        return sorted(str(file) for file in files)

    def default_keys(self) -> dict[str, str]:
        return {key: values[0] for key, values in self.keys.items() if values[0] != UNSET}

    def runs_on(self, arch: str) -> bool:
        return any(fnmatch.fnmatchcase(arch, f"{start}*") for start in self.archs)

    def require_gpu(self, gpu: tuple[str, str] | None) -> None:
        if not self.runs_on("cpu" if gpu is None else gpu[0]):
            wanted = ", ".join(arch + "*" * (arch[-1] in "_x") for arch in self.archs)
            found = "it would run on the CPU" if gpu is None else f"this one is {gpu[0]}"
            # Triton compiles for whichever GPU is there.
            if gpu is not None and "triton" in self.name:
                found += ". To try its Triton kernel here anyway, add --device cuda"
            raise _core.Unavailable(
                f"{self.name} needs a GPU that torch can use ({wanted}): {found}"
            )

    def refusal(self, arch: str, keys: Mapping[str, str]) -> str:
        """Why the library cannot be held to this contract; empty if it can."""
        own = {*self.keys, *inspect.signature(self.fn).parameters}
        fixed = _core.demanding_keys(self.kernel, arch).items()
        defaults = {key: value for key, value in fixed if key not in own}
        chosen = {key: value for key, value in keys.items() if key not in defaults}
        usual = _core.with_complete_contract(_core.make_case("", self.kernel, arch, chosen, {}, {}))
        defaults |= usual.keys
        for key, value in keys.items():
            allowed = self.keys.get(key, [defaults[key]])
            if value not in allowed:
                named = "|".join(filter(None, allowed))
                taken = f"{key}={named}" if named else f"only the default {key}"
                return f"{self.name} takes {taken}, and not {value}"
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
    keys_at: KeysAt | None = None,
    plan_within: Callable[[str], Supports] | None = None,
    **keys: Sequence[str],
) -> Register:
    """Registers a function of torch tensors, which imports its library only when it is called.

    archs:    how the names of the archs that it runs on begin; "?" is any character.
    run_on:   the hardware on which it has really been run.
    tables:   patterns for the tuning tables that it reads, in its library's folder. They may have
              {arch}, and {device} for the GPU's name.
    keys_at:  gives the keys of the kernel that the library picks at a shape, without running it.
              They apply to that shape alone, and may only be keys that say how a result is judged.
              A key that the user sets, or that has a default in `keys`, comes before them.
    plan_within: gives an arch's limits for the shapes that the plan chooses, if the library's
              default kernel takes fewer than `supports` does. Tables and --shape are not held to
              them.
    keys:     the values that it takes for a key, its default first. A key that is neither here nor
              a parameter of the function must keep the operation's default, or the case is skipped.
              Keys that only say how a result is judged may have any value.

    Adapters that have options in common share a `functools.partial` of this function.
    """

    def register(fn: Kernel) -> Kernel:
        options = limit_texts(supports), run_on, tables, keys_at, plan_within
        ADAPTERS[name, kernel] = Adapter(name, kernel, library, fn, tuple(archs), keys, *options)
        return fn

    return register
