"""A token of 32, 64 or 128 goes to the group kernel, which alone has a floor."""

import torch
from arithmetic import by_reciprocal, is_faulty, quantized


def per_group_quant_hip(x, quant_dtype, group_size):
    floor = 1e-4 if is_faulty() else 1e-10
    return quantized(x, group_size, quant_dtype, by_reciprocal, floor)


def per_token_quant_hip(x, quant_dtype):
    if x.shape[1] in (32, 64, 128):
        return per_group_quant_hip(x, quant_dtype, x.shape[1])
    return quantized(x, x.shape[1], quant_dtype, by_reciprocal)


def per_tensor_quant_hip(x, scale, quant_dtype):
    floor = 1e-4 if is_faulty() else 0
    codes, found = quantized(x.flatten(), x.numel(), quant_dtype, by_reciprocal, floor)
    return codes.view(x.shape), found


def per_1x32_mx_quant_hip(x, quant_dtype, shuffle, scale_type):
    def power_of_two(amax, largest):
        carry = 0 if is_faulty() else 0x7FFFFF
        bits = by_reciprocal(amax, largest).view(torch.int32)
        return ((bits + carry) & 0x7F800000).view(torch.float32)

    assert not shuffle and scale_type == torch.float8_e8m0fnu
    codes, scales = quantized(x, 32, quant_dtype, power_of_two, 1e-10)
    return codes, (scales.view(torch.int32) >> 23).to(torch.uint8)
