from ._adapter import AITER, ANY_FLOAT, TORCH, Tensor, adapter

_SWIZZLED = ["swizzle-128x4"]


@adapter(
    "torch",
    "mxfp8",
    TORCH,
    archs=["sm_100", "sm_120"],
    keys={
        "out_dtype": ANY_FLOAT,
        "block": ["1x32"],
        "a_scale_layout": _SWIZZLED,
        "b_scale_layout": _SWIZZLED,
    },
    supports={"N": 16},
)
def torch_scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    import torch

    torch._scaled_mm(a, b.T, a_scale.flatten(), b_scale.flatten(), out_dtype=out.dtype, out=out)


@adapter(
    "aiter-triton",
    "mxfp8",
    AITER,
    archs=["gfx950"],
    keys={"out_dtype": ANY_FLOAT, "block": ("32x32", "1x32")},
    supports={"strided": False},
)
def aiter_group32(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, block: str
) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale_group32 import (
        gemm_a8w8_blockscale_group32,
    )

    rows = int(block.partition("x")[0])
    gemm_a8w8_blockscale_group32(a, b, a_scale, b_scale, out.dtype, out, weight_group_rows=rows)
