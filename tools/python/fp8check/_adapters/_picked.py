"""The keys of the kernel that aiter picks at a shape, found by the lookups that aiter itself uses.

Each function serves as an adapter's `keys_at`. docs/adapters.md lists the keys.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._arrays import Torch
from ._adapter import Keys, Lengths
from ._environment import AITER_VARIABLES
from ._rows import Tuning, aiter_config, aiter_lookup


def _keys_of(row: Mapping[str, Any], table: str, keys: Keys) -> Keys:
    cells = {column: str(cell) for column, cell in row.items()}
    return _core.aiter_row_keys(cells | {"table": table}, keys["arch"], keys.get("out_dtype", ""))


def _torch_dtype(name: str) -> Any:
    return Torch("cpu").dtype(name)


def _mnk(shape: Lengths) -> list[int]:
    return [shape[name] for name in "MNK"]


def gemm_keys(table: str, shape: Lengths, keys: Keys, tuning: Tuning) -> Keys:
    """With no row, aiter takes a CK kernel that does not split K."""
    from aiter.jit.core import AITER_CONFIGS

    file = getattr(AITER_CONFIGS, f"{AITER_VARIABLES[table]}_FILE")
    weights = [] if "blockscale" in table else [_torch_dtype(keys["b_dtype"])]
    row = aiter_lookup(table)(*_mnk(shape), *weights, file) or {}
    if table == "a8w8_bpreshuffle" and keys["b_dtype"] == "int8":
        row = {**row, "libtype": "asm"}  # int8 has only assembly kernels, with a row or without
    return _keys_of(row, table, keys)


def _triton_config(launcher: str, table: str, shape: Lengths, tuning: Tuning) -> Any:
    module = importlib.import_module(f"aiter.ops.triton.gemm.basic.{launcher}")
    with aiter_config(tuning, table):
        return module._get_config(*_mnk(shape))[0]


def atomic_keys(shape: Lengths, keys: Keys, tuning: Tuning) -> Keys:
    table = "GEMM-A16W16-ATOMIC"
    return _keys_of(_triton_config("gemm_a16w16_atomic", table, shape, tuning), table, keys)


def triton_a8w8_keys(shape: Lengths, keys: Keys, tuning: Tuning) -> Keys:
    """The kernel adds the bias to a rounded sum, and the one that reduces split-K does not."""
    if keys["bias"] == "false":
        return {}
    splits = _triton_config("gemm_a8w8", "GEMM-A8W8", shape, tuning).get("NUM_KSPLIT", 1)
    return {"bias_add": "after-round"} if splits == 1 else {}


def a8w8_keys(shape: Lengths, keys: Keys, tuning: Tuning) -> Keys:
    """aiter has this CK kernel for gfx9 alone, and calls its Triton one on other GPUs."""
    if keys["arch"].startswith("gfx9"):
        return gemm_keys("a8w8", shape, keys, tuning)
    return triton_a8w8_keys(shape, keys, {})


def moe_keys(shape: Lengths, keys: Keys, tuning: Tuning) -> Keys:
    """The plan that this asks for also holds aiter's default kernels."""
    from aiter import ActivationType, QuantType
    from aiter.fused_moe import get_2stage_cfgs, get_padded_M

    codes = _torch_dtype(keys["w_dtype"])
    plan = get_2stage_cfgs(
        get_padded_M(shape["M"]),
        *(shape[name] for name in ("H", "I", "E", "topk")),
        *(_torch_dtype(keys["x_dtype"]), codes, codes, QuantType.per_1x128),
        True,  # the experts are gated
        ActivationType.Silu,
        keys["weight_at"] == "input",
        *(0, 0),  # neither H nor I is padded
    )
    first = getattr(plan.stage1, "keywords", {}).get("kernelName", "")
    return _keys_of({"run_1stage": plan.run_1stage, "kernelName1": first}, "fmoe", keys)
