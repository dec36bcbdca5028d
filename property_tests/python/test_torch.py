"""Real torch, on the CPU and on a GPU if there is one."""

import fp8check
import numpy_kernels
import pytest

torch = pytest.importorskip("torch")
kernels = pytest.importorskip("torch_kernels")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def quick(device):
    arch = "cpu" if device == "cpu" else None
    return {"kernel": "blockscale", "arch": arch, "level": "quick", "device": device}


@pytest.fixture
def inputs(device):
    generator = torch.Generator().manual_seed(1)
    tensors = {
        "a": torch.randn(6, 256, generator=generator).to(torch.float8_e4m3fn),
        "b": torch.randn(40, 256, generator=generator).to(torch.float8_e4m3fn),
        "a_scale": torch.rand(6, 2, generator=generator),
        "b_scale": torch.rand(1, 2, generator=generator),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@pytest.mark.parametrize("fn", [kernels.gemm, kernels.gemm_into])
def test_right_kernel_passes(fn, quick, device):
    report = fp8check.assert_conforms(fn, supports={"strided": True}, **quick)
    assert {case["ran_on"] for case in report.cases} == {
        "external" if device == "cpu" else "device"
    }


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (kernels.dequantizes_to_bf16, "elements wrong"),
        (kernels.reads_scales_transposed, "elements wrong"),
        (kernels.writes_past_end, "wrote past the end of 'out'"),
        (kernels.skips_last_row, "16 elements were never written"),
        (kernels.changes_its_scales, "changed row 0 of its input 'b_scale'"),
    ],
)
def test_wrong_kernel_fails(fn, message, quick):
    with pytest.raises(AssertionError, match=message):
        fp8check.assert_conforms(fn, shapes=[(3, 16, 300)], **quick)


def test_writing_into_a_gap_fails(quick):
    def overruns_rows(a, b, a_scale, b_scale, out):
        if out.stride(0) > out.shape[1]:
            out.as_strided((1, out.shape[1] + 1), out.stride()).zero_()
        kernels.gemm_into(a, b, a_scale, b_scale, out)

    report = fp8check.check(overruns_rows, shapes=[(3, 16, 300)], **quick)
    assert "wrote into the gap after row 0 of 'out'" in str(report)


def test_the_wrong_framework_is_named():
    options = {"kernel": "blockscale", "arch": "cpu", "shapes": ["1x1x1"]}
    assert fp8check.check(numpy_kernels.gemm, **options).passed
    report = fp8check.check(numpy_kernels.gemm, framework="torch", **options)
    assert not report.passed
    assert "It got its inputs with framework=torch and device=cpu" in str(report)


def test_verify_takes_strided_tensors_that_need_gradients(inputs):
    out = kernels.gemm(**inputs, out_dtype=torch.bfloat16).T.contiguous().T
    strided = {name: tensor.T.contiguous().T for name, tensor in inputs.items()}
    strided["a_scale"].requires_grad_()
    assert fp8check.verify(kernel="blockscale", arch="h100", out=out, **strided).passed
    out[5, 39] *= 1.1
    report = fp8check.verify(kernel="blockscale", arch="h100", out=out, **strided)
    assert report.cases[0]["worst"][0]["index"] == [5, 39]


def test_reference_answers_in_kind(inputs, device):
    out = fp8check.reference(kernel="blockscale", arch="cpu", out_dtype=torch.float32, **inputs)
    assert out.device.type == device
    torch.testing.assert_close(out, kernels.gemm(**inputs, out_dtype=torch.float32))


def test_watch_in_a_module(inputs, shell):
    class Layer(torch.nn.Module):
        def forward(self, x, x_scale):
            flat = kernels.gemm(x[0], inputs["b"], x_scale, inputs["b_scale"], torch.float16)
            return flat[None]

    layer = Layer()
    layer.forward = fp8check.watch(
        layer.forward,
        kernel="blockscale",
        arch="sm_90",
        inputs=lambda x, x_scale: {**inputs, "a": x[0], "a_scale": x_scale},
        path="nan.safetensors",
    )
    layer(inputs["a"][None], inputs["a_scale"])
    with pytest.warns(RuntimeWarning, match="call 2 of"):
        layer(inputs["a"][None], inputs["a_scale"] * 1e6)
    assert "overflows f16" in shell("fp8check verify nan.safetensors").stdout
