"""Attention and paged caches. Each adapter's keys state the roundings that its library makes."""

from typing import Any

from .._runner import Unsupported
from ._adapter import AITER, FMS, HALF, VLLM, Tensor, adapter

_AITER_KEYS = {
    "out_dtype": ["f32"],
    "causal": ["false", "true"],
    "scales": ["kv-head", "sequence", "tensor"],
}
# These kernels cast their softmax weights with no lift, so they fail any other `p_scale`.
_UNLIFTED = {"p_scale": ["1", "128", "256"]}
_FMS_KEYS = {key: HALF for key in ("q_dtype", "dequantize", "p_dtype", "out_dtype")}
_FMS_PAGE = range(64, 65, 64)


def _by_head(scale: Tensor, tensor: Tensor, batch: int) -> Tensor:
    """As [batch, the tensor's heads]."""
    rows = scale if scale.dim() == 2 else scale[:, None]
    heads = tensor.shape[2]
    if heads % rows.shape[1] != 0:
        raise Unsupported("it takes one q_scale for each KV head")
    return rows.repeat_interleave(heads // rows.shape[1], 1).expand(batch, heads).contiguous()


def _descales(q: Tensor, k: Tensor, *scales: Tensor) -> dict[str, Tensor]:
    names = ("q_descale", "k_descale", "v_descale")
    return {name: _by_head(scale, k, len(q)) for name, scale in zip(names, scales, strict=True)}


def _window_size(window: int, causal: bool) -> tuple[int, int]:
    return (window - 1, -1 if causal else window - 1)


@adapter(
    "aiter-triton",
    "attention",
    AITER,
    keys={**_AITER_KEYS, **_UNLIFTED},
    supports={"strided": False},
    run_on="H200, its Triton files alone: passes; never on AMD",
)
def aiter_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    from aiter.ops.triton.attention.mha_v3 import flash_attn_func

    descales = _descales(q, k, q_scale, k_scale, v_scale)
    sides = _window_size(window, causal)
    return flash_attn_func(q, k, v, softmax_scale, causal, window_size=sides, **descales)


@adapter(
    "aiter-triton-mha",
    "attention",
    AITER,
    keys={
        **_AITER_KEYS,
        "scales": ["any", "head", *_AITER_KEYS["scales"]],
        "p_scale": ["per-tile"],
    },
    supports={"strided": False},
    run_on="H200, its Triton files alone: causal passes, unmasked in part; never on AMD",
)
def aiter_mha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: float,
    causal: bool,
) -> Tensor:
    """Its public wrappers take no descales."""
    from aiter.ops.triton.attention.mha import _flash_attn_forward

    return _flash_attn_forward(
        q,
        k,
        v,
        dropout_p=0.0,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size_left=-1,
        window_size_right=-1,
        bias=None,
        alibi_slopes=None,
        return_lse=False,
        return_softmax=False,
        max_seqlen_q=q.shape[1],
        max_seqlen_k=k.shape[1],
        descale_q=_by_head(q_scale, q, len(q)),
        descale_k=_by_head(k_scale, k, len(q)),
        descale_v=_by_head(v_scale, v, len(q)),
    )[0]


@adapter(
    "aiter-triton",
    "paged-attention",
    AITER,
    keys={**_AITER_KEYS, **_UNLIFTED, "prescale": ["q", "none"]},
    supports={"strided": False},
    run_on="H200, its Triton files alone: passes; never on AMD",
)
def aiter_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    block_table: Tensor,
    k_lens: Tensor,
    softmax_scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    from aiter.ops.triton.attention.mha_v3 import flash_attn_with_kvcache

    return flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        cache_seqlens=k_lens,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=_window_size(window, causal),
        page_table=block_table,
        **_descales(q, k_cache, q_scale, k_scale, v_scale),
    )


def _vllm_store(
    store: Any, tokens: tuple[Tensor, ...], caches: tuple[Tensor, ...], *scales: Tensor
) -> None:
    import torch

    k, v, slots = tokens
    name = "fp8_e5m2" if caches[0].dtype == torch.float8_e5m2 else "fp8"
    codes = [cache.view(torch.uint8) for cache in caches]
    store(k.flatten(0, -3), v.flatten(0, -3), *codes, slots.flatten().long(), name, *scales)


_VLLM_KEYS = {"x_dtype": (*HALF, "f32"), "scales": ["tensor"]}


@adapter(
    "vllm-cuda",
    "paged-store",
    VLLM,
    keys={**_VLLM_KEYS, "cache_layout": ["nhd", "hnd", "classic"]},
    supports={"D": 16, "strided": False},
)
def vllm_cuda_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    slots: Tensor,
    cache_layout: str,
    out_k_cache: Tensor,
    out_v_cache: Tensor,
) -> None:
    from vllm import _custom_ops as ops

    caches = (out_k_cache.copy_(k_cache), out_v_cache.copy_(v_cache))
    if cache_layout == "hnd":  # vLLM keeps the shape of nhd, and tells by the strides
        caches = (caches[0].transpose(1, 2), caches[1].transpose(1, 2))
    store = ops.reshape_and_cache if cache_layout == "classic" else ops.reshape_and_cache_flash
    _vllm_store(store, (k, v, slots), caches, k_scale, v_scale)


@adapter(
    "vllm-triton",
    "paged-store",
    VLLM,
    keys={**_VLLM_KEYS, "recipe": ["vllm-triton", "vllm-cuda"], "cache_layout": ["nhd", "classic"]},
    supports={"strided": False},
    run_on="H200, its Triton files alone: passes",
)
def vllm_triton_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    slots: Tensor,
    out_k_cache: Tensor,
    out_v_cache: Tensor,
) -> None:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    caches = (out_k_cache.copy_(k_cache), out_v_cache.copy_(v_cache))
    _vllm_store(triton_reshape_and_cache_flash, (k, v, slots), caches, k_scale, v_scale)


def _unscaled(q: Tensor, q_scale: Tensor | None) -> Tensor:
    if q_scale is not None and (q_scale != 1).any():
        raise Unsupported("FMS takes no scale for a 16-bit q")
    return q


def _fms_math(q: Tensor, caches: tuple[Tensor, ...], scale: float, **options: bool) -> Tensor:
    """`caches` is k, its scale, v and its scale."""
    from fms_mo.aiu_addons.fp8.fp8_attn import _construct_fp8_cache, _math_fp8_compute_op

    k, v = (
        _construct_fp8_cache(caches[i].transpose(1, 2).contiguous(), caches[i + 1]) for i in (0, 2)
    )
    return _math_fp8_compute_op(q, k, v, q.shape[2], caches[0].shape[2], 0.0, scale, **options)


_FMS_MATH_KEYS = {**_FMS_KEYS, "score_dtype": HALF, "causal": ["top-left", "false"]}


@adapter(
    "fms",
    "attention",
    FMS,
    archs=["cpu"],
    keys={**_FMS_MATH_KEYS, "prescale": ["qk"], "scales": ["sequence", "tensor"]},
    run_on="CPU",
)
def fms_math(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: float,
    causal: Any,
) -> Tensor:
    return _fms_math(
        _unscaled(q, q_scale), (k, k_scale, v, v_scale), softmax_scale, is_causal_mask=bool(causal)
    )


@adapter(
    "fms-scaled-bmm",
    "attention",
    FMS,
    archs=["cpu"],
    keys={**_FMS_MATH_KEYS, "scales": ["tensor"]},
    # It refuses a q that is not exact in FP8, as that of these two probes never is.
    supports={"B": range(1, 2), "codes-q": False, "realistic": False},
    run_on="CPU",
)
def fms_math_scaled_bmm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: float,
    causal: Any,
) -> Tensor:
    if not q.equal(q.to(k.dtype).to(q.dtype)):
        raise Unsupported("FMS casts q to FP8 itself, which this q does not survive")
    options = {"is_causal_mask": bool(causal), "do_scaled_bmm": True}
    return _fms_math(_unscaled(q, q_scale), (k, k_scale, v, v_scale), softmax_scale, **options)


@adapter(
    "fms",
    "paged-store",
    FMS,
    archs=["cpu"],
    keys={"x_dtype": (*HALF, "f32"), "recipe": ["fms", "vllm-cuda"], "scales": ["sequence"]},
    supports={"Page": _FMS_PAGE},
    run_on="CPU",
)
def fms_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    slots: Tensor,
) -> Tensor:
    from fms_mo.aiu_addons.fp8.fp8_spyre_op import scaled_paged_attn_store

    return scaled_paged_attn_store(k, v, k_cache, v_cache, k_scale, v_scale, slots)


@adapter(
    "fms",
    "paged-attention",
    FMS,
    archs=["cpu"],
    keys={**_FMS_KEYS, "causal": ["true"], "scales": ["sequence"], "k_starts": ["true"]},
    supports={"Page": _FMS_PAGE},
    run_on="CPU",
)
def fms_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor,
    v_scale: Tensor,
    block_table: Tensor,
    k_lens: Tensor,
    k_starts: Tensor,
    softmax_scale: float,
    out: Tensor,
) -> None:
    """FMS raises on a sequence with no keys, so those are left out of the call."""
    from fms_mo.aiu_addons.fp8.fp8_spyre_op import scaled_paged_attn_compute

    some = k_lens > k_starts
    ranges = (k_lens[some], k_starts[some], block_table[some])
    out.zero_()[some] = scaled_paged_attn_compute(
        _unscaled(q, q_scale)[some],
        k_cache,
        v_cache,
        k_scale[some],
        v_scale[some],
        softmax_scale,
        *ranges,
    )
