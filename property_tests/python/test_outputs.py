"""An operation with several outputs: quant-token, by the recipe vllm-cuda."""

import fp8check
import ml_dtypes
import numpy as np
import pytest

CONTRACT = {"kernel": "quant-token", "arch": "sm_90", "recipe": "vllm-cuda"}
SMALL = {**CONTRACT, "shapes": [(5, 40)], "framework": "numpy", "supports": {"nan": False}}


def quantize(x, floor=2.0**-9):
    x = x.astype(np.float32)
    scale = np.maximum(np.abs(x).max(axis=1, keepdims=True), np.float32(floor)) / np.float32(448)
    with np.errstate(all="ignore"):
        return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn), scale


def writes_both(x, out, out_scale):
    out[...], out_scale[...] = quantize(x)


def returns_the_other(x, out):
    out[...], scale = quantize(x)
    return scale


def writes_one_and_returns_both(x, out):
    return out, returns_the_other(x, out)


@pytest.mark.parametrize(
    "fn", [quantize, writes_both, returns_the_other, writes_one_and_returns_both]
)
def test_outputs_are_returned_or_written(fn):
    fp8check.assert_conforms(fn, **SMALL)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: quantize(x)[0], "returned 1 values, but must return out, out_scale"),
        (lambda x: quantize(x)[::-1], "for 'out', but the contract says e4m3fn"),
        (lambda x: (quantize(x)[0], 2 * quantize(x)[1]), r"out_scale\["),
    ],
)
def test_each_output_is_judged(fn, message):
    with pytest.raises(AssertionError, match=message):
        fp8check.assert_conforms(fn, **SMALL)


def test_reference_returns_a_tuple():
    x = np.linspace(-3, 5, 200).reshape(5, 40).astype(ml_dtypes.bfloat16)
    for got, expected in zip(fp8check.reference(x=x, **CONTRACT), quantize(x), strict=True):
        assert got.dtype == expected.dtype and got.tobytes() == expected.tobytes()


def test_watch_keeps_a_nan_that_the_recipe_allows(shell):
    x = np.ones((5, 128), ml_dtypes.bfloat16)
    x[3] = 0
    unguarded = {"kernel": "quant-group", "arch": "sm_90", "recipe": "deepseek-v3"}
    with pytest.warns(RuntimeWarning):
        fp8check.watch(quantize, **unguarded)(x, floor=0)
    result = shell("fp8check verify fp8check-failures")
    assert result.returncode == 0
    assert "out[3,0], arose because its block's scale is 0" in result.stdout
