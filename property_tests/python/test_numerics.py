"""fp8check.numerics against ml_dtypes, plain numpy, and what real kernels gave on a GPU."""

import itertools

import fp8check
import manual
import ml_dtypes
import numpy as np
import pytest
from fp8check import numerics
from fp8check.numerics import GemmSchedule

E4M3, E8M0, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
FP8 = [E4M3, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz]
FLOATS = [*FP8, E8M0, np.float16, BF16, np.float32, np.float64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def codes_of(array):
    return array.view(f"u{array.itemsize}")


def assert_same(got, expected):
    """Every bit, except that one NaN is as good as another."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    both_nan = (got != got) & (expected != expected)  # noqa: PLR0124
    np.testing.assert_array_equal(codes_of(got)[~both_nan], codes_of(expected)[~both_nan])


def hard_inputs(dtype):
    """Every code of a narrow format, and otherwise every tie with its neighbours."""
    size = np.dtype(dtype).itemsize
    if size <= 2:
        return np.arange(256**size).astype(f"u{size}").view(dtype)
    x = (np.arange(2**20, dtype=np.uint32) << 12).view(np.float32)[:: 1 if size == 4 else 4]
    x = x.astype(dtype)
    return np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, 2 * x)])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def capture(torch):
    load_file = pytest.importorskip("safetensors.torch").load_file
    return lambda name: load_file(manual.CHECKOUT / f"golden/captures/{name}.safetensors")


def bytes_of(tensor):
    import torch

    return tensor.view(torch.uint8).tolist()


@pytest.mark.parametrize("source", FLOATS)
def test_cast_equals_ml_dtypes(source):
    x = hard_inputs(source)
    for to in FLOATS:
        assert_same(numerics.cast(x, to), x.astype(to))
        assert_same(numerics.cast(x[100:116], to), x[100:116].astype(to))


@pytest.mark.slow
@pytest.mark.parametrize("to", [*FP8, E8M0, BF16])
def test_cast_equals_ml_dtypes_on_every_f32(to):
    part = np.arange(2**22, dtype=np.uint32)
    for first in range(0, 2**32, len(part)):
        x = (part + np.uint32(first)).view(np.float32)
        np.testing.assert_array_equal(codes_of(numerics.cast(x, to)), codes_of(x.astype(to)))


@pytest.mark.parametrize("to", [*FP8, np.float16, BF16])
def test_each_rounding_picks_its_neighbour(to):
    values = hard_inputs(to).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    low, high = values[:-1], values[1:]
    for part in 0.25, 0.5, 0.75:
        x = low + part * (high - low)
        inner, outer = np.where(x > 0, low, high), np.where(x > 0, high, low)
        nearest = outer if part == 0.5 else low if part < 0.5 else high
        wanted = {"down": low, "up": high, "toward-zero": inner, "nearest-away": nearest}
        for rounding, expected in wanted.items():
            got = numerics.cast(x, to, rounding=rounding)
            np.testing.assert_array_equal(got.astype(np.float64), expected, rounding)


@pytest.mark.parametrize("to", FP8)
def test_saturating_is_clamping_first(to):
    x, most = hard_inputs(np.float32), float(ml_dtypes.finfo(to).max)
    assert_same(numerics.cast(x, to, saturate=True), x.clip(-most, most).astype(to))


@pytest.mark.parametrize(
    "x",
    [
        3,
        1.3,
        np.float32(1.3),
        [[1, 2], [17, 19]],
        np.zeros((0, 3)),
        normal(5, 70).T,
        normal(200)[::-3],
        np.broadcast_to(normal(40), (3, 40)),
        np.frombuffer(b"x" + normal(99).tobytes(), np.float32, offset=1),
    ],
)
def test_cast_takes_any_form_of_array(x):
    assert_same(numerics.cast(x, "e4m3fn"), np.asarray(x, np.float64).astype(E4M3))


def test_torch_tensors_give_torch_tensors(torch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(40, 7, dtype=torch.float32, device=device, requires_grad=True).T
    for tensor in x, x.double(), x.bfloat16(), x[0, :1], x[:0]:
        got = numerics.cast(tensor, torch.float8_e5m2)
        assert (got.dtype, got.device, got.shape) == (torch.float8_e5m2, x.device, tensor.shape)
        assert got.float().equal(tensor.to(torch.float8_e5m2).float())
    assert numerics.cast(x[0, 0], "f64").item() == x[0, 0].item()


def test_ulp_distance():
    first = np.array([1, 1, -(2**-9), 0, np.nan, np.nan], E4M3)
    second = [1, 1.51, 2**-9, -0.0, np.nan, 448]
    assert numerics.ulp_distance(first, second).tolist() == [0, 4, 2, 0, 0, np.inf]
    assert numerics.ulp_distance(np.array([448, np.nan], E4M3), [500, 500]).tolist() == [0, np.inf]
    assert numerics.ulp_distance(1.0, 1 + 2**-50) == 4
    assert numerics.ulp_distance(1.0, 1.5, "bf16") == 64


GRANULARITIES = [
    ("tensor", None, (260, 300)),
    ("token", None, (1, 300)),
    ("channel", None, (1, 300)),
    ("group", None, (1, 128)),
    ("group", 96, (1, 96)),
    ("block", None, (128, 128)),
    ("block", 64, (64, 64)),
]


@pytest.mark.parametrize(("by", "size", "block"), GRANULARITIES)
def test_quantize_and_dequantize_are_the_plain_formulas(by, size, block):
    x = normal(2, 130, 300)
    codes, scales = numerics.quantize(x, by, size=size, cast_by="divide")
    amax = np.abs(x).max(keepdims=True) if by == "tensor" else np.abs(x)
    for axis, length in zip((1, 2), block, strict=True):
        amax = np.maximum.reduceat(amax, range(0, amax.shape[axis], length), axis)
    spread = (amax / 448).repeat(block[0], 1).repeat(block[1], 2)[:, :130, :300]
    assert_same(scales, (amax / 448).reshape((1,) if by == "tensor" else amax.shape))
    assert_same(codes, (x / spread).astype(E4M3))
    for dtype, product in (np.float32, np.float32), (BF16, np.float32), (np.float64, np.float64):
        got = numerics.dequantize(codes, scales, by, size=size, dtype=dtype)
        assert_same(got, (codes.astype(product) * spread).astype(dtype))


def test_quantize_by_mx_follows_the_ocp_rule():
    x = normal(3, 64).astype(np.float64) * 1000
    codes, scales = numerics.quantize(x, "mx")
    powers = 2 ** (np.floor(np.log2(np.abs(x).reshape(3, 2, 32).max(2))) - 8)
    assert_same(scales, powers.astype(E8M0))
    assert_same(codes, (x / powers.repeat(32, 1)).clip(-448, 448).astype(E4M3))
    values = numerics.dequantize(codes, scales.view(np.uint8), "mx", dtype="f64")
    assert_same(values, codes.astype(np.float64) * powers.repeat(32, 1))


def test_a_static_scale_is_used_and_returned():
    codes, scales = numerics.quantize([1.0, 1000.0], "tensor", scale=0.5, dtype="e5m2")
    assert (codes.tolist(), scales.tolist()) == ([2, 2048], [0.5])


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 5), (2**20, 0, 5)])
@pytest.mark.parametrize("by", ["tensor", "token", "group", "block", "mx"])
def test_empty_tensors_are_quantized(shape, by):
    quantized = numerics.quantize(np.zeros(shape), by)
    assert numerics.dequantize(*quantized, by).shape == shape


def test_a_recipe_gives_the_bits_of_its_kernel(capture):
    dump = capture("quant-vllm-ue8m0-s1")
    codes, scales = numerics.quantize(dump["x"], "group", recipe="vllm-triton-ue8m0")
    assert bytes_of(codes) == bytes_of(dump["out"])
    assert scales.equal(dump["out_scale"])


# As the libraries write them, for a matrix of 256x32 that needs no padding.
LAYOUTS = {
    "row-major": lambda x: x,
    "transposed": lambda x: x.T,
    "tma-aligned": lambda x: x.T,
    "packed-ue8m0": lambda x: x.view(np.int32).T,
    "swizzle-128x4": lambda x: x.reshape(2, 4, 32, 8, 4).transpose(0, 3, 2, 1, 4),
    "aiter-shuffle": lambda x: x.reshape(8, 2, 16, 4, 2, 4).transpose(0, 3, 5, 2, 4, 1),
    "preshuffle-16x16": lambda x: x.reshape(16, 16, 2, 16).transpose(0, 2, 1, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    x = np.random.default_rng(0).integers(0, 255, (256, 32), np.uint8).view(E8M0)
    stored = numerics.to_layout(x, layout)
    assert stored.tobytes() == LAYOUTS[layout](x).tobytes()
    assert not np.shares_memory(stored, x)
    ragged = x.reshape(2, 128, 32) if "16" in layout else x.reshape(2, 128, 32)[:, :7, :5]
    assert_same(
        numerics.from_layout(numerics.to_layout(ragged, layout), layout, ragged.shape), ragged
    )


def test_powers_of_two_go_into_an_e8m0_layout():
    assert numerics.to_layout([[1.0, 2, 4, 0.5]], "packed-ue8m0")[0, 0] == 0x7E81807F


@pytest.mark.parametrize(
    ("name", "unit"),
    [("wgmma-e4m3-e5m2", None), ("widened-e4m3-e4m3", "widened-f16"), ("mmasync-bf16-bf16", None)],
)
def test_mma_has_the_bits_of_an_h100(name, unit, capture):
    dump = capture(f"mma-{name}-s0")
    out = numerics.mma(dump["a"], dump["b"], dump["c"].double(), arch="h100", unit=unit)
    assert bytes_of(out) == bytes_of(dump["out"])


def test_mma_takes_plain_numbers():
    assert numerics.mma([[256, 1]], [[256, 1]], arch="h100") == 65536
    assert numerics.mma([[257, 1]], [[256, 1]], arch="h100", operand_dtype="f16") == 65793
    out = numerics.mma([[-127]], [[127]], [[2**24 + 1]], arch="mi300x", operand_dtype="int8")
    assert (out.dtype, out.item()) == (np.int32, 2**24 + 1 - 127**2)


SCHEDULES = {
    "a16w16-cublas-48x256x2048": None,
    "a16w16-cublas-splitk-4x8x2992": GemmSchedule(k_per_split=1536),
    "a8w8-cublaslt-splitk-fast-4x8x6304": GemmSchedule(promote_every=0, k_per_split=3200),
    "a8w8-cublaslt-tensor-promoted-48x256x2048": GemmSchedule(scale_at="end"),
    "a8w8-torch-rowwise-promoted-192x128x1024": GemmSchedule(fma=False),
    "blockscale-aiter-splitk4-48x256x2048": GemmSchedule(
        scale_order="a-first", k_per_split=512, reduction="halves"
    ),
    "blockscale-vllm-tile16-33x200x1088": GemmSchedule(unit="mma.sync"),
    "blockscale-vllm-tilek64-48x256x2048": GemmSchedule(scale_order="a-first", promote_every=64),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_gemm_has_the_bits_of_real_kernels(name, capture):
    dump = capture(name)
    out = dump.pop("out")
    got = numerics.gemm(**dump, arch="h100", out_dtype=out.dtype, schedule=SCHEDULES[name])
    assert bytes_of(got) == bytes_of(out)


def test_a_schedule_may_be_one_that_the_checker_would_fail():
    a, b = np.zeros((2, 1, 64))
    a[0, [0, 1, 32]] = b[0, [0, 1, 32]] = 16, 1, 1
    options = {"arch": "cpu", "out_dtype": "f32", "bias": [2.0**24]}
    assert numerics.gemm(a, b, **options) == 2**24 + 258
    narrow = GemmSchedule(k_per_split=32, partials="bf16")  # 257 becomes 256, twice
    assert numerics.gemm(a, b, **options, schedule=narrow) == 2**24 + 256
    from_bias = GemmSchedule(promote_every=32, bias_first=True)  # likewise, in f32
    assert numerics.gemm(a, b, **options, schedule=from_bias) == 2**24 + 256


PAIRS = [
    (("tensor", None), ("tensor", None)),
    (("token", None), ("token", None)),
    (("token", None), ("tensor", None)),
    (("block", 128), ("block", 128)),
    (("group", 128), ("block", 128)),
    (("group", 64), ("group", 64)),
    (("group", 32), ("block", 32)),
    (("mx", None), ("mx", None)),
]


def quantized_with_values(x, by, size):
    codes, scales = numerics.quantize(x, by, size=size)
    return codes, scales, numerics.dequantize(codes, scales, by, size=size, dtype="f64")


@pytest.mark.parametrize(("a_by", "b_by"), PAIRS)
def test_gemm_reads_the_granularity_from_the_scales(a_by, b_by):
    for tokens, n, k in itertools.product([(1,), (2,), (2, 3)], [2, 130], [20, 64, 256, 288]):
        if a_by[0] == "block" and len(tokens) > 1:
            continue  # blocks of rows take one matrix
        a, a_scale, x = quantized_with_values(normal(*tokens, k), *a_by)
        b, b_scale, w = quantized_with_values(normal(n, k, seed=1) * np.c_[1 : n + 1], *b_by)
        out = numerics.gemm(a, b, a_scale, b_scale, arch="cpu", out_dtype="f32")
        assert numerics.ulp_distance(out, x @ w.T).max() <= 1


def test_row_scales_may_be_as_torch_holds_them_or_e8m0():
    a_scale, b_scale = np.array([[1], [2]], E8M0), [[1, 3, 5]]
    out = numerics.gemm(np.ones((2, 256)), np.ones((3, 256)), a_scale, b_scale, arch="cpu")
    assert out.tolist() == [[256, 768, 1280], [512, 1536, 2560]]


def test_mma_applies_scales_that_are_powers_of_two():
    assert numerics.mma([[3]], [[5]], a_scale=[[4.0]], b_scale=[[0.5]], arch="b200") == 30


def test_a_named_recipe_takes_a_short_group_and_any_input_format():
    codes, scales = numerics.quantize(np.full(200, 7, E4M3), "group", recipe="vllm-cuda")
    assert (set(codes.tolist()), scales.tolist()) == ({448}, [1 / 64, 1 / 64])


def test_attention_has_the_bits_of_a_real_kernel(capture):
    dump = capture("attention-triton-s200-d128")
    out = dump.pop("out")
    schedule = "tile:64,scales:softmax-first,log2e:scales,lanes:2-1,divide:approx,v_scale:first"
    got = numerics.attention(**dump, arch="h100", causal=True, p_scale=256, schedule=schedule)
    assert bytes_of(got) == bytes_of(out)


def test_attention_is_near_the_plain_formula():
    q, k, v = (normal(1, 9, 1, 32, seed=i).astype(E4M3).astype(np.float64) for i in range(3))
    weights = np.exp(0.1 * 2 * q[0, :, 0] @ k[0, :7, 0].T)
    expected = 3 * weights @ v[0, :7, 0] / weights.sum(1, keepdims=True)
    options = {"softmax_scale": 0.1, "k_lens": [7], "p_dtype": np.float16, "out_dtype": "f32"}
    got = numerics.attention(q, k, v, k_scale=2, v_scale=3, arch="cpu", **options)
    np.testing.assert_allclose(got[0, :, 0], expected, atol=3e-3)  # the weights have 11 bits


ONES = np.ones((2, 256), E4M3)
BAD_CALLS = {
    "unknown dtype 'e4m4'": lambda: numerics.cast(1, "e4m4"),
    "did you mean 'toward-zero'": lambda: numerics.cast(1, "bf16", rounding="toward_zero"),
    "int8 is none": lambda: numerics.cast(1, "int8"),
    "'x' is complex128": lambda: numerics.cast([1j], "bf16"),
    "'x' must be a tensor or an array, but is str": lambda: numerics.cast("1", "bf16"),
    "must have one shape": lambda: numerics.ulp_distance([1.0], [1.0, 2.0]),
    "are bf16 and f16: give the dtype": lambda: numerics.ulp_distance(BF16(1), np.float16(1)),
    "unknown granularity 'row'": lambda: numerics.quantize([1.0], "row"),
    "by block need a matrix": lambda: numerics.quantize([1.0], "block"),
    "size=64 is for groups and blocks": lambda: numerics.quantize([1.0], "token", size=64),
    "size=0 must be positive": lambda: numerics.quantize([1.0], "group", size=0),
    "did you mean 'floor'": lambda: numerics.quantize([1.0], "group", flor=1e-4),
    "unknown recipe parameter 'group'": lambda: numerics.quantize([1.0], "group", group=64),
    "quantize by tensor": lambda: numerics.quantize([1.0], "token", scale=2),
    r"have scales of shape \[2,2\] by group": lambda: numerics.dequantize(ONES, [1, 1], "group"),
    "the codes are uint8": lambda: numerics.dequantize(ONES.view(np.uint8), 1, "tensor"),
    r"scales\[0,1\] is 3, which e8m0": lambda: numerics.to_layout([[1, 3]], "swizzle-128x4"),
    r"as \[2,256\], but": lambda: numerics.from_layout(ONES.T, "transposed", (256, 2)),
    "is stored as int32": lambda: numerics.from_layout(ONES, "packed-ue8m0", (256, 8)),
    r"b\[0,0\] is 0.1, which e4m3fn cannot": lambda: numerics.mma([[1]], [[0.1]], arch="h100"),
    "'a' must be a matrix": lambda: numerics.mma([1], [1], arch="h100"),
    "name one": lambda: numerics.gemm(ONES, ONES),
    "do not fit": lambda: numerics.gemm(ONES, ONES, np.ones((2, 3)), 1, arch="cpu"),
    r"'b_scale' of shape \[1,2\] do not": lambda: numerics.gemm(
        ONES, ONES, 1, [[1, 3]], arch="cpu"
    ),
    "groups are 128, 64 or 32": lambda: numerics.gemm(ONES, ONES, size=96, arch="cpu"),
    "with from_layout": lambda: numerics.dequantize(ONES, np.ones((2, 1), np.int32), "token"),
    "one whole number": lambda: numerics.quantize(ONES, "block", size=(128, 128)),
    r"'b' is \[N,K\], but": lambda: numerics.gemm(ONES, ONES.T, arch="cpu"),
    "its formats are e4m3fnuz and": lambda: numerics.gemm(ONES, ONES, arch="mi300x"),
    "take no scales": lambda: numerics.gemm(ONES.astype(BF16), ONES.astype(BF16), 2, arch="cpu"),
    "gfx950 has no model": lambda: numerics.gemm(
        ONES, ONES, arch="gfx950", schedule=GemmSchedule()
    ),
    "takes a numerics.GemmSchedule": lambda: numerics.gemm(ONES, ONES, arch="cpu", schedule="x"),
    "k_per_split=100 must be": lambda: scheduled(k_per_split=100),
    "k_per_split cannot be 'two'": lambda: scheduled(k_per_split="two"),
    "with k_per_split may be bf16": lambda: scheduled(partials="bf16"),
    "only at each promotion": lambda: scheduled(scale_at="end"),
}


def scheduled(**fields):
    scales = np.ones((2, 2))
    return numerics.gemm(ONES, ONES, scales, scales, arch="h100", schedule=GemmSchedule(**fields))


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(fp8check.Error, match=message):
        BAD_CALLS[message]()
