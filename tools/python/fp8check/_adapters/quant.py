"""Each holds its library's quantizer to the recipe that was read from it."""

from collections.abc import Callable
from typing import Any

from .._keys import Supports
from .._loading import Kernel
from ._adapter import (
    AITER,
    ANY_FLOAT,
    DEEPGEMM,
    HALF,
    SGLANG,
    TORCHAO,
    VLLM,
    Library,
    Tensor,
    adapter,
)

Pair = tuple[Tensor, Tensor]
_Decorator = Callable[[Kernel], Kernel]

_GROUPS = ("128", "64", "32")
_FLOAT_LAYOUTS = ("row-major", "transposed", "tma-aligned")
_EVERYWHERE = ("sm_", "gfx", "cpu")
_CONTIGUOUS = {"strided": False}


def _quantizer(
    name: str,
    kernel: str,
    library: Library,
    recipes: str,
    *,
    archs: tuple[str, ...] = ("sm_", "gfx"),
    supports: Supports | None = None,
    run_on: str = "",
    **keys: Any,
) -> _Decorator:
    own: dict[str, Any] = {"scale_ub": ("none",)} if kernel == "quant-token" else {}
    own |= {"recipe": (*recipes.split(), "any"), "x_dtype": ANY_FLOAT, **keys}
    return adapter(name, kernel, library, archs=archs, keys=own, supports=supports, run_on=run_on)


def _store(scale: Tensor, out_scale: Tensor, layout: str) -> None:
    """The libraries return [M, groups], with the layout in its strides."""
    if layout == "row-major":
        out_scale.copy_(scale)
    else:
        out_scale[:, : len(scale)].copy_(scale.T)


def _per_tensor(codes: Tensor, found: Tensor, scale: Tensor | None) -> Tensor | Pair:
    return (codes, found.view(1)) if scale is None else codes


@_quantizer("vllm-cuda", "quant-tensor", VLLM, "vllm-cuda", static=("false", "true"))
def vllm_tensor(x: Tensor, scale: Tensor | None) -> Tensor | Pair:
    from vllm._custom_ops import scaled_fp8_quant

    codes, found = scaled_fp8_quant(x, scale)
    return _per_tensor(codes, found, scale)


@_quantizer("vllm-cuda", "quant-token", VLLM, "vllm-cuda")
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


@_quantizer(
    "vllm-cuda",
    "quant-group",
    VLLM,
    "vllm-cuda vllm-cuda-ue8m0",
    supports=_CONTIGUOUS,
    group=_GROUPS,
    out_scale_layout=_FLOAT_LAYOUTS,
)
def vllm_group(x: Tensor, out_scale: Tensor, group: int, recipe: str, out_scale_layout: str) -> Any:
    codes, scale = _vllm_groups(x, group, recipe, out_scale_layout)
    _store(scale, out_scale, out_scale_layout)
    return codes


@_quantizer(
    "vllm-triton",
    "quant-group",
    VLLM,
    "vllm-triton vllm-triton-ue8m0",
    group=_GROUPS,
    out_scale_layout=_FLOAT_LAYOUTS,
    run_on="H200",
)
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


@_quantizer(
    "sglang-triton",
    "quant-group",
    SGLANG,
    "sglang-triton sglang-triton-column",
    supports=_CONTIGUOUS,
    group=_GROUPS,
    out_scale_layout=_FLOAT_LAYOUTS,
    run_on="H200",
)
def sglang_triton(x: Tensor, out_scale: Tensor, group: int, out_scale_layout: str) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import _per_token_group_quant_8bit_raw

    return _sglang_groups(_per_token_group_quant_8bit_raw, x, out_scale, group, out_scale_layout)


@_quantizer(
    "sglang-cuda",
    "quant-group",
    SGLANG,
    "sglang-cuda",
    archs=("sm_",),
    supports=_CONTIGUOUS,
    x_dtype=HALF,
    group=_GROUPS,
    out_scale_layout=_FLOAT_LAYOUTS,
)
def sglang_group(x: Tensor, out_scale: Tensor, group: int, out_scale_layout: str) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8

    return _sglang_groups(sglang_per_token_group_quant_fp8, x, out_scale, group, out_scale_layout)


@_quantizer(
    "sglang-cuda",
    "quant-token",
    SGLANG,
    "sglang-cuda",
    archs=("sm_",),
    supports={"K": 4, **_CONTIGUOUS},
)
def sglang_token(x: Tensor) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_quant_fp8

    return sglang_per_token_quant_fp8(x)


def _aiter_hip(kernel: str, recipe: str, k: int, **keys: Any) -> _Decorator:
    limits = {"K": k, **_CONTIGUOUS}
    return _quantizer(
        "aiter",
        kernel,
        AITER,
        recipe,
        archs=("gfx",),
        supports=limits,
        x_dtype=HALF,
        **keys,
    )


@_aiter_hip("quant-tensor", "aiter-hip", 4, static=("false", "true"))
def aiter_tensor(x: Tensor, scale: Tensor | None, out_dtype: Any) -> Tensor | Pair:
    from aiter.ops.quant import per_tensor_quant_hip

    codes, found = per_tensor_quant_hip(x, scale, out_dtype)
    return _per_tensor(codes, found, scale)


@_aiter_hip("quant-token", "aiter-hip", 4)
def aiter_token(x: Tensor, out_dtype: Any) -> Any:
    from aiter.ops.quant import per_token_quant_hip

    return per_token_quant_hip(x, quant_dtype=out_dtype)


@_aiter_hip("quant-group", "aiter-hip", 32, group=_GROUPS)
def aiter_group(x: Tensor, group: int, out_dtype: Any) -> Any:
    from aiter.ops.quant import per_group_quant_hip

    return per_group_quant_hip(x, quant_dtype=out_dtype, group_size=group)


@_aiter_hip("quant-mx", "aiter-hip-ue8m0", 32, out_scale_layout=("row-major", "aiter-shuffle"))
def aiter_mx(x: Tensor, out_dtype: Any, out_scale_layout: str) -> Any:
    import torch
    from aiter.ops.quant import per_1x32_mx_quant_hip

    e8m0 = torch.float8_e8m0fnu
    shuffle = out_scale_layout == "aiter-shuffle"
    codes, scale = per_1x32_mx_quant_hip(x, quant_dtype=out_dtype, shuffle=shuffle, scale_type=e8m0)
    return codes, scale.view(e8m0)


@_quantizer(
    "aiter-triton", "quant-tensor", AITER, "aiter-triton", static=("false", "true"), run_on="H200"
)
def aiter_triton_tensor(x: Tensor, scale: Tensor | None, out: Tensor) -> Any:
    import torch
    from aiter.ops.triton.quant import quant

    if scale is not None:
        return quant.static_per_tensor_quant_fp8_i8(out, x, scale)
    return quant.dynamic_per_tensor_quant_fp8_i8(out, x, x.new_zeros(1, dtype=torch.float32))


@_quantizer("aiter-triton", "quant-token", AITER, "aiter-triton", run_on="H200")
def aiter_triton_token(x: Tensor, out: Tensor, out_scale: Tensor) -> None:
    from aiter.ops.triton.quant.quant import dynamic_per_token_quant_fp8_i8

    dynamic_per_token_quant_fp8_i8(out, x, out_scale)


@_quantizer(
    "aiter-triton",
    "quant-group",
    AITER,
    "aiter-triton-fused",
    supports={"K": 128},
    group=_GROUPS,
    run_on="H200",
)
def aiter_triton_group(x: Tensor, group: int, out_dtype: Any) -> Any:
    from aiter.ops.triton.quant.fused_fp8_quant import fused_flatten_fp8_group_quant

    return fused_flatten_fp8_group_quant(x.unflatten(1, (-1, 128)), group, out_dtype)


@_quantizer(
    "aiter-triton",
    "quant-mx",
    AITER,
    "aiter-triton-mxfp8",
    out_scale_dtype=("uint8",),
    run_on="H200",
)
def aiter_triton_mx(x: Tensor, out_dtype: Any) -> Any:
    from aiter.ops.triton.quant.quant import dynamic_mxfp8_quant

    return dynamic_mxfp8_quant(x, quant_dtype=out_dtype)


@_quantizer("aiter-torch", "quant-token", AITER, "aiter-torch", archs=_EVERYWHERE, run_on="H200")
def aiter_torch(x: Tensor, out_dtype: Any) -> Any:
    from aiter.ops.quant import pertoken_quant

    return pertoken_quant(x, quant_dtype=out_dtype)


@_quantizer(
    "deepgemm",
    "quant-group",
    DEEPGEMM,
    "deepgemm deepgemm-ue8m0",
    archs=("sm_",),
    group=_GROUPS,
    run_on="H200",
)
def deepgemm_group(x: Tensor, group: int, recipe: str) -> Any:
    from deep_gemm.utils.math import per_token_cast_to_fp8

    return per_token_cast_to_fp8(x, recipe.endswith("ue8m0"), group)


@_quantizer(
    "deepgemm",
    "quant-block",
    DEEPGEMM,
    "deepgemm deepgemm-ue8m0",
    archs=("sm_",),
    group=("128x128", "32x32"),
    run_on="H200",
)
def deepgemm_block(x: Tensor, group: str, recipe: str) -> Any:
    from deep_gemm.utils.math import per_block_cast_to_fp8

    return per_block_cast_to_fp8(x, recipe.endswith("ue8m0"), int(group.partition("x")[0]))


@_quantizer(
    "torchao",
    "quant-mx",
    TORCHAO,
    "torchao-floor torchao-ceil torchao-even torchao-rceil",
    archs=_EVERYWHERE,
    supports=_CONTIGUOUS,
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
