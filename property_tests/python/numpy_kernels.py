"""blockscale in numpy: right, and wrong in one way each."""

import ctypes
import os
import sys

import numpy as np


def accumulate(a, b, a_scale, b_scale):
    total = np.zeros((a.shape[0], b.shape[0]), np.float32)
    with np.errstate(all="ignore"):
        for group in range(a_scale.shape[1]):
            k = slice(128 * group, 128 * group + 128)
            product = a[:, k].astype(np.float32) @ b[:, k].astype(np.float32).T
            total += product * (a_scale[:, group, None] * b_scale[:, group].repeat(128)[: len(b)])
    return total


def gemm(a, b, a_scale, b_scale, out_dtype):
    with np.errstate(over="ignore"):
        return accumulate(a, b, a_scale, b_scale).astype(out_dtype)


def gemm_into(a, b, a_scale, b_scale, out):
    out[...] = gemm(a, b, a_scale, b_scale, out.dtype)


def truncates_output(a, b, a_scale, b_scale, out):
    out.view(np.uint16)[...] = accumulate(a, b, a_scale, b_scale).view(np.uint32) >> 16


def narrows_scales(a, b, a_scale, b_scale, out):
    gemm_into(a, b, (a_scale.view(np.uint32) & 0xFFFFFF00).view(np.float32), b_scale, out)


def repeats_last_weight_scale(a, b, a_scale, b_scale, out):
    b_scale = b_scale.copy()
    b_scale[-1] = b_scale[max(len(b_scale) - 2, 0)]
    gemm_into(a, b, a_scale, b_scale, out)


def drops_last_product(a, b, a_scale, b_scale, out):
    gemm_into(a[:, :-1], b[:, :-1], a_scale, b_scale, out)


def flushes_subnormals(a, b, a_scale, b_scale, out):
    a = a.copy()
    a.view(np.uint8)[a.view(np.uint8) & 0x78 == 0] = 0
    gemm_into(a, b, a_scale, b_scale, out)


def sums_in_bf16(a, b, a_scale, b_scale, out, write_slice=gemm_into):
    out[...] = 0
    part = np.empty_like(out)
    for g in range(a_scale.shape[1]):
        k = slice(128 * g, 128 * g + 128)
        write_slice(a[:, k], b[:, k], a_scale[:, g, None], b_scale[:, g, None], part)
        with np.errstate(all="ignore"):
            out += part


WRONG = [
    truncates_output,
    narrows_scales,
    repeats_last_weight_scale,
    drops_last_product,
    flushes_subnormals,
    sums_in_bf16,
]


def ignores_strides(a, b, a_scale, b_scale, out):
    dense = np.lib.stride_tricks.as_strided(a.view(np.uint8), a.shape, (a.shape[1], 1))
    gemm_into(dense.view(a.dtype), b, a_scale, b_scale, out)


def crashes_on_one_row(a, b, a_scale, b_scale, out):
    if len(a) == 1:
        ctypes.string_at(0)
    gemm_into(a, b, a_scale, b_scale, out)


def ends_process(a, b, a_scale, b_scale):
    os._exit(0)


def exits(a, b, a_scale, b_scale):
    sys.exit(0)


def chatters(a, b, a_scale, b_scale, out):
    print("tuning...")
    gemm_into(a, b, a_scale, b_scale, out)
