"""Each takes row-major tensors, and prepares them as the library's own callers do."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._runner import Unsupported
from ._adapter import AITER, ANY_FLOAT, HALF, SGLANG, TORCH, UNSET, VLLM, Tensor, adapter
from ._picked import gemm_keys
from ._rows import (
    Tuning,
    aiter_config,
    aiter_config_tables,
    aiter_csv,
    aiter_csv_tables,
    sglang_config,
    vllm_config,
    vllm_tables,
)

_BLOCK = [128, 128]
_WHOLE_TILES = {"N": 16, "K": 128, "strided": False}

_blockscale = partial(adapter, kernel="blockscale")
_torch = partial(
    _blockscale,
    library=TORCH,
    supports={"M": 4, "N": 16, "K": 16},
    out_dtype=ANY_FLOAT,
    block=("128x128", "1x128"),
    a_block_rows=(UNSET, "1", "128"),
)
_aiter = partial(_blockscale, library=AITER, archs=["gfx"], supports=_WHOLE_TILES, out_dtype=HALF)
_triton = partial(_blockscale, supports={"strided": False}, out_dtype=ANY_FLOAT)


def _column_major(scale: Tensor) -> Tensor:
    """With the strides (1, rows), even where a length is 1."""
    return scale.new_empty(scale.shape[::-1]).T.copy_(scale)


def _cutlass_columns(arch: str) -> int:
    """N must be a multiple of this."""
    return 128 if arch.startswith("sm_12") else 16


@contextlib.contextmanager
def _where_torch_has_blocks(a: Tensor, a_scale: Tensor, block: str) -> Iterator[None]:
    """Which GPUs have block scales depends on torch's build, and it says so in these words."""
    if len(a_scale) != len(a) and block != "1x128":
        raise Unsupported("only one operand may have square blocks: add --set block=1x128")
    try:
        yield
    except RuntimeError as error:
        if "only supported" in str(error) or isinstance(error, NotImplementedError):
            raise Unsupported(str(error)) from None
        raise


@_torch("torch", run_on="H200, torch 2.11: FAILS (see docs/adapters.md#findings)")
def torch_scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, block: str
) -> None:
    import torch

    of_a = _column_major(a_scale) if len(a_scale) == len(a) else a_scale
    of_b = _column_major(b_scale) if block == "1x128" else b_scale
    with _where_torch_has_blocks(a, a_scale, block):
        torch._scaled_mm(a, b.T, of_a, of_b.T, out_dtype=out.dtype, out=out)


@_torch("torch-functional", run_on="H200, torch 2.11: passes")
def torch_functional(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: Any, block: str
) -> Tensor:
    from torch.nn.functional import ScalingType, pad, scaled_mm

    def prepared(scale: Tensor, by_row: bool) -> tuple[Tensor, Any]:
        if by_row:
            return _column_major(scale), ScalingType.BlockWise1x128
        return pad(scale, (0, -scale.shape[1] % 4)).T, ScalingType.BlockWise128x128

    of_a = prepared(a_scale, len(a_scale) == len(a))
    of_b = prepared(b_scale, block == "1x128")
    with _where_torch_has_blocks(a, a_scale, block):
        return scaled_mm(a, b.T, *of_a, *of_b, output_dtype=out_dtype)


@_aiter(
    "aiter",
    tables=aiter_csv_tables("a8w8_blockscale_tuned_gemm"),
    keys_at=partial(gemm_keys, "a8w8_blockscale"),
)
def aiter_plain(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: Any, tuning: Tuning
) -> Tensor:
    from aiter import gemm_a8w8_blockscale

    with aiter_csv(tuning, "a8w8_blockscale"):
        return gemm_a8w8_blockscale(a, b, a_scale, b_scale, out_dtype)


@_aiter(
    "aiter-bpreshuffle",
    run_on="H200, its Triton fallback alone: passes; never on AMD",
    tables=aiter_csv_tables("a8w8_blockscale_bpreshuffle_tuned_gemm"),
    keys_at=partial(gemm_keys, "a8w8_blockscale_bpreshuffle"),
    # Its default CK kernel takes only whole tiles. Other GPUs get the Triton kernel.
    plan_within=lambda arch: {"N": 64} if arch.startswith("gfx9") else {},
)
def aiter_bpreshuffle(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: Any, tuning: Tuning
) -> Tensor:
    from aiter import gemm_a8w8_blockscale_bpreshuffle
    from aiter.ops.shuffle import shuffle_weight

    # The bytes are [K/128,M], under the shape [M,K/128].
    relabelled = a_scale.T.contiguous().view(a_scale.shape)
    shuffled = shuffle_weight(b, layout=(16, 16))
    with aiter_csv(tuning, "a8w8_blockscale_bpreshuffle"):
        return gemm_a8w8_blockscale_bpreshuffle(a, shuffled, relabelled, b_scale, out_dtype)


@_aiter(
    "aiter-triton",
    supports={"K": range(128, 2**31)},
    run_on="H200, its Triton files alone: passes; never on AMD",
    tables=aiter_config_tables("GEMM-A8W8_BLOCKSCALE"),
)
def aiter_triton(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, tuning: Tuning
) -> None:
    from aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale import gemm_a8w8_blockscale

    with aiter_config(tuning, "GEMM-A8W8_BLOCKSCALE"):
        gemm_a8w8_blockscale(a, b, a_scale, b_scale, out.dtype, y=out)


@_aiter("aiter-triton-preshuffled", tables=aiter_config_tables("GEMM-A8W8_BLOCKSCALE_PRESHUFFLED"))
def aiter_triton_preshuffled(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, tuning: Tuning
) -> None:
    from aiter.ops.shuffle import shuffle_weight
    from aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale import gemm_a8w8_blockscale_preshuffle

    shuffled = shuffle_weight(b, layout=(16, 16)).reshape(len(b) // 16, -1)
    with aiter_config(tuning, "GEMM-A8W8_BLOCKSCALE_PRESHUFFLED"):
        gemm_a8w8_blockscale_preshuffle(
            a, shuffled, a_scale, b_scale, out.dtype, y=out, is_x_scale_tranposed=False
        )


@_triton(
    "vllm-triton",
    library=VLLM,
    run_on="H200, the kernel's file from 0.35.0 alone: passes",
    tables=vllm_tables("model_executor/layers/quantization/utils/configs"),
)
def vllm_triton(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: Any, tuning: Tuning
) -> Tensor:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    loader = "vllm.model_executor.layers.quantization.utils.fp8_utils:get_w8a8_block_fp8_configs"
    with vllm_config(tuning, "vllm", loader):
        return w8a8_triton_block_scaled_mm(a, b, a_scale, b_scale, _BLOCK, out_dtype)


@adapter(
    "vllm-cutlass",
    "blockscale",
    VLLM,
    archs=["sm_90", "sm_1??"],
    supports=_WHOLE_TILES,
    plan_within=lambda arch: {"N": _cutlass_columns(arch)},
    out_dtype=HALF,
)
def vllm_cutlass(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: Any, arch: str
) -> Tensor:
    from vllm._custom_ops import cutlass_scaled_mm

    if len(b) % _cutlass_columns(arch) != 0:
        raise Unsupported(f"on {arch}, vLLM calls it only if N%{_cutlass_columns(arch)} = 0")
    return cutlass_scaled_mm(a, b.T, _column_major(a_scale), b_scale.T, out_dtype)


@_triton(
    "sglang-triton",
    library=SGLANG,
    run_on="H200, the kernel's file from 1.0.1 alone: passes",
    tables=vllm_tables("kernels/ops/gemm/configs"),
)
def sglang_triton(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: Any, tuning: Tuning
) -> Tensor:
    from sglang.kernels.ops.gemm.fp8_kernel import w8a8_block_fp8_matmul_triton

    with sglang_config(tuning):
        return w8a8_block_fp8_matmul_triton(a, b, a_scale, b_scale, _BLOCK, out_dtype)
