"""The real FMS and torch, on the CPU, against the reference."""

import fp8check
import pytest
from in_process import check

torch = pytest.importorskip("torch")

PRODUCTS = [(5, 40, 288), (1, 64, 256)]


@pytest.fixture
def fms():
    pytest.importorskip("torchao")
    return pytest.importorskip("fms_mo.aiu_addons.fp8.fp8_linear")


def codes(values):
    return torch.tensor(values).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("kernel", ["rmsnorm", "silu-mul"])
@pytest.mark.parametrize("x_dtype", ["bf16", "f16", "f32"])
def test_torch_keeps_the_contract(kernel, x_dtype):
    report = check("torch", kernel, [(35, 1003), (1, 4096)], x_dtype=x_dtype)
    assert report.passed, report


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [("bf16", "f32"), ("f16", "bf16")])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_torch_takes_weights_of_another_type(x_dtype, weight_dtype):
    report = check("torch", "rmsnorm", [(9, 256)], x_dtype=x_dtype, weight_dtype=weight_dtype)
    assert report.passed, report


NEED_F32_SCALES = ["realistic", "scale-bits-b", "special-scales", "ties-all", "ties-b"]


@pytest.mark.parametrize(
    ("kernel", "keys"),
    [
        ("bmm", {}),
        ("bmm", {"dequantize": "f16"}),
        ("bmm", {"dequantize": "none", "out_dtype": "f32"}),
        ("linear", {}),
        ("linear", {"x_dtype": "f16", "dequantize": "f16", "bias": True}),
        ("linear", {"quant": "tensor", "b_scale_per": "tensor", "bias": True}),
        ("linear", {"quant": "static", "b_scale_per": "tensor"}),
        ("linear", {"quant": "none", "waived": NEED_F32_SCALES}),
    ],
)
def test_fms_keeps_the_contract(fms, kernel, keys):
    report = check("fms", kernel, PRODUCTS, **keys)
    assert report.passed, report


def test_fms_dequantizes_first_and_flattens_the_batch(fms):
    bmm = torch.ops.spyre.scaled_bmm
    a, b = codes([[[1.125, 1]]]), codes([[[1, -1.125]]])
    scales = {"a_scale": torch.tensor([1 + 2**-8]), "b_scale": torch.ones(1)}
    out = bmm(a, b.mT, *scales.values(), torch.bfloat16)
    assert out.item() == 2**-7
    case = {"kernel": "bmm", "arch": "cpu", "a": a, "b": b, "out": out, **scales}
    assert fp8check.verify(**case, dequantize="bf16").passed

    left, right = (torch.ones(2, 3, *shape).to(a.dtype) for shape in [(1, 2), (2, 1)])
    assert bmm(left, right, *scales.values(), torch.bfloat16).shape == (6, 1, 1)


@pytest.mark.parametrize(
    ("given", "returned"),
    [([1, 0.8203125], [1, 0.85546875]), ([392, 1.3671875], [392, 1.625 * 0.875])],
    ids=["rounds the scale", "multiplies by its reciprocal"],
)
def test_how_fms_quantizes(fms, given, returned):
    config = {
        "weights": {"symmetric": True, "dynamic": False, "strategy": "tensor"},
        "input_activations": {"dynamic": True, "strategy": "tensor"},
    }
    layer = fms.FP8Linear(2, 2, False, config)
    layer.weight.data = codes([[1.0, 0], [0, 1]])
    x = torch.tensor([given], dtype=torch.bfloat16)
    assert layer(x).tolist() == [returned]
    case = {"kernel": "linear", "arch": "cpu", "dequantize": "bf16", "x": x, "out": layer(x)}
    case |= {"b": layer.weight.data, "b_scale": torch.ones(1)}
    assert fp8check.verify(**case).passed
    assert not fp8check.verify(**case, recipe="vllm-cuda").passed
