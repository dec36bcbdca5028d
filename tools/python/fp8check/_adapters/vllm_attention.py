"""vLLM's Triton attention over a paged FP8 cache, called as its `TRITON_ATTN` back end calls it."""

from functools import partial
from typing import Any

from .._runner import Unsupported
from ._adapter import HALF, VLLM, Tensor, adapter

# The back end splits the keys into this many segments, unless the grid has this many blocks anyway.
_SEGMENTS, _FULL_GRID = 16, 128
_MOST_SPLIT_QUERIES = 8  # of one sequence, as in speculative decoding

_unified = partial(
    adapter,
    kernel="paged-attention",
    library=VLLM,
    # A sequence's length includes its queries. One of length 0 is padding, and is not written.
    supports={"Sq": "1..Sk", "D": range(32, 2**31), "Page": 16},
    run_on="H200, its Triton files alone: passes",
    empty_rows=["any", "zero"],
    scales=["tensor"],
    causal=["true", "false"],
    cache_layout=["nhd", "hnd"],
)


def _split_scratch(q: Tensor, batch: int, kv_heads: int) -> dict[str, Any]:
    """Without these arguments it never splits the keys, as it does in every small decode batch."""
    import torch

    tokens, heads, size = q.shape
    threshold = _FULL_GRID // kv_heads
    rows = min(batch, threshold) * min(tokens // batch, _MOST_SPLIT_QUERIES)
    empty = partial(torch.empty, rows, heads, _SEGMENTS, dtype=torch.float32, device=q.device)
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": empty(1 << (size - 1).bit_length()),
        "softmax_segm_max": empty(),
        "softmax_segm_expsum": empty(),
    }


@_unified("vllm-triton", q_dtype=HALF, dequantize=HALF)
@_unified("vllm-triton-fp8-q", out_dtype=HALF, p_scale=["any", "256", "128"])
def unified(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    block_table: Tensor,
    k_lens: Tensor,
    q_lens: Tensor | None,
    softmax_scale: float,
    causal: bool,
    window: int,
    cache_layout: str,
    out: Tensor,
) -> None:
    import torch
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    if q.element_size() == 2 and q.dtype != out.dtype:
        raise Unsupported("it dequantizes to the type of q, so set q_dtype and dequantize alike")
    if cache_layout == "hnd":  # vLLM keeps the shape of nhd, and tells by the strides
        k_cache, v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    batch, queries = q.shape[:2]
    tokens, results = q.flatten(0, 1), out.flatten(0, 1)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * queries
    if q_lens is not None:  # each sequence's queries follow the last one's, and padding comes last
        is_padding = torch.arange(queries, device=q.device) >= q_lens[:, None]
        order = is_padding.flatten().argsort(stable=True)
        tokens, results = tokens[order], torch.zeros_like(results)
        starts[1:] = q_lens.cumsum(0)
    unified_attention(
        q=tokens,
        k=k_cache,
        v=v_cache,
        out=results,
        cu_seqlens_q=starts,
        max_seqlen_q=queries,
        seqused_k=k_lens,
        max_seqlen_k=block_table.shape[1] * k_cache.shape[1],
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window - 1, 0),
        block_table=block_table,
        softcap=0,
        q_descale=q_scale if q.element_size() == 1 else None,
        k_descale=k_scale,
        v_descale=v_scale,
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR,
        **_split_scratch(tokens, batch, k_cache.shape[2]),
    )
    if q_lens is not None:
        out.flatten(0, 1)[order] = results
