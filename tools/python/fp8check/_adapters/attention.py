"""Attention and paged caches. Each adapter's keys state the roundings that its library makes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._keys import Supports
from .._loading import Kernel
from .._runner import Unsupported
from ._adapter import AITER, ANY_FLOAT, CONTIGUOUS, FMS, HALF, VLLM, Tensor, adapter

_AITER_SCALES = ("kv-head", "sequence", "tensor")
_aiter = partial(
    adapter, library=AITER, supports=CONTIGUOUS, out_dtype=["f32"], causal=["false", "true"]
)
# These kernels cast their softmax weights unscaled, so they fail any other `p_scale`.
_aiter_v3 = partial(
    _aiter,
    "aiter-triton",
    run_on="H200, its Triton files alone: passes; never on AMD",
    scales=_AITER_SCALES,
    p_scale=["1", "128", "256"],
)
_vllm = partial(adapter, kernel="paged-store", library=VLLM, x_dtype=ANY_FLOAT, scales=["tensor"])
_fms = partial(adapter, library=FMS, archs=["cpu"], run_on="CPU", scales=["sequence"])
_fms_attention = partial(_fms, q_dtype=HALF, dequantize=HALF, p_dtype=HALF, out_dtype=HALF)
_fms_math = partial(
    _fms_attention, kernel="attention", score_dtype=HALF, causal=["top-left", "false"]
)
_FMS_PAGE = {"Page": range(64, 65, 64)}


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


@_aiter_v3("attention")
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


@_aiter(
    "aiter-triton-mha",
    "attention",
    run_on="H200, its Triton files alone: causal passes, unmasked in part; never on AMD",
    scales=["any", "head", *_AITER_SCALES],
    p_scale=["per-tile"],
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


@_aiter_v3("paged-attention", prescale=["q", "none"])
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


def _vllm_store(entry_point: Callable[[str], Kernel]) -> Kernel:
    """Makes an adapter of a function that imports vLLM's entry point for a cache layout."""

    def store(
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
        import torch

        launch = entry_point(cache_layout)
        caches = [out_k_cache.copy_(k_cache), out_v_cache.copy_(v_cache)]
        if cache_layout == "hnd":  # vLLM keeps the shape of nhd, and tells by the strides
            caches = [cache.transpose(1, 2) for cache in caches]
        name = "fp8_e5m2" if caches[0].dtype == torch.float8_e5m2 else "fp8"
        tokens = k.flatten(0, -3), v.flatten(0, -3)
        codes = [cache.view(torch.uint8) for cache in caches]
        launch(*tokens, *codes, slots.flatten().long(), name, k_scale, v_scale)

    return store


@_vllm("vllm-cuda", supports={"D": 16, **CONTIGUOUS}, cache_layout=["nhd", "hnd", "classic"])
@_vllm_store
def vllm_cuda_store(cache_layout: str) -> Any:
    from vllm import _custom_ops as ops

    return ops.reshape_and_cache if cache_layout == "classic" else ops.reshape_and_cache_flash


@_vllm(
    "vllm-triton",
    supports=CONTIGUOUS,
    run_on="H200, its Triton files alone: passes",
    recipe=["vllm-triton", "vllm-cuda"],
    cache_layout=["nhd", "classic"],
)
@_vllm_store
def vllm_triton_store(cache_layout: str) -> Any:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    return triton_reshape_and_cache_flash


def _unscaled(q: Tensor, q_scale: Tensor | None) -> Tensor:
    if q_scale is not None and (q_scale != 1).any():
        raise Unsupported("FMS takes no scale for a 16-bit q")
    return q


@_fms_math("fms", prescale=["qk"], scales=["sequence", "tensor"])
def fms_math(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: float,
    causal: Any,
    scaled_bmm: bool = False,
) -> Tensor:
    if scaled_bmm and not q.equal(q.to(k.dtype).to(q.dtype)):
        raise Unsupported("FMS casts q to FP8 itself, which this q does not survive")
    q = _unscaled(q, q_scale)

    from fms_mo.aiu_addons.fp8.fp8_attn import _construct_fp8_cache, _math_fp8_compute_op

    keys = _construct_fp8_cache(k.transpose(1, 2).contiguous(), k_scale)
    values = _construct_fp8_cache(v.transpose(1, 2).contiguous(), v_scale)
    options = {"is_causal_mask": bool(causal)} | ({"do_scaled_bmm": True} if scaled_bmm else {})
    heads = q.shape[2], k.shape[2]
    return _math_fp8_compute_op(q, keys, values, *heads, 0.0, softmax_scale, **options)


# It refuses a q that is not exact in FP8, as that of these two probes never is.
_EXACT_Q: Supports = {"B": range(1, 2), "codes-q": False, "realistic": False}
_fms_math("fms-scaled-bmm", supports=_EXACT_Q, scales=["tensor"])(
    partial(fms_math, scaled_bmm=True)
)


@_fms("fms", "paged-store", supports=_FMS_PAGE, x_dtype=ANY_FLOAT, recipe=["fms", "vllm-cuda"])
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


@_fms_attention("fms", "paged-attention", supports=_FMS_PAGE, causal=["true"], k_starts=["true"])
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
