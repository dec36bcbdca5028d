"""Stores past the tensors that a function allocates for itself."""

import ctypes
import itertools

import fp8check
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

CONTRACT = {"kernel": "quant-token", "arch": "cpu", "recipe": "vllm-cuda"}


def check(store):
    """`store` returns a tensor that holds the codes which it is given."""

    def quantize(x):
        codes, scale = fp8check.reference(x=x, **CONTRACT)
        return store(codes.view(torch.uint8)).view(codes.dtype), scale

    return fp8check.check(quantize, framework="torch", level="quick", shapes=[(3, 40)], **CONTRACT)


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
    assert check(lambda codes: allocate(codes).copy_(codes)).passed
    calls = itertools.count()

    def stray(codes):
        out = allocate(codes).copy_(codes)
        if next(calls) == 0:  # the first call of a case has the guard zone that takes it
            ctypes.memset(out.data_ptr() + out.numel(), 0, 1)
        return out

    report = check(stray)
    assert report.verdict == "fail"
    assert "wrote past the end of the tensor [3, 40] from test_allocations.py" in str(report)


def plainly(codes):
    return torch.zeros_like(codes) + codes


def after_growing_and_shrinking(codes):
    room = torch.empty(1, dtype=codes.dtype).resize_(codes.shape).copy_(codes)
    out = room.clone()
    room.resize_(1)
    return out


def through_its_storage(codes):
    out = torch.empty_like(codes)
    out.untyped_storage().fill_(0)
    out += codes
    return codes.new_empty(0).set_(out.untyped_storage()).view(codes.shape)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "store",
    [
        plainly,
        after_growing_and_shrinking,
        through_its_storage,
        lambda codes: torch.add(codes, 0, out=codes.new_empty(1)),
        torch.vmap(plainly),
        torch.func.functionalize(plainly),
        lambda codes: make_fx(plainly)(codes)(codes),
    ],
)
def test_a_right_function_does_not_notice_the_guards(store):
    assert check(store).passed
