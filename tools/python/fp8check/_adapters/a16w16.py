"""Libraries give their output the operands' type, so set both: a_dtype=f16 with out_dtype=f16."""

from typing import Any

from .._runner import Unsupported
from ._adapter import AITER, HALF, TORCH, Tensor, adapter
from ._rows import Tuning, aiter_config

_ON_NVIDIA = "H200, with tables of our own"


@adapter(
    "torch",
    "a16w16",
    TORCH,
    archs=["sm_", "gfx", "cpu"],
    keys={
        "a_dtype": HALF,
        "out_dtype": HALF,
        "batched": ("false", "true"),
        "bias_add": ("f32", "after-round"),
    },
    run_on="H200",
)
def torch_matmul(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: Any) -> Tensor:
    import torch

    if out_dtype != a.dtype:
        raise Unsupported("its output has the operands' type")
    if a.dim() == 2:
        return torch.nn.functional.linear(a, b, bias)
    return a @ b.mT if bias is None else torch.baddbmm(bias, a, b.mT)


@adapter(
    "aiter-triton",
    "a16w16",
    AITER,
    archs=["gfx"],
    keys={"a_dtype": HALF, "out_dtype": HALF},
    run_on=_ON_NVIDIA,
)
def aiter_triton(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, tuning: Tuning) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a16w16 import gemm_a16w16

    with aiter_config(tuning, "GEMM-A16W16"):
        gemm_a16w16(a, b, bias, out.dtype, y=out)


# It adds its slices in the output's type. With a 16-bit output, set `partials` to that type too.
@adapter(
    "aiter-triton-atomic",
    "a16w16",
    AITER,
    archs=["gfx"],
    keys={"a_dtype": HALF, "out_dtype": ("f32", *HALF), "deterministic": ("false", "true")},
    run_on=_ON_NVIDIA,
)
def aiter_atomic(a: Tensor, b: Tensor, out: Tensor, tuning: Tuning) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a16w16_atomic import gemm_a16w16_atomic

    with aiter_config(tuning, "GEMM-A16W16-ATOMIC"):
        gemm_a16w16_atomic(a, b, out.dtype, y=out.zero_())
