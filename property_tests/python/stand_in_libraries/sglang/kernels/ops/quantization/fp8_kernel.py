"""The group kernel keeps a bf16 NaN. A row of one group goes to the token kernel."""

import torch
from arithmetic import by_division, by_reciprocal, is_faulty, quantized


def sglang_per_token_quant_fp8(x):
    return quantized(
        x, x.shape[1], torch.float8_e4m3fn, by_division, nan=-448.0 if is_faulty() else 448.0
    )


def sglang_per_token_group_quant_fp8(x, group, column_major_scales, scale_tma_aligned):
    if group == x.shape[1] and not column_major_scales:
        return sglang_per_token_quant_fp8(x)
    nan = 0.0 if is_faulty() else torch.nan if x.dtype == torch.bfloat16 else 448.0
    return quantized(x, group, torch.float8_e4m3fn, by_reciprocal, 1e-10, lambda a, f: f / a, nan)
