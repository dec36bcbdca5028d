"""FlashInfer's FP8 kernels for Hopper. It compiles each with nvcc when it is first called."""

import functools
from functools import partial
from typing import Any

from ._adapter import CONTIGUOUS, HALF, UNSET, Library, Tensor, adapter

FLASHINFER = Library("flashinfer", "pip install flashinfer-python")

_flashinfer = partial(
    adapter, "flashinfer", library=FLASHINFER, archs=["sm_"], run_on="H100 or H200, 0.7.8: passes"
)
_WORKSPACE_BYTES = 512 << 20


# It reads the scales of `a` in this layout and writes bf16, whatever the tensors say.
@_flashinfer(
    "blockscale",
    archs=["sm_90"],
    supports={"N": 64, "K": 128, **CONTIGUOUS},
    a_scale_layout=["tma-aligned"],
)
def blockscale(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    fp8_blockscale_gemm_sm90(a, b, a_scale.T[: len(a)], b_scale, out)


@_flashinfer(
    "bmm",
    supports={"N": 16, "K": 16, **CONTIGUOUS},
    out_dtype=HALF,
    accumulate=["fast", "promoted"],
)
def bmm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    """Its cuBLASLt back end always asks for fast accumulation."""
    from flashinfer import bmm_fp8

    bmm_fp8(a, b.mT, a_scale, b_scale, out.dtype, out, backend="cublas")


@_flashinfer(
    "rmsnorm",
    x_dtype=HALF,
    weight_dtype=[UNSET],  # its CUDA kernels read the weights as x's type, whatever they are
    quant=["static"],
    rounds=["none"],
    residual_sum=["f32"],
)
def norm(
    x: Tensor, weight: Tensor, residual: Tensor | None, scale: Tensor, out: Tensor, eps: float
) -> list[Tensor]:
    from flashinfer.norm import fused_add_rmsnorm_quant, rmsnorm_quant

    if residual is None:
        rmsnorm_quant(out, x, weight, scale, eps)
        return []
    sums = residual.clone()  # it adds to the residual in place
    fused_add_rmsnorm_quant(out, x, sums, weight, scale, eps)
    return [sums]


@functools.cache
def _paged_wrapper(device: Any, layout: str) -> Any:
    import torch
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return BatchPrefillWithPagedKVCacheWrapper(workspace, layout, backend="fa2")


@_flashinfer(
    "paged-attention",
    # Each head size takes minutes to compile. It reads a NaN in the cache as a finite number, and
    # its causal mask hides nothing if there are more queries than keys.
    supports={"Sq": "1..Sk", "D": range(128, 129, 128), "nan": False, **CONTIGUOUS},
    q_dtype=["bf16"],
    p_dtype=["bf16"],
    partials=["bf16", "f32"],
    v_scale_at=["after-round", "f32"],
    scales=["tensor"],
    causal=["true", "false"],
    cache_layout=["nhd", "hnd"],
)
def paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor,
    v_scale: Tensor,
    block_table: Tensor,
    k_lens: Tensor,
    softmax_scale: float,
    causal: bool,
    cache_layout: str,
    out: Tensor,
) -> None:
    """Its decode wrapper runs this same kernel when it uses tensor cores.

    It rounds each split of the keys, then their sum, and then that times `v_scale`.
    """
    import torch

    batch, queries, heads, size = q.shape
    page, kv_heads = k_cache.shape[1:3] if cache_layout == "nhd" else k_cache.shape[2:0:-1]
    lengths = k_lens.int().cpu()
    pages = (lengths + page - 1) // page
    in_use = torch.arange(block_table.shape[1]) < pages[:, None]
    scales = {"k_scale": k_scale.item(), "v_scale": v_scale.item()}
    wrapper = _paged_wrapper(q.device, cache_layout.upper())
    wrapper.plan(
        torch.arange(batch + 1, dtype=torch.int32) * queries,
        torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int(),
        block_table.int().cpu()[in_use],
        lengths - (pages - 1).clamp(min=0) * page,
        heads,
        kv_heads,
        size,
        page,
        causal=causal,
        sm_scale=softmax_scale,
        q_data_type=q.dtype,
        kv_data_type=k_cache.dtype,
    )
    wrapper.run(q.flatten(0, 1), (k_cache, v_cache), out=out.flatten(0, 1), **scales)
