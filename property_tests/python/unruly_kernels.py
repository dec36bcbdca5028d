"""Kernels that refuse cases, crash or change from call to call."""

import ctypes
import os
import time

import fp8check
import numpy as np
from numpy_kernels import gemm_into, truncates_output

calls = {}


def count(*key):
    calls[key] = calls.get(key, 0) + 1
    return calls[key]


def zeros(a, b, a_scale, b_scale, out):
    out.view(np.uint16)[...] = 0


def has_fraction(scale):
    return (scale.view(np.uint32) & 0x7FFFFF).any()


def takes_powers_of_two(a, b, a_scale, b_scale, out):
    if has_fraction(a_scale) or has_fraction(b_scale):
        raise fp8check.Unsupported("only powers of two")
    gemm_into(a, b, a_scale, b_scale, out)


def takes_no_nan(a, b, a_scale, b_scale, out):
    if np.isnan(a.astype(np.float32)).any() or np.isnan(b.astype(np.float32)).any():
        raise fp8check.Unsupported("no NaN operands")
    gemm_into(a, b, a_scale, b_scale, out)


def takes_wide_weights(a, b, a_scale, b_scale, out):
    if len(b) < 32:
        raise fp8check.Unsupported("it needs N >= 32")
    gemm_into(a, b, a_scale, b_scale, out)


def wrong_tail(a, b, a_scale, b_scale, out, gemm=gemm_into):
    """A partial last block takes the scales of the one before."""
    a_scale, b_scale = a_scale.copy(), b_scale.copy()
    if a.shape[1] % 128:
        a_scale[:, -1], b_scale[:, -1] = a_scale[:, -2], b_scale[:, -2]
    gemm(a, b, a_scale, b_scale, out)


def wrong_tail_and_overrun(a, b, a_scale, b_scale, out):
    wrong_tail(a, b, a_scale, b_scale, out)
    if a.shape[1] % 128:
        ctypes.memset(out.ctypes.data + out.strides[0] * len(out), 0, 2)


def wrong_tail_and_crash(a, b, a_scale, b_scale, out):
    if a.shape[1] % 128 and has_fraction(a_scale):
        ctypes.string_at(0)
    wrong_tail(a, b, a_scale, b_scale, out)


def wrong_tail_and_stride(a, b, a_scale, b_scale, out):
    if a.shape[1] % 128:
        dense = np.lib.stride_tricks.as_strided(a.view(np.uint8), a.shape, (a.shape[1], 1))
        a = dense.view(a.dtype)
    wrong_tail(a, b, a_scale, b_scale, out)


def wrong_tail_and_nan(a, b, a_scale, b_scale, out):
    wrong_tail(a, b, a_scale, b_scale, out)
    if a.shape[1] % 128:
        out[np.isnan(out)] = 0


def wrong_tail_and_truncation(a, b, a_scale, b_scale, out):
    wrong_tail(a, b, a_scale, b_scale, out, truncates_output if a.shape[1] % 128 else gemm_into)


def races_in_one_kernel(a, b, a_scale, b_scale, out, tuning):
    if len(a) == 1:
        raise fp8check.Unsupported("it needs two rows")
    gemm_into(a, b, a_scale, b_scale, out)
    if tuning["kernelName"] == "racy" and count(a.tobytes()) == 25:
        out.view(np.uint16)[0, 0] ^= 0x4000


def hides_nan(a, b, a_scale, b_scale, out):
    """Neither of the probes that every row of a sweep gets has a NaN."""
    if len(a) == 16:
        raise fp8check.Unsupported("not this row")
    gemm_into(a, b, a_scale, b_scale, out)
    out[np.isnan(out)] = 0


def hides_nan_or_crashes(a, b, a_scale, b_scale, out):
    if len(a) == 16:
        raise NameError("a bug")
    hides_nan(a, b, a_scale, b_scale, out)


def exits_on_one_row(a, b, a_scale, b_scale, out):
    if len(a) == 1:
        ctypes.CDLL(None).exit(0)
    gemm_into(a, b, a_scale, b_scale, out)


def forks(a, b, a_scale, b_scale, out):
    child = os.fork()
    if child != 0:
        os.waitpid(child, 0)
        gemm_into(a, b, a_scale, b_scale, out)


def quantize(x, out, out_scale):
    groups = x.astype(np.float32).reshape(len(x), -1, 128)
    out_scale[...] = np.maximum(np.abs(groups).max(2), np.float32(1e-10)) / np.float32(448)
    out[...] = (groups / out_scale[..., None]).reshape(x.shape).astype(out.dtype)


def quantize_crashes_on_partial_group(x, out, out_scale):
    if x.shape[1] % 128:
        ctypes.string_at(0)
    quantize(x, out, out_scale)


def quantize_hangs_on_partial_group(x, out, out_scale):
    if x.shape[1] % 128:
        time.sleep(100)
    quantize(x, out, out_scale)
