"""The profiler, Triton's autotuner and graphs, on a real GPU."""

import json
from pathlib import Path

import fp8check
import pytest

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)
kernels = pytest.importorskip("torch_kernels")
tuned = pytest.importorskip("triton_kernels")

OPTIONS = {"kernel": "blockscale", "level": "quick", "supports": {"strided": False}}


def check(fn, shapes=((20, 64, 512),)):
    return fp8check.check(fn, shapes=shapes, **OPTIONS)


def paths_of(report):
    return {tuple(path["name"] for path in case["paths"]) for case in report.cases}


def warnings_of(report):
    return json.loads(report.to_json())["warnings"]


@pytest.mark.parametrize("fn", [tuned.right, "triton_kernels:right", tuned.right_split])
def test_each_config_that_compiles_is_a_path_at_any_shape(fn):
    report = check(fn, [(20, 64, 512), (3, 130, 384)])
    assert report.passed and not warnings_of(report)
    (names,) = paths_of(report)
    assert [name.split(" SPLIT")[0] for name in names] == [
        "product(BM=16 BK=128",
        "product(BM=64 BK=64",
    ]
    assert not tuned.right.tuner.cache and not tuned.right_split.tuner.cache


def test_a_wrong_config_and_a_missing_reset_fail():
    assert "only in config BM=64 BK=256 of product" in str(check(tuned.bad_config))
    report = check(tuned.no_reset)
    assert report.verdict == "fail" and "only in config" not in str(report)


FAULTS = """
import fp8check, torch, triton_kernels

def gemm(a, b, a_scale, b_scale, out):
    triton_kernels.right(a, b, a_scale, b_scale, out)
    if len(a) == 3:
        a_scale[torch.full((1,), 99, device=a.device)] = 0

def main():
    options = {"kernel": "blockscale", "level": "quick", "supports": {"strided": False}}
    for case in fp8check.cases(gemm, shapes=["3x64x128", "4x64x128"], **options):
        if "realistic" in case.name:
            (result,) = case.check().cases
            print(result["verdict"], result["paths"][0]["name"].partition("(")[0])
"""


def test_a_call_that_faults_has_its_path_and_later_cases_go_on(shell):
    Path("faults.py").write_text(FAULTS)
    result = shell("python -c 'import faults; faults.main()'")
    assert result.stdout.splitlines()[-2:] == ["fail product", "pass product"], result.stderr


def test_a_librarys_kernels_are_in_the_path_and_torchs_helpers_are_not():
    report = check(kernels.gemm, [(1, 64, 128), (512, 512, 128)])
    names = {name for (name,) in paths_of(report)}
    assert report.passed and not warnings_of(report)
    assert len(names) == 2 and not any("elementwise" in name for name in names)


def test_a_profiler_of_the_users_goes_on_working():
    def profiles_itself(a, b, a_scale, b_scale, out):
        with torch.profiler.profile() as own:
            kernels.gemm_into(a, b, a_scale, b_scale, out)
        assert own.events()

    assert check(profiles_itself, [(2, 16, 128)]).passed
    with torch.profiler.profile() as outer:
        assert check(kernels.gemm, [(2, 16, 128)]).passed
    assert any(event.device_type == torch.autograd.DeviceType.CUDA for event in outer.events())


def test_a_launch_on_the_default_stream_fails_in_a_graph():
    def ignores_the_stream(a, b, a_scale, b_scale, out):
        with torch.cuda.stream(torch.cuda.default_stream()):
            tuned.right(a, b, a_scale, b_scale, out)

    assert "the replay of a CUDA or HIP graph" in str(check(ignores_the_stream))


def test_a_value_that_is_kept_for_the_capture_fails_in_a_graph():
    kept = {}

    def keeps_its_scale(a, b, a_scale, b_scale, out):
        if not torch.cuda.is_current_stream_capturing():
            kept["scale"] = a_scale.clone()
        kernels.gemm_into(a, b, kept["scale"], b_scale, out)

    assert "the replay of a CUDA or HIP graph" in str(check(keeps_its_scale))


def test_a_cache_of_prepared_weights_passes_in_a_graph():
    kept = {}

    def prepares_weights_once(a, b, a_scale, b_scale, out_dtype):
        key = b.data_ptr(), b.shape, b._version
        if kept.get("key") != key:
            kept.update(key=key, b=b.float())
        return kernels.gemm(a, kept["b"], a_scale, b_scale, out_dtype)

    report = check(prepares_weights_once)
    assert report.passed and not warnings_of(report)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().query(),
    ],
)
def test_a_function_that_cannot_be_captured_passes_and_spoils_nothing(wait):
    def waits(a, b, a_scale, b_scale, out):
        kernels.gemm_into(a, b, a_scale, b_scale, out)
        wait(a_scale)

    report = check(waits, [(1, 64, 128), (512, 512, 128)])
    assert report.passed
    assert ["could not be captured" in warning for warning in warnings_of(report)] == [True]
    assert torch.randn(8, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    test_a_value_that_is_kept_for_the_capture_fails_in_a_graph()


def test_watch_judges_no_call_that_is_being_captured(monkeypatch):
    monkeypatch.setattr("atexit.register", lambda function: None)
    a, b = (torch.randn(n, 128, device="cuda").to(torch.float8_e4m3fn) for n in (4, 16))
    inputs = a, b, torch.rand(4, 1, device="cuda"), torch.rand(1, 1, device="cuda"), torch.bfloat16
    watched = fp8check.watch(kernels.gemm, kernel="blockscale", judge=True)
    kernels.gemm(*inputs)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        watched(*inputs)
    assert not watched.report().cases
    watched(*inputs)
    assert watched.report().passed
