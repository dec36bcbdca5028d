"""GEMMs with one e8m0 scale for each 32 elements."""

from functools import partial

from ._adapter import AITER, ANY_FLOAT, CONTIGUOUS, TORCH, Tensor, adapter

_mxfp8 = partial(adapter, kernel="mxfp8", out_dtype=ANY_FLOAT)


@_mxfp8(
    "torch",
    library=TORCH,
    archs=["sm_1??"],
    supports={"N": 16},
    block=["1x32"],
    a_scale_layout=["swizzle-128x4"],
    b_scale_layout=["swizzle-128x4"],
)
def torch_scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    import torch

    torch._scaled_mm(a, b.T, a_scale.flatten(), b_scale.flatten(), out_dtype=out.dtype, out=out)


@_mxfp8(
    "aiter-triton", library=AITER, archs=["gfx950"], supports=CONTIGUOUS, block=("32x32", "1x32")
)
def aiter_group32(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, block: str
) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale_group32 import (
        gemm_a8w8_blockscale_group32,
    )

    rows = int(block.partition("x")[0])
    gemm_a8w8_blockscale_group32(a, b, a_scale, b_scale, out.dtype, out, weight_group_rows=rows)
