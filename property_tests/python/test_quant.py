"""Conversions against ml_dtypes, and MX quantization against torchao."""

import sys
import types

import fp8check
import ml_dtypes
import numpy as np
import pytest

FP8 = [getattr(ml_dtypes, f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")]
HALF = [ml_dtypes.bfloat16, np.float16]
MODES = ["floor", "ceil", "even", "rceil"]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")


def assert_converts(x, to, saturate=False):
    """NaN's payload is free, and every other bit must agree."""
    got = fp8check.reference(kernel="convert", arch="cpu", x=x, out_dtype=to, saturate=saturate)
    values = x.astype(np.float32, copy=False)
    largest = np.float32(ml_dtypes.finfo(to).max)
    expected = (np.clip(values, -largest, largest) if saturate else values).astype(to)
    bits = f"u{expected.itemsize}"
    differ = got.view(bits) != expected.view(bits)
    assert np.isnan(got[differ]).all() and np.isnan(expected[differ]).all()


def every_code(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("to", FP8 + HALF)
@pytest.mark.parametrize("source", HALF)
def test_every_16_bit_input_converts_as_in_ml_dtypes(source, to, saturate):
    assert_converts(every_code(source), to, saturate)


@pytest.mark.parametrize("source", [*FP8, *HALF, ml_dtypes.float8_e8m0fnu])
def test_every_code_widens_as_in_ml_dtypes(source):
    assert_converts(every_code(source), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("to", FP8)
def test_every_f32_converts_as_in_ml_dtypes(to):
    part = np.arange(2**22, dtype=np.uint32)
    for first in range(0, 2**32, len(part)):
        assert_converts((part + np.uint32(first)).view(np.float32), to)


@pytest.fixture
def torch():
    pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    return pytest.importorskip("torch")


def torchao_mx(x, dtype, mode):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    scale, codes = to_mx(x, dtype, 32, ScaleCalculationMode[mode.upper()])
    return codes, scale


@pytest.mark.parametrize("out", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("mode", MODES)
def test_the_reference_has_torchaos_bits_for_every_bf16_amax(torch, mode, out):
    amax = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)[:, None]
    shares = torch.rand(len(amax), 32, generator=torch.Generator().manual_seed(1)) ** 4
    x = torch.cat([amax, (amax.nan_to_num() * shares[:, 1:]).bfloat16()], dim=1)
    dtype = getattr(torch, out)
    got = fp8check.reference(
        kernel="quant-mx", arch="cpu", x=x, recipe=f"torchao-{mode}", out_dtype=dtype
    )
    for ours, theirs in zip(got, torchao_mx(x, dtype, mode), strict=True):
        differ = ours.view(torch.uint8) != theirs.view(torch.uint8)
        assert ours.float()[differ].isnan().all() and theirs.float()[differ].isnan().all()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"x_dtype": "f32", "out_scale_layout": "swizzle-128x4"},
        {"x_dtype": "f32", "out_dtype": "e5m2"},
    ],
    ids=["bf16", "f32-swizzled", "f32-e5m2"],
)
@pytest.mark.parametrize("mode", MODES)
def test_torchao_passes_its_recipe(torch, mode, keys):
    adapter = fp8check._adapters.find("torchao", "quant-mx")
    options = {"arch": "cpu", "level": "quick", "supports": {"strided": False}}
    fp8check.assert_conforms(
        adapter.fn, kernel="quant-mx", recipe=f"torchao-{mode}", **options, **keys
    )


@pytest.mark.parametrize("mode", MODES)
def test_torchao_is_told_from_every_other_recipe(torch, mode):
    def quantize(x):
        return torchao_mx(x.contiguous(), torch.float8_e4m3fn, mode)

    report = fp8check.check(
        quantize, kernel="quant-mx", arch="cpu", level="quick", framework="torch", x_dtype="f32"
    )
    assert report.passed
    assert f"Recipes that fit every passing case: torchao-{mode}.\n" in str(report)


def test_a_static_quantizer_may_return_its_scale():
    def quantize(x, scale):
        return np.clip(x.astype(np.float32) * (1 / scale), -448, 448).astype(FP8[0]), scale

    fp8check.assert_conforms(
        quantize,
        kernel="quant-tensor",
        arch="cpu",
        shapes=[(9, 128)],
        framework="numpy",
        static=True,
        recipe="vllm-cuda",
        supports={"nan": False},
    )


@pytest.fixture
def stand_ins(monkeypatch):
    """The entry points that need a compiled library, returning scales as the real ones do."""
    torch = pytest.importorskip("torch")

    def quantize(kind, x, **keys):
        return fp8check.reference(kernel=f"quant-{kind}", arch="cpu", x=x, **keys)

    def groups(x, group, recipe, column_major):
        codes, scale = quantize("group", x, group=group, recipe=recipe)
        return codes, scale.T.contiguous().T if column_major else scale

    def tensor(x, scale, recipe):
        result = quantize("tensor", x, scale=scale, recipe=recipe)
        return result if scale is None else (result, scale)

    def vllm_groups(x, group, column_major_scales, tma_aligned_scales, use_ue8m0):
        recipe = ("vllm-cuda" if x.is_contiguous() else "vllm-triton") + "-ue8m0" * use_ue8m0
        return groups(x, group, recipe, column_major_scales)

    def vllm(x, scale=None, use_per_token_if_dynamic=False):
        if use_per_token_if_dynamic:
            return quantize("token", x, recipe="vllm-cuda")
        return tensor(x, scale, "vllm-cuda")

    def aiter_mx(x, quant_dtype, shuffle, scale_type):
        layout = "aiter-shuffle" if shuffle else "row-major"
        codes, scale = quantize("mx", x, recipe="aiter-hip-ue8m0", out_scale_layout=layout)
        return codes, scale.view(torch.uint8)

    modules = {
        "vllm._custom_ops": {"scaled_fp8_quant": vllm},
        "vllm.model_executor.layers.quantization.utils.fp8_utils": {
            "per_token_group_quant_fp8": vllm_groups
        },
        "sglang.kernels.ops.quantization.fp8_kernel": {
            "sglang_per_token_quant_fp8": lambda x: quantize("token", x, recipe="sglang-cuda"),
            "sglang_per_token_group_quant_fp8": lambda x, group, column_major_scales, **_: groups(
                x, group, "sglang-cuda", column_major_scales
            ),
        },
        "aiter.ops.quant": {
            "per_tensor_quant_hip": lambda x, scale, dtype: tensor(x, scale, "aiter-hip"),
            "per_token_quant_hip": lambda x, quant_dtype: quantize("token", x, recipe="aiter-hip"),
            "per_group_quant_hip": lambda x, quant_dtype, group_size: groups(
                x, group_size, "aiter-hip", False
            ),
            "per_1x32_mx_quant_hip": aiter_mx,
        },
    }
    for name, functions in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**functions))


@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [
        ("vllm-cuda", "tensor", {}),
        ("vllm-cuda", "tensor", {"static": True}),
        ("vllm-cuda", "token", {}),
        ("vllm-cuda", "group", {"recipe": "vllm-cuda-ue8m0", "out_scale_layout": "tma-aligned"}),
        ("vllm-triton", "group", {"out_scale_layout": "transposed", "shapes": [(1, 1024)]}),
        ("sglang-cuda", "token", {}),
        ("sglang-cuda", "group", {"group": 64, "out_scale_layout": "transposed"}),
        ("aiter", "tensor", {}),
        ("aiter", "token", {}),
        ("aiter", "group", {"group": 32}),
        ("aiter", "mx", {"out_scale_layout": "aiter-shuffle"}),
    ],
)
def test_adapters_hand_over_and_collect_their_tensors(stand_ins, name, kind, keys):
    adapter = fp8check._adapters.find(name, f"quant-{kind}")
    options = {**adapter.default_keys(), "shapes": [(33, 256)], **keys}
    fp8check.assert_conforms(
        adapter.fn,
        kernel=adapter.kernel,
        arch="cpu",
        level="quick",
        framework="torch",
        supports={"strided": False},
        **options,
    )
