"""Tensors as torch programs hold them."""

import fp8check
import ml_dtypes
import numpy as np
import numpy_kernels as kernels
import pytest

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
RANDOM = np.random.default_rng(3)


@pytest.fixture(autouse=True)
def _same_data_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(3).bit_generator.state


def codes(*shape):
    return (RANDOM.standard_normal(shape, np.float32) * 64).clip(-448, 448).astype(E4M3)


def scales(*shape):
    return RANDOM.random(shape, np.float32) + np.float32(0.5)


def a8w8(m=8, n=24, k=64, **given):
    tensors = {"a": codes(m, k), "b": codes(n, k), "a_scale": scales(m, 1), "b_scale": scales(n, 1)}
    tensors |= {"bias": scales(n).astype(BF16), **given}
    a, b, a_scale, b_scale, bias = (x.astype(np.float64) for x in tensors.values())
    out = (a @ b.T * a_scale * b_scale.T + bias).astype(np.float32).astype(BF16)
    return {"kernel": "a8w8", "arch": "cpu", **tensors, "out": out}


def expect_judged(dump, name="out"):
    assert fp8check.verify(**dump).passed
    wrong = dump[name].copy(order="K")
    wrong[np.unravel_index(abs(wrong).argmax(), wrong.shape)] *= 2
    assert fp8check.verify(**{**dump, name: wrong}).verdict == "fail"


@pytest.mark.parametrize("n", [24, 8])  # with M = N, only its name tells a vector's axis
@pytest.mark.parametrize("shape", [(-1,), (1, -1), (-1, 1)])
@pytest.mark.parametrize("name", ["a_scale", "b_scale", "bias"])
def test_a_vector_may_have_axes_of_length_one(name, shape, n):
    dump = a8w8(n=n)
    expect_judged({**dump, name: dump[name].reshape(shape)})


@pytest.mark.parametrize("number", [0.3, 2, np.float32(0.3), np.float64(0.3)])
def test_a_scale_may_be_a_number(number):
    scale = np.full((1, 1), number, np.float32)
    expect_judged({**a8w8(a_scale=scale, b_scale=scale), "a_scale": number, "b_scale": number})


def test_activations_may_have_leading_axes():
    dump = a8w8()
    nested = {name: dump[name].reshape(2, 4, -1) for name in ("a", "a_scale", "out")}
    expect_judged({**dump, **nested})
    expect_judged({**dump, **nested, "a_scale": dump["a_scale"].reshape(2, 4)})
    expect_judged({**dump, "a": nested["a"]})
    out = fp8check.reference(**{**dump, **nested, "out": None})
    assert out.shape == (2, 4, 24)
    assert (out == nested["out"]).all()


def test_weights_are_never_taken_for_tokens():
    dump = a8w8(m=8, n=2, k=4)
    expect_judged({**dump, **{name: dump[name].reshape(2, 4, -1) for name in ("a", "out")}})


def quantize(x):
    groups = x.astype(np.float32).reshape(*x.shape[:-1], -1, 128)
    scale = np.maximum(abs(groups).max(-1), np.float32(1e-10)) / np.float32(448)
    return (groups / scale[..., None]).clip(-448, 448).astype(E4M3).reshape(x.shape), scale


def test_a_quantizer_keeps_leading_axes():
    x = scales(2, 3, 256).astype(BF16)
    out, out_scale = quantize(x)
    case = {"kernel": "quant-group", "arch": "cpu", "x": x}
    expect_judged({**case, "out": out, "out_scale": out_scale}, "out_scale")
    assert [x.shape for x in fp8check.reference(**case)] == [(2, 3, 256), (2, 3, 2)]
    assert fp8check.reference(**{**case, "kernel": "quant-token"})[1].shape == (2, 3, 1)


def test_blocks_never_run_on_through_a_stack_of_weights():
    with pytest.raises(fp8check.Error, match=r"'x' must be \[M,K\]"):
        fp8check.reference(kernel="quant-block", arch="cpu", x=scales(3, 200, 128).astype(BF16))


@pytest.mark.parametrize("m", [1, 4, 6])
@pytest.mark.parametrize("layout", ["row-major", "transposed", "tma-aligned"])
def test_scales_may_be_column_major(layout, m):
    inputs = {
        "a": codes(m, 512),
        "b": codes(8, 512),
        "a_scale": scales(m, 4),
        "b_scale": scales(1, 4),
    }
    dump = {**inputs, "out": kernels.gemm(**inputs, out_dtype=BF16), "a_scale_layout": layout}
    dump["a_scale"] = np.asfortranarray(dump["a_scale"])
    expect_judged({"kernel": "blockscale", "arch": "cpu", **dump})


def column_major(scale, rows_to):
    memory = np.zeros((scale.shape[1], -(-len(scale) // rows_to) * rows_to), scale.dtype)
    memory[:, : len(scale)] = scale.T
    return memory.T[: len(scale)]


@pytest.mark.parametrize(("layout", "rows_to"), [("transposed", 1), ("tma-aligned", 4)])
@pytest.mark.parametrize("axes", [(6, 6), (2, 2, 4), (2, 3, 6), (2, 3, 3)])
def test_scales_with_axes_of_equal_length_are_not_misread(axes, layout, rows_to):
    m, groups = np.prod(axes[:-1]), axes[-1]
    inputs = {"a": codes(m, 128 * groups), "b": codes(8, 128 * groups)}
    inputs |= {"a_scale": scales(m, groups), "b_scale": scales(1, groups)}
    dump = {**inputs, "out": kernels.gemm(**inputs, out_dtype=BF16), "a_scale_layout": layout}
    dump["a"] = dump["a"].reshape(*axes[:-1], -1)
    dump["a_scale"] = column_major(dump["a_scale"], rows_to).reshape(axes)
    expect_judged({"kernel": "blockscale", "arch": "cpu", **dump})


def test_packed_scales_of_each_row_give_the_block():
    exponents = [RANDOM.integers(120, 130, (rows, 8), np.uint8) for rows in (6, 16)]
    a, b = codes(6, 1024), codes(16, 1024)
    x, w = (
        code.astype(np.float64) * np.repeat(2.0 ** (byte - 127.0), 128, axis=1)
        for code, byte in zip((a, b), exponents, strict=True)
    )
    dump = {"kernel": "blockscale", "arch": "cpu", "a": a, "b": b, "out": (x @ w.T).astype(BF16)}
    for name, byte in zip(("a_scale", "b_scale"), exponents, strict=True):
        dump |= {name: column_major(byte.view(np.int32), 4), f"{name}_layout": "packed-ue8m0"}
    expect_judged(dump)


@pytest.mark.parametrize(
    ("layout", "rows_to", "verdict"),
    [
        ("transposed", 1, "pass"),
        ("tma-aligned", 4, "pass"),
        ("tma-aligned", 1, "fail"),
        ("transposed", 0, "fail"),
    ],
)
def test_a_function_may_return_column_major_scales(layout, rows_to, verdict):
    def function(x):
        out, scale = quantize(x)
        return out, column_major(scale, rows_to) if rows_to else scale

    options = {"supports": {"nan": False}, "shapes": [(6, 256), (4, 512)], "level": "quick"}
    report = fp8check.check(
        function, kernel="quant-group", arch="cpu", out_scale_layout=layout, **options
    )
    assert report.verdict == verdict, report


def test_a_function_may_return_a_view_in_the_stored_shape():
    def function(x):
        out, scale = quantize(x)
        return out, scale.T

    options = {"supports": {"nan": False}, "shapes": [(6, 256), (4, 512)], "level": "quick"}
    assert fp8check.check(
        function, kernel="quant-group", arch="cpu", out_scale_layout="transposed", **options
    )


def test_a_function_may_return_a_vector_of_scales():
    def function(x):
        out, scale = quantize(x)
        return out, scale[:, 0]

    options = {"supports": {"nan": False}, "shapes": [(6, 128)], "level": "quick"}
    assert fp8check.check(function, kernel="quant-token", arch="cpu", **options)


def test_a_transposed_weight_is_named():
    dump = a8w8()
    with pytest.raises(fp8check.Error, match=r"'b' must be .* it seems to be transposed"):
        fp8check.verify(**{**dump, "b": dump["b"].T})


def test_watch_takes_them_as_a_model_has_them(tmp_path):
    dump = a8w8(b_scale=np.full((1, 1), 0.25, np.float32))

    def layer(a, b, a_scale, b_scale, bias, output_scale):
        return dump["out"].reshape(2, 4, -1)

    watched = fp8check.watch(layer, kernel="a8w8", arch="cpu", judge=True, path=tmp_path / "nan")
    a, a_scale = dump["a"].reshape(2, 4, -1), dump["a_scale"][:, 0]
    watched(a, dump["b"], a_scale, 0.25, dump["bias"][None], output_scale=1.0)
    assert watched.report().passed, watched.report()


@pytest.mark.parametrize("axes", [(2, 3, 2), (2, 2, 4), (1, 4, 4)])
def test_watch_takes_column_major_scales_with_leading_axes(axes, tmp_path):
    def layer(x):
        out, scale = quantize(x)
        return out, column_major(scale.reshape(-1, axes[-1]), 1).reshape(axes)

    options = {"kernel": "quant-group", "arch": "cpu", "judge": True, "path": tmp_path / "nan"}
    watched = fp8check.watch(
        layer, inputs=lambda x: {"x": x, "out_scale_layout": "transposed"}, **options
    )
    watched(scales(*axes[:-1], 128 * axes[-1]).astype(BF16))
    assert watched.report().passed, watched.report()
