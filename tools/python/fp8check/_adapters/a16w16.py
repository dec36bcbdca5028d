"""Libraries give their output the operands' type, so set both: a_dtype=f16 with out_dtype=f16."""

from functools import partial
from typing import Any

from .._runner import Unsupported
from ._adapter import AITER, ANYWHERE, HALF, TORCH, Tensor, adapter
from ._picked import atomic_keys
from ._rows import Tuning, aiter_config, aiter_config_tables

_a16w16 = partial(adapter, kernel="a16w16", a_dtype=HALF, out_dtype=HALF)
_aiter = partial(_a16w16, library=AITER, archs=["gfx"], run_on="H200, with tables of our own")


@_a16w16(
    "torch",
    library=TORCH,
    archs=ANYWHERE,
    run_on="H200",
    batched=("false", "true"),
    bias_add=("f32", "after-round"),
)
def torch_matmul(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: Any) -> Tensor:
    import torch

    if out_dtype != a.dtype:
        raise Unsupported("its output has the operands' type")
    if a.dim() == 2:
        return torch.nn.functional.linear(a, b, bias)
    return a @ b.mT if bias is None else torch.baddbmm(bias, a, b.mT)


@_aiter("aiter-triton", tables=aiter_config_tables("GEMM-A16W16"))
def aiter_triton(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, tuning: Tuning) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a16w16 import gemm_a16w16

    with aiter_config(tuning, "GEMM-A16W16"):
        gemm_a16w16(a, b, bias, out.dtype, y=out)


# It adds its slices in the output's type.
@_aiter(
    "aiter-triton-atomic",
    tables=aiter_config_tables("GEMM-A16W16-ATOMIC"),
    keys_at=atomic_keys,
    out_dtype=("f32", *HALF),
    deterministic=("false", "true"),
)
def aiter_atomic(a: Tensor, b: Tensor, out: Tensor, tuning: Tuning) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a16w16_atomic import gemm_a16w16_atomic

    with aiter_config(tuning, "GEMM-A16W16-ATOMIC"):
        gemm_a16w16_atomic(a, b, out.dtype, y=out.zero_())
