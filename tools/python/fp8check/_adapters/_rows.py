"""Making a library run a table's row, and seeing which kernel it picks. See docs/ci.md.

Each context goes around one call of the library. If the row names a kernel, it leaves what ran in
tuning["picked"].
"""

import contextlib
import importlib
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .. import _core
from .._patching import replaced
from .._runner import ForAnotherGpu, Unsupported

Tuning = dict[str, str]

_UNREAD = "a kernel of its own choice, without reading the table"
_DEFAULT = "its default kernel, since it found no such row"

# For each kind of CSV: the module that dispatches it, and its lookup.
_GEMMS = "aiter.ops.gemm_op_a8w8"
_LOOKUPS = {
    "a8w8": (_GEMMS, "get_GEMM_config_with_quant_type"),
    "a8w8_bpreshuffle": (_GEMMS, "get_GEMM_config_with_quant_type"),
    "a8w8_blockscale": (_GEMMS, "get_CKGEMM_config"),
    "a8w8_blockscale_bpreshuffle": (_GEMMS, "get_CKGEMM_config"),
    "a8w8_batched": ("aiter.ops.batched_gemm_op_a8w8", "get_CKBatchedGEMM_config"),
}
_LAUNCHER = re.compile(r"gemm_a8w8\w*_(ck|cktile|asm|flydsl)")

# What Composable Kernel and the assembly launchers say of a shape or type, before they launch.
_REFUSAL = re.compile(
    r"This GEMM is not supported!"
    r"|Wrong! Arguments not supported! Skipping gemm!"
    r"|compilation parameters does not support this GEMM problem"
    r"|Unsupported K for heuristic dispatch"
    r"|Unsupported scales/output dtype!"
    r"|cannot get heuristic kernel!"
    r"|asm only support BFloat16 output"
)


def aiter_csv_tables(name: str) -> list[str]:
    """aiter merges a table with those of single models, whose names hold its own."""
    return [f"configs/{name}.csv", f"configs/model_configs/*{name}*.csv"]


def aiter_config_tables(table: str) -> list[str]:
    """In its older layout, and in its newer one."""
    folder = table.lower().replace("-", "_")
    return [
        f"ops/triton/configs/gemm/{{arch}}-{table}.json",
        f"ops/triton/configs/gemm/{{arch}}-{table}-[BN]=*.json",
        f"ops/triton/configs/{{arch}}/triton/gemm/{folder}/*.json",
    ]


def vllm_tables(folder: str) -> list[str]:
    """Also SGLang's, which have a space in the block's shape."""
    return [f"{folder}/*,device_name={{device}},dtype=fp8_w8a8,block_shape=[[]128,*128].json"]


def aiter_lookup(table: str) -> Any:
    module, name = _LOOKUPS[table]
    return getattr(importlib.import_module(module), name)


@contextlib.contextmanager
def _skipping_refusals() -> Iterator[None]:
    """This is not for a table's own row, whose kernel was tuned at that shape and must take it."""
    try:
        yield
    except RuntimeError as error:
        # aiter wraps the error in one that quotes the row.
        cause = error.__cause__ or error
        said = str(cause).strip().partition("\n")[0]
        if type(cause) is not RuntimeError or not _REFUSAL.search(said):
            raise
        raise Unsupported(f"aiter has no kernel for it: {said}") from None


def _names_kernel(tuning: Tuning, table: str) -> bool:
    if tuning.get("kernelName") and tuning["table"] != table:
        raise _core.Unavailable(
            f"this adapter runs the rows of {table}, and not of {tuning['table']}: "
            "--shapes-only tests their shapes"
        )
    return bool(tuning.get("kernelName"))


def _replaced(
    module: str, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """The wrapper gets the library's function, and then that function's arguments."""
    holder = importlib.import_module(module)
    if not hasattr(holder, name):
        raise _core.Unavailable(
            f"this release has no {module}.{name} to show which kernel it picks"
        )
    return replaced(holder, name, partial(wrapper, getattr(holder, name)))


def _record(results: list[Any], lookup: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        results.append(lookup(*args, **kwargs))
    except (KeyError, ValueError) as error:
        raise _core.Unavailable(f"aiter cannot read the table: {error!r}") from None
    return results[-1]


def _need_rows_gpu(tuning: Tuning) -> None:
    from aiter.jit.utils.chip_info import get_cu_num

    if int(tuning.get("cu_num", get_cu_num())) != get_cu_num():
        raise ForAnotherGpu(f"it is for {tuning['cu_num']} compute units, and not {get_cu_num()}")


@contextlib.contextmanager
def aiter_csv(tuning: Tuning, table: str) -> Iterator[None]:
    """The worker's environment has pointed aiter at the table."""
    if not _names_kernel(tuning, table):
        with _skipping_refusals():
            yield
        return
    _need_rows_gpu(tuning)
    module, lookup = _LOOKUPS[table]
    rows: list[Any] = []
    launched: list[str] = []

    def launch(library: str, launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
        launched.append(library)
        return launcher(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(module, lookup, partial(_record, rows)))
        for match in filter(None, map(_LAUNCHER.fullmatch, dir(importlib.import_module(module)))):
            stack.enter_context(_replaced(module, match[0], partial(launch, match[1])))
        yield
        if table == "a8w8_batched" and rows == [None]:
            # Only the copy of this table that is compiled into the module pads M.
            aiter_lookup(table)(*(int(tuning[x]) for x in "BMNK"))
    tuning["picked"] = _picked(tuning, rows[-1], launched) if rows else _UNREAD


def _picked(tuning: Tuning, row: Any, launched: list[str]) -> str:
    if row is None:
        return _DEFAULT
    library = row.get("libtype", "ck")
    if launched and launched[0] != library:
        return f"its default {launched[0]} kernel, in place of the row's {library} one"
    other = [
        f"{column}={row[column]}"
        for column in ("libtype", "kernelId", "splitK")
        if column in tuning and str(row.get(column, "")).removesuffix(".0") != tuning[column]
    ]
    return " ".join([str(row["kernelName"]), *other])


@contextlib.contextmanager
def aiter_moe(tuning: Tuning) -> Iterator[None]:
    if not _names_kernel(tuning, "fmoe"):
        with _skipping_refusals():
            yield
        return
    _need_rows_gpu(tuning)
    plans: list[Any] = []
    with _replaced("aiter.fused_moe", "get_2stage_cfgs", partial(_record, plans)):
        yield
    stages = [stage for plan in plans[-1:] for stage in (plan.stage1, plan.stage2)]
    names = [getattr(stage, "keywords", {}).get("kernelName") for stage in stages]
    tuning["picked"] = " + ".join(filter(None, names)) or (_DEFAULT if plans else _UNREAD)


@contextlib.contextmanager
def _answering(
    tuning: Tuning, table: str, loader: str, answer: Callable[[Any], Any]
) -> Iterator[None]:
    """Triton configs are read from the library's own folder, so the loader gives the row's."""
    if not _names_kernel(tuning, table):
        yield
        return

    def load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The rows are for Triton kernels, and on some GPUs aiter takes a Gluon one.
        if "gluon" in (*args, *kwargs.values()):
            tuning["picked"] = "its Gluon kernel, which has other tables"
            return original(*args, **kwargs)
        tuning["picked"] = tuning["kernelName"]
        return answer(json.loads(tuning["json"]))

    tuning["picked"] = _UNREAD
    module, _, name = loader.partition(":")
    with _replaced(module, name, load):
        yield


def aiter_config(tuning: Tuning, table: str) -> contextlib.AbstractContextManager[None]:
    loader = "aiter.ops.triton.utils.gemm_config_utils:_get_gemm_config_cached"
    return _answering(tuning, table, loader, lambda config: (config, True))


def vllm_config(
    tuning: Tuning, table: str, loader: str, as_loaded: Callable[[Any], Any] = dict
) -> contextlib.AbstractContextManager[None]:
    """Also SGLang's. To these libraries, any other table is a list of shapes."""
    own = tuning if tuning.get("table") == table else {}
    return _answering(own, table, loader, lambda config: {1: as_loaded(config)})


def sglang_config(tuning: Tuning) -> contextlib.AbstractContextManager[None]:
    """Its loader widens a tile of K that is under a block, unless it divides one on NVIDIA."""
    module = "sglang.kernels.ops.gemm.fp8_kernel"

    def as_loaded(config: Any) -> Any:
        tile = config.get("BLOCK_SIZE_K", 128)
        keeps = tile >= 128 or (importlib.import_module(module)._is_cuda and 128 % tile == 0)
        return config if keeps else {**config, "BLOCK_SIZE_K": 128}

    return vllm_config(tuning, "vllm", f"{module}:get_w8a8_block_fp8_configs", as_loaded)
