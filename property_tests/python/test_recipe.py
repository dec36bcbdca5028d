"""A recipe's parameters: stating them, fitting them, and holding a run to one set of them."""

from pathlib import Path

import fp8check
import ml_dtypes
import numpy as np
import pytest

F32, BF16, E4M3 = np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
CAPTURES = Path(__file__).parent / "captures"  # of vLLM 0.36.0's kernels, on an H100
SMALL = {"arch": "cpu", "level": "quick", "framework": "numpy", "shapes": [(9, 256), (40, 128)]}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def quantize(
    x,
    floor=1e-6,
    floor_on="scale",
    fp8_max=448,
    scale_by="divide",
    cast_by="divide",
    nan_code=np.nan,
    group=128,
):
    """Its amax ignores NaN. `floor` may have one value for each row."""
    blocks = x.astype(F32).reshape(len(x), -1, group)
    top, floor = F32(fp8_max), np.asarray(floor, F32).reshape(-1, 1, 1)
    amax = np.fmax(np.fmax.reduce(abs(blocks), axis=2, keepdims=True), F32(0))
    amax = np.maximum(amax, floor) if floor_on == "amax" else amax
    scale = {"divide": amax / top, "reciprocal": amax * (1 / top), "inverse": 1 / (top / amax)}
    scale = np.maximum(scale[scale_by], floor) if floor_on == "scale" else scale[scale_by]
    factor = {"reciprocal": 1 / scale, "inverse": top / amax}.get(cast_by)
    scaled = (blocks / scale if factor is None else blocks * factor).clip(-top, top)
    codes = np.where(np.isnan(scaled), F32(nan_code), scaled).astype(E4M3)
    return codes.reshape(x.shape), scale[..., 0]


def silu_mul(x, rounds="last"):
    gate, up = np.split(x.astype(F32), 2, axis=1)
    silu = gate / (1 + np.exp(-gate))
    return ((silu.astype(BF16).astype(F32) if rounds == "each" else silu) * up).astype(BF16)


def options_for(kernel, keys):
    """It leaves out the probes that have many cases, and that no parameter needs."""
    many = ["lanes", "blocks", "exponents", "ties"] if kernel.startswith("quant") else []
    supports = dict.fromkeys([*many, *["positions"] * (kernel != "rmsnorm")], False)
    own = {"quant": "group"} if kernel == "silu-mul" else {}
    return {
        "kernel": kernel,
        **SMALL,
        **own,
        **keys,
        "supports": supports | keys.get("supports", {}),
    }


def check(fn, kernel="quant-group", **keys):
    """`fn` is a quantizer, which a fused kernel calls on its values."""
    whole = (lambda x: fn(silu_mul(x))) if kernel == "silu-mul" else (lambda x: fn(x))
    return fp8check.check(whole, **options_for(kernel, keys))


def fails(fn, kernel="quant-group", **keys):
    return check(fn, kernel, fail_fast=True, **keys).verdict == "fail"


def faults_in(report):
    return {kind for case in report.cases for kind in case["diagnosis"]}


both_kernels = pytest.mark.parametrize("kernel", ["quant-group", "silu-mul"])


@both_kernels
@pytest.mark.parametrize(
    "own",
    [
        {"floor": 1e-06, "floor_on": "scale", "scale_by": "divide", "cast_by": "divide"},
        {"floor": 1e-12, "floor_on": "amax", "scale_by": "reciprocal", "cast_by": "divide"},
        {"floor": 0.001, "floor_on": "amax", "scale_by": "divide", "cast_by": "reciprocal"},
    ],
)
def test_a_floor_and_the_divisions_are_fitted_and_reported_as_keys(kernel, own):
    report = check(lambda x: quantize(x, **own), kernel)
    assert report.passed, report
    words = " ".join(f"{key}={value}" for key, value in own.items())
    assert words in str(report).partition("that fit every passing case: ")[2]
    assert check(lambda x: quantize(x, **own), kernel, **own).passed


@both_kernels
@pytest.mark.parametrize(
    ("own", "kind"),
    [
        ({"floor": 0.00196, "floor_on": "amax"}, "floor-wrong"),
        ({"floor": 0.0001, "floor_on": "scale"}, "floor-wrong"),
        ({"fp8_max": 256}, "range-wrong"),
    ],
)
def test_a_larger_floor_or_another_largest_code_must_be_declared(kernel, own, kind):
    report = check(lambda x: quantize(x, **own), kernel, fail_fast=kind == "range-wrong")
    assert report.verdict == "fail"
    assert kind in faults_in(report) and "unguarded-amax" not in faults_in(report)
    assert check(lambda x: quantize(x, **own), kernel, **own).passed
    assert fails(quantize, kernel, **own)


def test_a_fitted_floor_does_not_excuse_a_narrow_scale():
    def narrow(x):
        blocks = x.astype(F32).reshape(len(x), -1, 128)
        scale = np.maximum(abs(blocks).max(2, keepdims=True) / F32(448), F32(1e-6))
        scale = scale.astype(BF16).astype(F32)
        return (blocks / scale).clip(-448, 448).astype(E4M3).reshape(x.shape), scale[..., 0]

    assert fails(narrow) and fails(narrow, floor=1e-6)
    assert check(narrow, scale_precision="input").passed


def test_no_floor_is_not_a_small_floor():
    def bare(x):
        return quantize(x, floor=0, nan_code=-448)

    assert fails(bare)
    assert check(bare, floor="none").passed


@pytest.mark.parametrize(
    "keys", [{"scale_precision": "f32"}, {"scale_precision": "input"}, {"clamp": False}]
)
def test_only_the_floor_declares_that_zeros_become_nan(keys):
    keys = {"x_dtype": "f32", "nan_code": "nan", **keys}
    assert fails(lambda x: quantize(x, floor=0), **keys)
    assert check(lambda x: quantize(x, floor=0), floor="none", **keys).passed


@pytest.mark.parametrize("keys", [{}, {"floor": 1e-6}])
def test_a_scales_precision_declares_no_largest_code(keys):
    keys = {"scale_precision": "f32", "division_ulps": 1, **keys}
    assert fails(lambda x: quantize(x, fp8_max=100), **keys)
    assert check(lambda x: quantize(x, fp8_max=100), fp8_max=100, **keys).passed


def test_a_floor_is_fitted_where_a_zero_scale_is_used_as_it_is():
    assert check(quantize, zero_scale="used").passed


@both_kernels
def test_a_declared_nan_code_holds_under_a_scale_of_nan_or_inf(kernel):
    def spreading(x, of_nan, of_inf):
        codes, scales = quantize(x, nan_code=0)
        x = x.astype(F32)
        has_nan = np.isnan(x).reshape(len(x), -1, 128).any(axis=2)
        codes[has_nan.repeat(128, axis=1)] = of_nan
        codes[np.isinf(x) & ~has_nan.repeat(128, axis=1)] = of_inf
        return codes, np.where(has_nan, F32(np.nan), scales)

    assert check(lambda x: spreading(x, 0, 0), kernel, nan_code="zero").passed
    assert fails(lambda x: spreading(x, np.nan, 0), kernel, nan_code="zero")
    assert fails(lambda x: spreading(x, 0, np.nan), kernel, nan_code="zero")


@pytest.mark.parametrize(("inf_scale", "right"), [("largest", 254), ("computed", 255)])
def test_a_declared_inf_scale_is_the_only_one(inf_scale, right):
    x, out = np.zeros((1, 32), BF16), np.zeros((1, 32), E4M3)
    x[0, 0], out[0, 0] = np.inf, 448

    def verdict(byte, **keys):
        tensors = {"x": x, "out": out, "out_scale": np.full((1, 1), byte, np.uint8)}
        return fp8check.verify(kernel="quant-mx", arch="cpu", **tensors, **keys).verdict

    for byte in [254, 255]:
        assert verdict(byte) == "pass"
        assert (verdict(byte, inf_scale=inf_scale) == "pass") == (byte == right)


def check_static(limit, **keys):
    def cast(x, scale):
        return (x.astype(F32) / scale).clip(-limit, limit).astype(E4M3)

    return fp8check.check(cast, kernel="quant-tensor", static=True, **SMALL, **keys)


def test_a_static_quantizer_must_clamp_at_its_declared_largest_code():
    assert check_static(240, fp8_max=240).passed
    assert check_static(448, fp8_max=240).verdict == "fail"
    assert check_static(448, fp8_max=240, clamp=False).passed
    assert "passes with --set fp8_max=240 (" in str(check_static(240))


@both_kernels
@pytest.mark.parametrize(
    ("own", "keys", "advice"),
    [
        ({"floor": 1e-3}, {}, "floor=0.001"),
        ({"fp8_max": 224}, {}, "fp8_max=224"),
        ({"fp8_max": 200}, {}, "fp8_max=200"),
        ({"floor": 1e-3, "fp8_max": 224}, {}, "floor=0.001 --set fp8_max=224"),
        ({"floor": 0}, {}, "floor=none"),
        (
            {"floor": 1e-10, "floor_on": "amax", "nan_code": 0},
            {"recipe": "vllm-cuda"},
            "nan_code=zero",
        ),
    ],
)
def test_a_failure_names_just_the_keys_that_the_kernel_needs(kernel, own, keys, advice):
    roundings = {"rounds": "last"} if kernel == "silu-mul" else {}
    report = check(lambda x: quantize(x, **own), kernel, **keys, **roundings)
    assert f"passes with --set {advice} (" in str(report)


@both_kernels
@pytest.mark.parametrize(
    "floor_of",
    [
        lambda x: np.where(np.arange(len(x)) % 2, 1e-6, 1e-7),
        lambda x: 1e-6 if len(x) < 16 else 1e-7,
        lambda x: 1e-6 if len(x) < 16 else F32(1e-10) / F32(448),
    ],
    ids=["by-row", "by-shape", "one-is-named"],
)
def test_a_run_has_one_floor(kernel, floor_of):
    report = check(lambda x: quantize(x, floor_of(x)), kernel)
    assert report.verdict == "fail"
    assert "floor-wrong" in faults_in(report)


def test_every_call_on_a_case_has_the_same_floor():
    def by_stride(x):
        return quantize(x, 1e-6 if x.flags.c_contiguous else 1e-7)

    assert fails(by_stride)
    assert check(by_stride, supports={"strided": False}).passed


def test_one_tiny_scale_throughout_is_no_pass_and_clips_nothing():
    x = np.linspace(-1e-5, 1e-5, 256).astype(BF16).reshape(2, 128)

    def verdict(x, scale, **keys):
        out = (x.astype(F32) / F32(scale)).clip(-448, 448).astype(E4M3)
        tensors = {"x": x, "out": out, "out_scale": np.full((2, 1), scale, F32)}
        return fp8check.verify(kernel="quant-group", arch="cpu", **tensors, **keys).verdict

    assert verdict(x, 3e-7) == "not-run"
    assert verdict(x, 3e-7, floor=3e-7) == "pass"
    assert verdict(x, 1e-8) == "fail"  # under amax / 448


@pytest.mark.parametrize("recipe", ["any", "vllm-native"])
def test_a_fused_run_has_one_set_of_roundings(recipe):
    def fused(x):
        values = silu_mul(x, "each" if len(x) < 16 else "last")
        return quantize(values, 2**-9, "amax")

    report = fp8check.check(fused, **options_for("silu-mul", {"recipe": recipe}))
    assert report.verdict == "fail"
    assert faults_in(report) == {"skip-intermediate-round"}


@both_kernels
def test_separate_tests_are_held_to_one_floor_in_any_order(kernel):
    def cases_of(floor_of):
        def fn(x):
            return quantize(silu_mul(x) if kernel == "silu-mul" else x, floor_of(x))

        return fp8check.cases(fn, **options_for(kernel, {}))

    assert all(case.check().verdict != "fail" for case in cases_of(lambda x: 1e-6)[::-1])
    probe = "scale-range" if kernel == "silu-mul" else "magnitudes"
    two_floors = cases_of(lambda x: 1e-6 if len(x) < 16 else 1e-7)
    alone = [case for case in two_floors if f"{probe}-40x128" in case.name][-1]
    with pytest.raises(AssertionError, match="others follow .*floor=1e-06 floor_on=scale"):
        alone.assert_conforms()


def test_a_folder_from_gen_has_one_floor(shell):
    files = pytest.importorskip("safetensors.torch")
    torch = pytest.importorskip("torch")
    from safetensors import safe_open

    shell("fp8check gen --kernel quant-group --arch cpu --level quick --shape 40x128 --out cases")

    def fill(floor_of):
        for path in Path("cases").glob("*.safetensors"):
            with safe_open(path, "pt") as opened:
                metadata, x = opened.metadata(), opened.get_tensor("x").clone()
            codes, scales = quantize(x.float().numpy(), floor_of(path.name))
            out = torch.from_numpy(codes.view(np.uint8)).view(torch.float8_e4m3fn)
            files.save_file(
                {"x": x, "out": out, "out_scale": torch.from_numpy(scales)}, path, metadata
            )
        return shell("fp8check verify cases")

    assert "floor=1e-06 floor_on=scale" in fill(lambda name: 1e-6).stdout
    assert fill(lambda name: 1e-7 if "magnitudes" in name else 1e-6).returncode == 1


@pytest.mark.parametrize(
    ("own", "keys"),
    [
        ({"floor": 1e-12}, {}),
        ({"floor_on": "scale"}, {}),
        ({"fp8_max": 240, "nan_code": -240}, {"fp8_max": 240}),
        ({"scale_by": "reciprocal"}, {}),
        ({"scale_by": "inverse"}, {}),
        ({"cast_by": "inverse"}, {}),
        ({"nan_code": 0}, {"nan_code": "zero"}),
        ({"nan_code": np.nan}, {"nan_code": "nan"}),
    ],
)
def test_a_key_overrides_its_preset_and_nothing_else(own, keys):
    preset = {"floor": 1e-10, "floor_on": "amax", "nan_code": -448}
    keys = {"recipe": "vllm-cuda", **(keys or own)}
    assert check(lambda x: quantize(x, **preset | own), **keys).passed
    assert fails(lambda x: quantize(x, **preset | own), recipe="vllm-cuda")
    assert fails(lambda x: quantize(x, **preset), **keys)


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("deepgemm", {"floor": 1e-4, "cast_by": "reciprocal", "clamp": False}),
        ("fms-key", {"floor": 1e-5, "floor_on": "scale", "fp8_max": 200, "clamp": False}),
        ("torchao-ceil", {"floor": "none", "power_of_two": "ceil", "zero_scale": "least-normal"}),
    ],
)
def test_a_named_recipe_is_a_set_of_keys(recipe, keys):
    sizes = np.exp2(np.arange(-133, 127, dtype=F32))[:, None]
    x = (np.random.default_rng(1).uniform(-1, 1, (len(sizes), 128)) * sizes).astype(BF16)
    x[0], x[1, 0], x[2, 0] = 0, np.nan, np.inf
    keys = {"nan_amax": "spreads", "nan_code": "nan", **keys}
    keys["scale_precision"] = "input" if recipe == "fms-key" else "f32"
    named = fp8check.reference(kernel="quant-group", arch="cpu", x=x, recipe=recipe)
    stated = fp8check.reference(kernel="quant-group", arch="cpu", x=x, **keys)
    assert [one.tobytes() for one in named] == [one.tobytes() for one in stated]


def test_inf_has_a_code_only_once_it_is_declared():
    def verdict(code, byte, **keys):
        x, out = np.zeros((1, 32), BF16), np.zeros((1, 32), E4M3)
        x[0, 0], out[0, 0] = -np.inf, code
        tensors = {"x": x, "out": out, "out_scale": np.full((1, 1), byte, np.uint8)}
        return fp8check.verify(kernel="quant-mx", arch="cpu", **tensors, **keys).verdict

    assert verdict(np.nan, 254) == "pass"
    assert verdict(-448, 254, inf_code="saturated") == "pass"
    for code, byte in [(np.nan, 254), (448, 254)]:
        assert verdict(code, byte, inf_code="saturated") == "fail"
    assert verdict(np.nan, 255, inf_code="saturated", recipe="mx-rceil") == "fail"


@pytest.mark.parametrize(
    "keys",
    [
        {"floor_on": "scale"},
        {"fp8_max": 449},
        {"floor": 1e-60},
        {"floor": 1e-6, "floor_on": "scale", "cast_by": "inverse"},
        {"power_of_two": "none", "out_scale_dtype": "e8m0"},
        {"kernel": "rmsnorm", "floor": 1e-6},
    ],
)
def test_keys_that_make_no_sense_are_refused(keys):
    with pytest.raises(fp8check.Error):
        fp8check.cases(quantize, **{"kernel": "quant-group", **SMALL, **keys})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("quantfp8-group-scale-floor", ["", "recipe=vllm-native"]),
        ("quantfp8-token-scale-floor", ["", "recipe=vllm-native"]),
        ("silu-packed-no-recipe", ["", "recipe=vllm-silu-packed"]),
        ("silu-packed-nan-sign", ["", "recipe=vllm-silu-packed"]),  # its scale's byte is NaN
    ],
)
def test_vllms_own_outputs_pass(shell, name, settings):
    for setting in settings:
        flags = f"--set {setting}" if setting else ""
        result = shell(f"fp8check verify {CAPTURES / name}.safetensors {flags}")
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("length", "verdict"), [(32, "pass"), (128, "pass"), (256, "fail")])
def test_aiters_short_tokens_have_its_group_kernels_floor(length, verdict):
    def tokens(x):
        return quantize(x, 1e-10, "amax", 448, "reciprocal", "reciprocal", group=length)

    assert (
        check(tokens, "quant-token", recipe="aiter-hip", shapes=[(40, length)]).verdict == verdict
    )


@pytest.mark.parametrize(
    ("x_dtype", "nan_code", "verdict"),
    [
        ("bf16", np.nan, "pass"),
        ("bf16", 448, "fail"),
        ("f16", 448, "pass"),
        ("f16", np.nan, "fail"),
    ],
)
def test_sglangs_nan_goes_by_the_type_of_x(x_dtype, nan_code, verdict):
    def groups(x):
        if x.shape[1] == 128:  # its token kernel
            return quantize(x, 0, "amax", 448, "divide", "reciprocal", 448)
        return quantize(x, 1e-10, "amax", 448, "reciprocal", "inverse", nan_code)

    assert check(groups, recipe="sglang-cuda", x_dtype=x_dtype).verdict == verdict


@pytest.mark.parametrize("rounds", ["last", "each"])
@pytest.mark.parametrize(("bits", "verdict"), [(24, "pass"), (18, "fail"), (8, "fail")])
def test_a_norm_must_use_all_of_an_f32_weight(rounds, bits, verdict):
    def norm(x, weight):
        assert weight.dtype == F32
        z = x.astype(F32)
        z = z / np.sqrt((z * z).mean(axis=1, keepdims=True) + F32(1e-6))
        kept = (weight.view(np.uint32) >> (24 - bits) << (24 - bits)).view(F32)
        return ((z.astype(BF16).astype(F32) if rounds == "each" else z) * kept).astype(BF16)

    options = options_for("rmsnorm", {"weight_dtype": "f32", "rounds": rounds})
    assert fp8check.check(norm, **options).verdict == verdict
