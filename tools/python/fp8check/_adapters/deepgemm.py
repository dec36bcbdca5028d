"""DeepGEMM's dense FP8 GEMM. It compiles a kernel for each N and K, so a first check is slow."""

from functools import partial

from ._adapter import DEEPGEMM, Tensor, adapter

# TMA needs rows of whole 16-byte units: 8 elements of the output, and 16 of an operand.
_deepgemm = partial(adapter, kernel="blockscale", library=DEEPGEMM, supports={"N": 8, "K": 16})


# On sm_100 it keeps only the exponent of each scale, which is another contract.
@_deepgemm(
    "deepgemm",
    archs=["sm_90"],
    run_on="H200, 2.6.1: passes",
    a_scale_layout=["row-major", "tma-aligned"],
)
def deepgemm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, a_scale_layout: str
) -> None:
    """It transposes row-major scales in a kernel of its own, and reads aligned ones in place."""
    from deep_gemm import fp8_gemm_nt

    if a_scale_layout == "tma-aligned":
        a_scale = a_scale.T[: len(a)]
    fp8_gemm_nt((a, a_scale), (b, b_scale), out)


@_deepgemm(
    "deepgemm-ue8m0",
    archs=["sm_10?"],
    block=["1x128"],
    a_scale_layout=["packed-ue8m0"],
    b_scale_layout=["packed-ue8m0"],
)
def deepgemm_packed(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    from deep_gemm import fp8_gemm_nt

    fp8_gemm_nt((a, a_scale.T[: len(a)]), (b, b_scale.T[: len(b)]), out)
