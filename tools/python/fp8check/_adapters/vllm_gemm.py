"""vLLM's Triton GEMM with scales by token, channel or tensor."""

from typing import Any

from .._runner import Unsupported
from ._adapter import ANY_FLOAT, VLLM, Tensor, adapter


# On Hopper it never promotes its FP8 accumulator, so it fails unless accumulate=fast is set.
@adapter(
    "vllm-triton",
    "a8w8",
    VLLM,
    run_on="H100, its Triton file alone: FAILS without accumulate=fast",
    out_dtype=ANY_FLOAT,
    a_scale_per=("token", "tensor"),
    b_scale_per=("channel", "tensor"),
)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    a_dtype: Any,
    b_dtype: Any,
    out_dtype: Any,
) -> Tensor:
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import (
        triton_scaled_mm,
    )

    if a_dtype != b_dtype:
        raise Unsupported("it takes two operands of one type")
    return triton_scaled_mm(a, b.T, a_scale, b_scale, out_dtype, bias)
