"""vLLM's compiled quantizer `QuantFP8`, and its quantizers that are fused with SiLU."""

import functools
from functools import partial
from typing import Any

from ._adapter import ANY_FLOAT, CONTIGUOUS, HALF, VLLM, Tensor, adapter
from .quant import _store

_vllm = partial(adapter, library=VLLM, run_on="H200, its files alone: passes")
_native = partial(_vllm, "vllm-native", x_dtype=ANY_FLOAT, recipe=["vllm-native", "any"])
_silu = partial(_vllm, kernel="silu-mul", quant=["group"], x_dtype=HALF)


@functools.cache
def _quant_fp8(rows: int, columns: int, static: bool = False, use_ue8m0: bool = False) -> Any:
    """For one scale in each `rows` x `columns`, where -1 is all of them.

    A vLLM server turns custom operations off by default, and has Inductor compile this method.
    """
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    with set_current_vllm_config(VllmConfig()):  # a custom operation reads it when it is made
        shape = GroupShape(rows, columns)
        operation = QuantFP8(static, shape, use_ue8m0=use_ue8m0, compile_native=False)
    return torch.compile(operation.forward_native, dynamic=True, fullgraph=True)


@_native("quant-tensor", static=["false", "true"])
def native_tensor(x: Tensor, scale: Tensor | None) -> Any:
    codes, found = _quant_fp8(-1, -1, static=scale is not None)(x, scale)
    return (codes, found) if scale is None else codes


@_native("quant-token")
def native_token(x: Tensor) -> Any:
    return _quant_fp8(1, -1)(x)


@_native(
    "quant-group",
    supports=CONTIGUOUS,
    recipe=["vllm-native", "vllm-native-ue8m0", "any"],
    group=["128", "64", "32"],
)
def native_group(x: Tensor, group: int, recipe: str) -> Any:
    return _quant_fp8(1, group, use_ue8m0=recipe.endswith("ue8m0"))(x)


@_silu(
    "vllm-packed",
    supports=CONTIGUOUS,
    x_dtype=["bf16"],  # it rounds the product to bf16, whatever the type of x
    recipe=["vllm-silu-packed"],
    rounds=["last"],
    group=["128", "32"],
    out_scale_layout=["packed-ue8m0"],
)
def silu_packed(x: Tensor, out: Tensor, out_scale: Tensor, group: int) -> None:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import (
        silu_mul_quant_fp8_packed_triton,
    )

    _, scale = silu_mul_quant_fp8_packed_triton(x, group, out)
    _store(scale, out_scale, "packed-ue8m0")


# It ignores the row stride of x and does not say so, so it fails unless strided=false is given.
@_silu(
    "vllm-column-major",
    supports={"M": 128},
    run_on="H100, its file alone: FAILS on strided inputs",
    recipe=["vllm-triton", "vllm-triton-ue8m0"],
    rounds=["each"],
    out_scale_layout=["transposed"],
)
def silu_column_major(x: Tensor, recipe: str) -> Any:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import (
        silu_mul_per_token_group_quant_fp8_colmajor as quantize,
    )

    codes, scale = quantize(x, use_ue8m0=recipe.endswith("ue8m0"))
    return codes, scale.T


@_silu(
    "vllm-per-block",
    supports=CONTIGUOUS,
    recipe=["vllm-cuda-fused"],
    rounds=["none"],
    group=["128", "64"],
    out_scale_layout=["row-major", "transposed"],
)
def silu_per_block(x: Tensor, group: int, out_dtype: Any, out_scale_layout: str) -> Any:
    from vllm._custom_ops import silu_and_mul_per_block_quant

    transposed = out_scale_layout == "transposed"
    codes, scale = silu_and_mul_per_block_quant(x, group, out_dtype, None, transposed)
    return codes, scale.T if transposed else scale
