"""The norm, the activation, the mixture of experts, and FMS's two products."""

import os
from functools import partial
from typing import Any

from .._runner import Unsupported
from ._adapter import (
    AITER,
    ANY_FLOAT,
    ANYWHERE,
    CONTIGUOUS,
    FMS,
    HALF,
    TORCH,
    UNSET,
    VLLM,
    Tensor,
    adapter,
)
from ._picked import moe_keys
from ._rows import Tuning, aiter_csv_tables, aiter_moe, vllm_config, vllm_tables

_torch = partial(adapter, "torch", library=TORCH, archs=ANYWHERE, run_on="CPU", x_dtype=ANY_FLOAT)
_vllm = partial(adapter, "vllm", library=VLLM, x_dtype=HALF)
_aiter = partial(adapter, library=AITER, archs=["gfx"], x_dtype=HALF)
_aiter_triton = partial(
    _aiter,
    "aiter-triton",
    run_on="H100, its Triton files alone: passes; never on AMD",
    recipe=["aiter-triton-fused"],
    quant=["group"],
)
_fms = partial(adapter, "fms", library=FMS, archs=["cpu"], run_on="CPU", dequantize=(*HALF, "none"))


@_torch("rmsnorm", weight_dtype=(UNSET, *ANY_FLOAT))
def torch_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    import torch

    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


@_torch("silu-mul", rounds=["each"])
def torch_silu(x: Tensor) -> Tensor:
    import torch

    gate, up = x.chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * up


@_vllm(
    "rmsnorm",
    supports={"K": 8, **CONTIGUOUS},
    recipe=["vllm-cuda"],
    quant=("none", "static", "token"),
    weight_dtype=[UNSET],  # its kernels take only weights of x's type
)
def vllm_norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    out: Tensor,
    eps: float,
    quant: str,
) -> list[Tensor]:
    import torch
    from vllm import _custom_ops as ops

    # Its kernels add to the residual in place.
    sums = [] if residual is None else [residual.clone()]
    if quant == "token":
        codes, scales = ops.rms_norm_dynamic_per_token_quant(x, weight, eps, out.dtype, None, *sums)
        out.copy_(codes)
        return [*sums, scales]
    if quant == "static" and sums:
        torch.ops._C.fused_add_rms_norm_static_fp8_quant(out, x.clone(), *sums, weight, scale, eps)
    elif quant == "static":
        torch.ops._C.rms_norm_static_fp8_quant(out, x, weight, scale, eps)
    elif sums:
        ops.fused_add_rms_norm(out.copy_(x), *sums, weight, eps)
    else:
        ops.rms_norm(out, x, weight, eps)
    return sums


@_vllm("silu-mul", supports={"N": 8, **CONTIGUOUS}, recipe=["vllm-cuda"], quant=("none", "static"))
def vllm_silu(x: Tensor, scale: Tensor | None, out: Tensor) -> None:
    import torch
    import vllm._custom_ops  # noqa: F401 - it registers the operators

    if scale is None:
        torch.ops._C.silu_and_mul(out, x)
    else:
        torch.ops._C.silu_and_mul_quant(out, x, scale)


@_aiter_triton("rmsnorm", weight_dtype=(UNSET, *ANY_FLOAT))
def aiter_norm(
    x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, out_dtype: Any
) -> list[Tensor]:
    from aiter.ops.triton.quant.fused_fp8_quant import fused_rms_fp8_group_quant

    (codes, scales), _, _, sums = fused_rms_fp8_group_quant(
        x, weight, eps, dtype_quant=out_dtype, res1=residual
    )
    return [codes, scales] if residual is None else [codes, sums, scales]


@_aiter_triton("silu-mul")
def aiter_silu(x: Tensor, out_dtype: Any) -> Tensor:
    from aiter.ops.triton.activation import act_mul_and_fp8_group_quant

    return act_mul_and_fp8_group_quant(x, "silu", 128, out_dtype)


def _round_scales_to_powers(wanted: bool) -> None:
    """By default vLLM does wherever DeepGEMM could run, even in its Triton kernels."""
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    setting = str(int(wanted))
    if os.environ.get("VLLM_USE_DEEP_GEMM_E8M0") != setting:
        os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = setting
        is_deep_gemm_e8m0_used.cache_clear()
    if wanted and not is_deep_gemm_e8m0_used():
        raise Unsupported("vLLM has power-of-two scales only where it can use DeepGEMM")


@_vllm(
    "moe",
    supports=CONTIGUOUS,
    run_on="H200, its Triton files alone: passes",
    tables=vllm_tables("model_executor/layers/fused_moe/configs"),
    recipe=("vllm-cuda", "vllm-cuda-ue8m0"),
)
def vllm_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weight_at: str,
    recipe: str,
    tuning: Tuning,
) -> Tensor:
    from vllm.model_executor.layers.fused_moe import fused_experts
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    _round_scales_to_powers(recipe.endswith("ue8m0"))
    with vllm_config(
        tuning, "vllm_moe", "vllm.model_executor.layers.fused_moe.fused_moe:get_moe_configs"
    ):
        return fused_experts(
            x,
            w1,
            w2,
            topk_weights,
            topk_ids,
            apply_router_weight_on_input=weight_at == "input",
            quant_config=fp8_w8a8_moe_quant_config(w1_scale, w2_scale, block_shape=[128, 128]),
        )


@_aiter(
    "aiter",
    "moe",
    archs=["gfx942", "gfx950"],
    supports=CONTIGUOUS,
    tables=aiter_csv_tables("tuned_fmoe"),
    keys_at=moe_keys,
    recipe=["aiter-hip"],
)
def aiter_experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weight_at: str,
    tuning: Tuning,
) -> Tensor:
    from aiter import QuantType
    from aiter.fused_moe import fused_moe
    from aiter.ops.shuffle import shuffle_weight

    weights = [shuffle_weight(w, layout=(16, 16)) for w in (w1, w2)]
    with aiter_moe(tuning):
        return fused_moe(
            x,
            *weights,
            topk_weights,
            topk_ids,
            quant_type=QuantType.per_1x128,
            doweight_stage1=weight_at == "input",
            w1_scale=w1_scale,
            w2_scale=w2_scale,
        )


def _need_dequantizing_to(out_dtype: Any, dequantize: str) -> None:
    # Importing scaled_bmm makes torch._scaled_mm dequantize first on the CPU, so FP8Linear does.
    wanted = {"torch.bfloat16": "bf16", "torch.float16": "f16"}.get(str(out_dtype), "none")
    if dequantize != wanted:
        raise Unsupported(f"for this output, FMS on the CPU has dequantize={wanted}")


@_fms("bmm", supports=CONTIGUOUS)
def fms_bmm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    out_dtype: Any,
    dequantize: str,
    batched: bool,  # it takes either
) -> Tensor:
    from fms_mo.aiu_addons.fp8.fp8_spyre_op import spyre_scaled_bmm

    _need_dequantizing_to(out_dtype, dequantize)
    flat = spyre_scaled_bmm(a, b.mT, a_scale, b_scale, out_dtype)
    return flat.view(*a.shape[:-1], b.shape[-2])


@_fms("linear")
def fms_linear(
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    x_dtype: Any,
    quant: str,
    b_scale_per: str,
    dequantize: str,
) -> Tensor:
    import torch
    from fms_mo.aiu_addons.fp8.fp8_linear import FP8Linear

    _need_dequantizing_to(x_dtype, dequantize)
    if quant != "none" and (quant == "token") != (b_scale_per == "channel"):
        raise Unsupported("it takes scales by token and channel, or else one for each tensor")
    if quant == "none" and not torch.equal(b_scale.to(x_dtype).float(), b_scale.float()):
        raise Unsupported("it dequantizes weights to the type of their scales")
    inputs = {"dynamic": quant != "static", "strategy": "token" if quant == "token" else "tensor"}
    config = {
        "weights": {"symmetric": True, "dynamic": False, "strategy": b_scale_per},
        "input_activations": None if quant == "none" else inputs,
    }
    layer = FP8Linear(b.shape[1], len(b), bias is not None, config)
    scales = b_scale.to(x_dtype) if quant == "none" else b_scale
    given = {"weight": b, "weight_scale": scales, "input_scale": scale, "bias": bias}
    for name, tensor in given.items():
        if tensor is not None:
            setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
    with torch.no_grad():
        return layer(x)
