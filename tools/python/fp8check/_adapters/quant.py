"""Each holds its library's quantizer to the recipe that was read from it."""

from functools import partial
from typing import Any

from ._adapter import (
    AITER,
    ANY_FLOAT,
    ANYWHERE,
    CONTIGUOUS,
    DEEPGEMM,
    HALF,
    SGLANG,
    TORCHAO,
    VLLM,
    Library,
    Register,
    Tensor,
    adapter,
)

Pair = tuple[Tensor, Tensor]

_FLOAT_LAYOUTS = ("row-major", "transposed", "tma-aligned")
# What every library's quantizer of a kind takes.
_KEYS: dict[str, dict[str, Any]] = {
    "tensor": {"static": ("false", "true")},
    "token": {"scale_ub": ("none",)},
    "group": {"group": ("128", "64", "32")},
}


def _quantizer(name: str, library: Library, kind: str, recipes: str, **options: Any) -> Register:
    keys = {"recipe": (*recipes.split(), "any"), "x_dtype": ANY_FLOAT, **_KEYS.get(kind, {})}
    return adapter(name, f"quant-{kind}", library, **(keys | options))


_vllm_cuda = partial(_quantizer, "vllm-cuda", VLLM)
_vllm_triton = partial(_quantizer, "vllm-triton", VLLM, run_on="H200")
_sglang_cuda = partial(_quantizer, "sglang-cuda", SGLANG, recipes="sglang-cuda", archs=["sm_"])
_sglang_triton = partial(_quantizer, "sglang-triton", SGLANG, supports=CONTIGUOUS, run_on="H200")
_aiter_hip = partial(_quantizer, "aiter", AITER, archs=["gfx"], x_dtype=HALF)
_aiter_triton = partial(_quantizer, "aiter-triton", AITER, run_on="H200")
_deepgemm = partial(_quantizer, "deepgemm", DEEPGEMM, archs=["sm_"], run_on="H200")


def _store(scale: Tensor, out_scale: Tensor, layout: str) -> None:
    """The libraries return [M, groups], with the layout in its strides."""
    if layout == "row-major":
        out_scale.copy_(scale)
    else:
        out_scale[:, : len(scale)].copy_(scale.T)


def _per_tensor(codes: Tensor, found: Tensor, scale: Tensor | None) -> Tensor | Pair:
    return (codes, found.view(1)) if scale is None else codes


@_vllm_cuda("tensor", "vllm-cuda")
def vllm_tensor(x: Tensor, scale: Tensor | None) -> Tensor | Pair:
    from vllm._custom_ops import scaled_fp8_quant

    codes, found = scaled_fp8_quant(x, scale)
    return _per_tensor(codes, found, scale)


@_vllm_cuda("token", "vllm-cuda")
def vllm_token(x: Tensor) -> Any:
    from vllm._custom_ops import scaled_fp8_quant

    return scaled_fp8_quant(x, use_per_token_if_dynamic=True)


def _vllm_groups(x: Tensor, group: int, recipe: str, layout: str) -> Any:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(
        x,
        group,
        column_major_scales=layout != "row-major",
        tma_aligned_scales=layout == "tma-aligned",
        use_ue8m0=recipe.endswith("ue8m0"),
    )


@_vllm_cuda(
    "group", "vllm-cuda vllm-cuda-ue8m0", supports=CONTIGUOUS, out_scale_layout=_FLOAT_LAYOUTS
)
def vllm_group(x: Tensor, out_scale: Tensor, group: int, recipe: str, out_scale_layout: str) -> Any:
    codes, scale = _vllm_groups(x, group, recipe, out_scale_layout)
    _store(scale, out_scale, out_scale_layout)
    return codes


@_vllm_triton("group", "vllm-triton vllm-triton-ue8m0", out_scale_layout=_FLOAT_LAYOUTS)
def vllm_triton(
    x: Tensor, out_scale: Tensor, group: int, recipe: str, out_scale_layout: str
) -> Any:
    # vLLM runs its Triton kernel only on inputs with gaps between their rows.
    rows, k = x.shape
    spread = x.new_zeros(max(rows, 2), k + 16)[:, :k]
    spread[:rows] = x
    codes, scale = _vllm_groups(spread, group, recipe, out_scale_layout)
    _store(scale[:rows], out_scale, out_scale_layout)
    return codes[:rows]


def _sglang_groups(quantize: Any, x: Tensor, out_scale: Tensor, group: int, layout: str) -> Any:
    codes, scale = quantize(
        x,
        group,
        column_major_scales=layout != "row-major",
        scale_tma_aligned=layout == "tma-aligned",
    )
    _store(scale, out_scale, layout)
    return codes


@_sglang_triton("group", "sglang-triton sglang-triton-column", out_scale_layout=_FLOAT_LAYOUTS)
def sglang_triton(x: Tensor, out_scale: Tensor, group: int, out_scale_layout: str) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import _per_token_group_quant_8bit_raw

    return _sglang_groups(_per_token_group_quant_8bit_raw, x, out_scale, group, out_scale_layout)


@_sglang_cuda("group", supports=CONTIGUOUS, x_dtype=HALF, out_scale_layout=_FLOAT_LAYOUTS)
def sglang_group(x: Tensor, out_scale: Tensor, group: int, out_scale_layout: str) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8

    return _sglang_groups(sglang_per_token_group_quant_fp8, x, out_scale, group, out_scale_layout)


@_sglang_cuda("token", supports={"K": 4, **CONTIGUOUS})
def sglang_token(x: Tensor) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_quant_fp8

    return sglang_per_token_quant_fp8(x)


@_aiter_hip("tensor", "aiter-hip", supports={"K": 4, **CONTIGUOUS})
def aiter_tensor(x: Tensor, scale: Tensor | None, out_dtype: Any) -> Tensor | Pair:
    from aiter.ops.quant import per_tensor_quant_hip

    codes, found = per_tensor_quant_hip(x, scale, out_dtype)
    return _per_tensor(codes, found, scale)


@_aiter_hip("token", "aiter-hip", supports={"K": 4, **CONTIGUOUS})
def aiter_token(x: Tensor, out_dtype: Any) -> Any:
    from aiter.ops.quant import per_token_quant_hip

    return per_token_quant_hip(x, quant_dtype=out_dtype)


@_aiter_hip("group", "aiter-hip", supports={"K": 32, **CONTIGUOUS})
def aiter_group(x: Tensor, group: int, out_dtype: Any) -> Any:
    from aiter.ops.quant import per_group_quant_hip

    return per_group_quant_hip(x, quant_dtype=out_dtype, group_size=group)


@_aiter_hip(
    "mx",
    "aiter-hip-ue8m0",
    supports={"K": 32, **CONTIGUOUS},
    out_scale_layout=("row-major", "aiter-shuffle"),
)
def aiter_mx(x: Tensor, out_dtype: Any, out_scale_layout: str) -> Any:
    import torch
    from aiter.ops.quant import per_1x32_mx_quant_hip

    e8m0 = torch.float8_e8m0fnu
    shuffle = out_scale_layout == "aiter-shuffle"
    codes, scale = per_1x32_mx_quant_hip(x, quant_dtype=out_dtype, shuffle=shuffle, scale_type=e8m0)
    return codes, scale.view(e8m0)


@_aiter_triton("tensor", "aiter-triton")
def aiter_triton_tensor(x: Tensor, scale: Tensor | None, out: Tensor) -> Any:
    import torch
    from aiter.ops.triton.quant import quant

    if scale is not None:
        return quant.static_per_tensor_quant_fp8_i8(out, x, scale)
    return quant.dynamic_per_tensor_quant_fp8_i8(out, x, x.new_zeros(1, dtype=torch.float32))


@_aiter_triton("token", "aiter-triton")
def aiter_triton_token(x: Tensor, out: Tensor, out_scale: Tensor) -> None:
    from aiter.ops.triton.quant.quant import dynamic_per_token_quant_fp8_i8

    dynamic_per_token_quant_fp8_i8(out, x, out_scale)


@_aiter_triton("group", "aiter-triton-fused", supports={"K": 128})
def aiter_triton_group(x: Tensor, group: int, out_dtype: Any) -> Any:
    from aiter.ops.triton.quant.fused_fp8_quant import fused_flatten_fp8_group_quant

    return fused_flatten_fp8_group_quant(x.unflatten(1, (-1, 128)), group, out_dtype)


@_aiter_triton("mx", "aiter-triton-mxfp8", out_scale_dtype=("uint8",))
def aiter_triton_mx(x: Tensor, out_dtype: Any) -> Any:
    from aiter.ops.triton.quant.quant import dynamic_mxfp8_quant

    return dynamic_mxfp8_quant(x, quant_dtype=out_dtype)


@_quantizer("aiter-torch", AITER, "token", "aiter-torch", archs=ANYWHERE, run_on="H200")
def aiter_torch(x: Tensor, out_dtype: Any) -> Any:
    from aiter.ops.quant import pertoken_quant

    return pertoken_quant(x, quant_dtype=out_dtype)


@_deepgemm("group", "deepgemm deepgemm-ue8m0")
def deepgemm_group(x: Tensor, group: int, recipe: str) -> Any:
    from deep_gemm.utils.math import per_token_cast_to_fp8

    return per_token_cast_to_fp8(x, recipe.endswith("ue8m0"), group)


@_deepgemm("block", "deepgemm deepgemm-ue8m0", group=("128x128", "32x32"))
def deepgemm_block(x: Tensor, group: str, recipe: str) -> Any:
    from deep_gemm.utils.math import per_block_cast_to_fp8

    return per_block_cast_to_fp8(x, recipe.endswith("ue8m0"), int(group.partition("x")[0]))


@_quantizer(
    "torchao",
    TORCHAO,
    "mx",
    "torchao-floor torchao-ceil torchao-even torchao-rceil",
    archs=ANYWHERE,
    supports=CONTIGUOUS,
    x_dtype=("bf16", "f32"),
    out_dtype=("e4m3fn", "e5m2"),
    out_scale_layout=("row-major", "swizzle-128x4"),
    run_on="CPU",
)
def torchao(
    x: Tensor, out_scale: Tensor, recipe: str, out_dtype: Any, out_scale_layout: str
) -> Any:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    mode = ScaleCalculationMode[(recipe.partition("-")[2] or "floor").upper()]
    scale, codes = to_mx(x, out_dtype, 32, mode, out_scale_layout != "row-major")
    out_scale.copy_(scale.reshape(out_scale.shape))
    return codes
