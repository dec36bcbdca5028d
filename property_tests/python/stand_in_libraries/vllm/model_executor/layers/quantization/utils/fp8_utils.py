"""The CUDA group quantizer multiplies by a reciprocal."""

import torch
from arithmetic import by_division, is_faulty, quantized
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used


def _power_of_two(amax, largest):
    return (amax / largest).clamp(min=1e-10).log2().ceil().exp2()


def per_token_group_quant_fp8(x, group, use_ue8m0=None, **layout):
    if use_ue8m0 is None:
        use_ue8m0 = is_deep_gemm_e8m0_used()
    scale_of = _power_of_two if use_ue8m0 != is_faulty() else by_division
    return quantized(x, group, torch.float8_e4m3fn, scale_of, 1e-10, nan=-448.0)
