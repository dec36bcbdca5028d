"""Each takes row-major tensors, and prepares them as the library's own callers do."""

from functools import partial
from typing import Any

from .._runner import Unsupported
from ._adapter import AITER, ANY_FLOAT, CONTIGUOUS, HALF, TORCH, Tensor, adapter
from ._picked import a8w8_keys, gemm_keys, triton_a8w8_keys
from ._rows import Tuning, aiter_config, aiter_config_tables, aiter_csv, aiter_csv_tables

_aiter = partial(adapter, kernel="a8w8", library=AITER, archs=["gfx"], out_dtype=HALF)
_aiter_ck = partial(_aiter, supports={"N": 16, "K": 128, **CONTIGUOUS})
_aiter_triton = partial(_aiter, run_on="H200, with tables of our own")
_CDNA = ("gfx942", "gfx950")
# The Triton launchers shrink the tile to a shorter K, and an 8-bit tl.dot may then not compile.
_WHOLE_STEP = {"K": range(32, 2**31)}


def _need_e4m3_or_int8(a_dtype: Any, b_dtype: Any) -> None:
    if a_dtype != b_dtype or "e5m2" in str(a_dtype):
        raise Unsupported("it takes two e4m3 operands or two of int8")


def _batched(bias: Tensor | None, b: Tensor) -> Tensor | None:
    """aiter has a bias [B,1,N]."""
    return None if bias is None else bias.repeat(len(b), 1, 1)


@adapter(
    "torch",
    "a8w8",
    TORCH,
    archs=["sm_", *_CDNA, "gfx12??"],
    supports={"N": 16, "K": 16},
    run_on="H200",
    out_dtype=(*ANY_FLOAT, "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"),
    a_scale_per=("token", "tensor"),
    b_scale_per=("channel", "tensor"),
)
def torch_scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    result_scale: Tensor | None,
    out: Tensor,
    a_dtype: Any,
    b_dtype: Any,
    accumulate: str,
) -> None:
    import torch

    if a_dtype == torch.int8 or a_dtype == b_dtype == torch.float8_e5m2:
        raise Unsupported("_scaled_mm takes neither int8 nor two e5m2 operands")
    if bias is not None and out.dtype == torch.float32:
        raise Unsupported("_scaled_mm adds no bias to an f32 output")
    if a_scale.dim() == 2 or b_scale.dim() == 2:  # both must then be by row
        if out.element_size() == 1:
            raise Unsupported("an FP8 output needs a_scale_per=tensor and b_scale_per=tensor")
        a_scale = a_scale.expand(len(a), 1).contiguous()
        b_scale = b_scale.expand(len(b), 1).contiguous().view(1, -1)
    fast = accumulate == "fast"
    try:
        torch._scaled_mm(
            a, b.T, a_scale, b_scale, bias, result_scale, out.dtype, use_fast_accum=fast, out=out
        )
    except RuntimeError as error:
        # As with row scales, fast accumulation and a bias, at a long K and a small M.
        if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
            raise
        raise Unsupported("cuBLASLt has no kernel for it") from error


@_aiter_ck("aiter", tables=aiter_csv_tables("a8w8_tuned_gemm"), keys_at=a8w8_keys)
def aiter_plain(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    a_dtype: Any,
    b_dtype: Any,
    out_dtype: Any,
    tuning: Tuning,
) -> Tensor:
    from aiter import gemm_a8w8

    _need_e4m3_or_int8(a_dtype, b_dtype)
    with aiter_csv(tuning, "a8w8"):
        return gemm_a8w8(a, b, a_scale, b_scale, bias, out_dtype)


@_aiter_ck(
    "aiter-bpreshuffle",
    archs=[*_CDNA, "gfx1250"],
    tables=aiter_csv_tables("a8w8_bpreshuffle_tuned_gemm"),
    keys_at=partial(gemm_keys, "a8w8_bpreshuffle"),
    # Its default kernels take only whole tiles, of up to 256 columns, and none takes K = 128.
    plan_within=lambda arch: {"N": 256, "K": range(256, 2**31, 128)},
)
def aiter_bpreshuffle(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_dtype: Any,
    b_dtype: Any,
    out_dtype: Any,
    tuning: Tuning,
) -> Tensor:
    import aiter
    from aiter.ops.shuffle import shuffle_weight

    _need_e4m3_or_int8(a_dtype, b_dtype)
    shuffled = shuffle_weight(b, layout=(16, 16))
    with aiter_csv(tuning, "a8w8_bpreshuffle"):
        if b.is_floating_point():
            return aiter.gemm_a8w8_bpreshuffle(a, shuffled, a_scale, b_scale, None, out_dtype)
        # The assembly kernels take int8, and must be given a bias.
        zeros = b_scale.new_zeros(1, len(b))
        return aiter.gemm_a8w8_ASM(a, shuffled, a_scale, b_scale, zeros, out_dtype)


@_aiter_ck(
    "aiter-batched",
    archs=_CDNA,
    tables=aiter_csv_tables("a8w8_tuned_batched_gemm"),
    # Its default kernels for M < 64 prefetch up to three tiles of K, and need one more.
    plan_within=lambda arch: {"K": range(512, 2**31, 128)},
    a_dtype=["int8"],
    batched=["true"],
)
def aiter_batched(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: Any,
    tuning: Tuning,
) -> Tensor:
    from aiter import batched_gemm_a8w8_CK

    with aiter_csv(tuning, "a8w8_batched"):
        return batched_gemm_a8w8_CK(a, b, a_scale, b_scale.mT, _batched(bias, b), out_dtype)


@_aiter_triton(
    "aiter-triton",
    supports=_WHOLE_STEP,
    tables=aiter_config_tables("GEMM-A8W8"),
    keys_at=triton_a8w8_keys,
)
def aiter_triton(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor,
    a_dtype: Any,
    b_dtype: Any,
    tuning: Tuning,
) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a8w8 import gemm_a8w8

    with aiter_config(tuning, "GEMM-A8W8"):
        gemm_a8w8(a, b, a_scale, b_scale, bias, out.dtype, y=out)


@_aiter_triton(
    "aiter-triton-per-token",
    supports=_WHOLE_STEP,
    tables=aiter_config_tables("GEMM-A8W8_PER_TOKEN_SCALE"),
)
def aiter_per_token(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, tuning: Tuning
) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a8w8_per_token_scale import gemm_a8w8_per_token_scale

    with aiter_config(tuning, "GEMM-A8W8_PER_TOKEN_SCALE"):
        gemm_a8w8_per_token_scale(a, b, a_scale, b_scale, out.dtype, y=out)


@_aiter_triton(
    "aiter-triton-batched",
    tables=aiter_config_tables("BATCHED_GEMM-A8W8"),
    a_dtype=["int8"],
    batched=["true"],
    bias_add=["after-round"],
)
def aiter_triton_batched(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tuning: Tuning,
) -> None:
    from aiter.ops.triton.gemm.batched.batched_gemm_a8w8 import batched_gemm_a8w8

    with aiter_config(tuning, "BATCHED_GEMM-A8W8"):
        batched_gemm_a8w8(a, b, a_scale, b_scale.mT, _batched(bias, b), out.dtype, YQ=out)
