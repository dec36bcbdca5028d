"""Stores past the tensors that a function allocates for itself."""

import ctypes

import fp8check
import pytest
import torch


def quantize(x, allocate, stray_bytes=0):
    codes, scale = fp8check.reference(kernel="quant-token", arch="cpu", x=x)
    out = allocate(codes)
    out.copy_(codes)
    ctypes.memset(out.data_ptr() + out.numel(), 0, stray_bytes)
    return out, scale


def check(fn):
    options = {"kernel": "quant-token", "arch": "cpu", "level": "quick", "shapes": [(3, 40)]}
    return fp8check.check(fn, framework="torch", recipe="vllm-cuda", **options)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "allocate",
    [
        torch.empty_like,
        lambda like: torch.zeros(*like.shape, dtype=like.dtype),
        lambda like: like.new_empty(like.shape),
    ],
)
def test_one_byte_past_its_own_output_fails(allocate):
    assert check(lambda x: quantize(x, allocate)).passed
    # The byte is only stored where there is a guard zone to take it.
    def stray(x):
        out, scale = quantize(x, allocate)
        room = out.untyped_storage().nbytes() - out.numel()
        return quantize(x, allocate, min(room, 1))[0], scale

    report = check(stray)
    assert report.verdict == "fail"
    assert "wrote past the end of the tensor [3, 40] from test_allocations.py" in str(report)


def test_zeros_stay_zero_and_a_tensor_may_grow():
    def allocate(like):
        assert not torch.zeros(5, dtype=torch.int32).any()
        return torch.empty(1, dtype=like.dtype).resize_(like.shape)

    assert check(lambda x: quantize(x, allocate)).passed
