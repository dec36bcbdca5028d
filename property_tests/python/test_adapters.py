"""The registry, and what adapters hand to stand-ins that read memory as their libraries do."""

from pathlib import Path

import fp8check
import pytest
from fp8check import _adapters

SHAPE = (4, 144, 384)


def install(name, source=""):
    file = Path("libraries", *name.split("."), "__init__.py")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(source)


@pytest.fixture
def with_libraries(shell, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "libraries", prepend=":")
    return shell


@pytest.mark.parametrize("adapter", _adapters._all().values(), ids=lambda a: f"{a.name}-{a.kernel}")
def test_every_adapter_plans_its_cases_or_says_what_to_install(adapter, shell):
    arch = next(arch for arch in ("sm_90", "gfx950", "sm_100", "cpu") if adapter.runs_on(arch))
    assert fp8check.cases(adapter.name, kernel=adapter.kernel, arch=arch)
    if not adapter.library.is_installed():
        result = shell(f"fp8check --kernel {adapter.kernel} --impl {adapter.name}")
        assert result.returncode == 3 and adapter.library.install in result.stderr


def test_an_installed_library_is_listed_and_pointed_to(with_libraries):
    built_in = "fp8check --kernel blockscale --shape 1x1x1 --backend emulated --arch"
    install("aiter")  # PyPI has an unrelated package of this name
    assert "aiter" not in with_libraries(f"{built_in} gfx950").stderr
    install("aiter.ops", "raise SystemExit('a listing imports nothing')")
    assert "aiter-bpreshuffle" in with_libraries(f"{built_in} gfx950").stderr
    assert "aiter" not in with_libraries(f"{built_in} sm_90").stderr
    rows = [line.split() for line in with_libraries("fp8check list adapters").stdout.splitlines()]
    assert ["blockscale", "aiter-triton", "installed"] in [row[:3] for row in rows]


def test_an_adapter_without_its_gpu_is_not_run(with_libraries):
    pytest.importorskip("torch")
    install("deep_gemm")
    result = with_libraries(
        "env CUDA_VISIBLE_DEVICES= fp8check --kernel blockscale --impl deepgemm"
    )
    assert result.returncode == 3 and "needs a GPU" in result.stderr


@pytest.mark.parametrize(
    ("name", "kernel", "runs", "does_not"),
    [
        ("vllm-cutlass", "blockscale", ["sm_90", "sm_103", "sm_121"], ["sm_89", "gfx1250"]),
        ("torch", "mxfp8", ["sm_100", "sm_103", "sm_121"], ["sm_90"]),
        ("torch", "a8w8", ["sm_121", "gfx1200", "gfx1250"], ["gfx90a", "gfx1100"]),
        ("aiter-bpreshuffle", "a8w8", ["gfx942", "gfx1250"], ["gfx1201"]),
    ],
)
def test_an_adapter_runs_on_gpus_that_have_no_model(name, kernel, runs, does_not):
    adapter = _adapters.find(name, kernel)
    assert [arch for arch in [*runs, *does_not] if adapter.runs_on(arch)] == runs


@pytest.mark.parametrize("name", ["aiter", "aiter-triton"])
def test_only_a_triton_kernel_is_offered_on_another_vendors_gpu(name):
    with pytest.raises(fp8check.Unavailable, match="this one is sm_90") as raised:
        _adapters.find(name, "blockscale").require_gpu(("sm_90", "NVIDIA H100"))
    assert ("--device cuda" in str(raised.value)) == (name == "aiter-triton")


@pytest.fixture
def stand_ins(monkeypatch, provide):
    torch = pytest.importorskip("torch")
    kernels = pytest.importorskip("torch_kernels")

    def as_column_major(scale):
        return scale.as_strided(scale.shape, (1, len(scale)))

    def shuffle_weight(weight, layout):
        assert layout == (16, 16)
        return weight.flip(0)

    def bpreshuffle(a, b, a_scale, b_scale, dtype):
        return kernels.gemm(a, b.flip(0), as_column_major(a_scale), b_scale, dtype)

    def cutlass(a, b, a_scale, b_scale, dtype):
        return kernels.gemm(a, b.T, as_column_major(a_scale), b_scale.T, dtype)

    def scaled_mm(a, b, a_scale, b_scale, out_dtype, out):
        out.copy_(cutlass(a, b, a_scale, b_scale, out_dtype))

    def functional(a, b, a_scale, a_recipe, b_scale, b_recipe, output_dtype):
        assert (a_recipe.name, b_recipe.name) == ("BlockWise1x128", "BlockWise128x128")
        assert b_scale.stride() == (1, 4)
        return cutlass(a, b, a_scale, b_scale, output_dtype)

    def triton(a, b, a_scale, b_scale, block, dtype):
        assert block == [128, 128]
        return kernels.gemm(a, b, a_scale, b_scale, dtype)

    def aiter_triton(a, b, a_scale, b_scale, dtype, y):
        y.copy_(kernels.gemm(a, b, a_scale, b_scale, dtype))

    def preshuffled(a, b, a_scale, b_scale, dtype, y, is_x_scale_tranposed):
        assert not is_x_scale_tranposed and b.shape[1] == 16 * a.shape[1]
        aiter_triton(a, b.reshape(-1, a.shape[1]).flip(0), a_scale, b_scale, dtype, y)

    basic = "aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale"
    entry_points = {
        "aiter:gemm_a8w8_blockscale": kernels.gemm,
        "aiter:gemm_a8w8_blockscale_bpreshuffle": bpreshuffle,
        "aiter.ops.shuffle:shuffle_weight": shuffle_weight,
        f"{basic}:gemm_a8w8_blockscale": aiter_triton,
        f"{basic}:gemm_a8w8_blockscale_preshuffle": preshuffled,
        "vllm._custom_ops:cutlass_scaled_mm": cutlass,
        "vllm.model_executor.layers.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm": triton,
        "sglang.kernels.ops.gemm.fp8_kernel:w8a8_block_fp8_matmul_triton": triton,
        "deep_gemm:fp8_gemm_nt": lambda a, b, out: kernels.gemm_into(a[0], b[0], a[1], b[1], out),
    }
    provide(entry_points)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", functional)


OTHER_LAYOUTS = ("deepgemm-ue8m0", "flashinfer")  # these are tested with their own stand-ins


@pytest.mark.parametrize(
    "name",
    [name for name, of in _adapters._all() if of == "blockscale" and name not in OTHER_LAYOUTS],
)
def test_blockscale_adapters_prepare_their_tensors(name, stand_ins):
    fn = _adapters.find(name, "blockscale").fn
    fp8check.assert_conforms(
        fn, kernel="blockscale", arch="cpu", shapes=[SHAPE], supports={"strided": False}
    )


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"out_dtype": "f16", "accumulate": "fast"}, ""),
        ({"out_rounding": "toward-zero", "partials": "bf16", "splits": "4"}, ""),
        ({"a_block_rows": "128"}, "aiter takes a_block_rows=1, and not 128"),
        ({"out_dtype": "f32"}, "aiter takes out_dtype=bf16|f16, and not f32"),
        ({"b_layout": "preshuffle-16x16"}, "takes b_layout=row-major, and not preshuffle-16x16"),
    ],
)
def test_an_adapter_skips_a_contract_that_its_library_does_not_keep(keys, refusal):
    found = _adapters.find("aiter", "blockscale").refusal("gfx950", keys)
    assert found.endswith(refusal) and bool(found) == bool(refusal)


@pytest.mark.parametrize(
    ("name", "takes"),
    [("vllm", False), ("flashinfer", False), ("torch", True), ("aiter-triton", True)],
)
@pytest.mark.parametrize(("x", "weight"), [("bf16", "f32"), ("bf16", "f16"), ("f16", "bf16")])
def test_a_norm_gets_weights_of_another_type_only_if_it_reads_them(name, takes, x, weight):
    found = _adapters.find(name, "rmsnorm").refusal("sm_90", {"x_dtype": x, "weight_dtype": weight})
    assert found == (
        "" if takes else f"{name} takes only the default weight_dtype, and not {weight}"
    )
