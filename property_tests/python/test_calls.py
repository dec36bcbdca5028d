"""Every call of a kernel is judged, whatever it does to its process."""

import json
import sys
import types
import unittest
from pathlib import Path

import fp8check
import numpy as np
import numpy_kernels
import pytest
import unruly_kernels as unruly

SMALL = {"kernel": "blockscale", "arch": "cpu", "level": "quick", "shapes": [(4, 16, 256)]}
COMMAND = "fp8check --kernel blockscale --arch cpu --level quick --shape 4x16x256"


def wrong_in_call(number):
    calls = []

    def gemm(a, b, a_scale, b_scale, out):
        calls.append(None)
        numpy_kernels.gemm_into(a, b, a_scale, b_scale, out)
        if len(calls) == number:
            out.view(np.uint16)[0] = 0x7F00

    return gemm, calls


@pytest.mark.parametrize("probe", ["positions", "realistic"])
def test_a_kernel_that_is_wrong_in_any_one_call_fails(probe):
    def check(gemm):
        return next(x for x in fp8check.cases(gemm, **SMALL) if probe in x.name).check()

    right, calls = wrong_in_call(0)
    assert check(right).passed and len(calls) >= (32 if probe == "realistic" else 3)
    for number in range(1, len(calls) + 1):
        assert check(wrong_in_call(number)[0]).verdict == "fail", number
    assert "autotuner" in str(check(wrong_in_call(1)[0]))


def test_a_first_call_is_judged_though_a_skipped_test_made_it():
    wrong_once, _ = wrong_in_call(1)

    def gemm(a, b, a_scale, b_scale, out):
        if len(a) == 1:
            raise fp8check.Unsupported("it needs two rows")
        wrong_once(a, b, a_scale, b_scale, out)

    options = {**SMALL, "shapes": [(1, 16, 256), (2, 16, 256)]}
    refused, taken = (x for x in fp8check.cases(gemm, **options) if "realistic" in x.name)
    with pytest.raises(unittest.SkipTest):
        refused.assert_conforms()
    assert taken.check().verdict == "fail"


def test_every_kernel_of_a_sweep_is_tried_for_races(shell):
    table = Path("a8w8_blockscale_tuned_gemm.csv")
    rows = ["4,16,256,steady", "1,512,256,racy", "3,16,256,racy", "6,16,256,steady"]
    table.write_text("\n".join(["M,N,K,kernelName", *rows]))
    for level in ("quick", "standard"):
        result = shell(
            f"fp8check sweep {table} --arch cpu --level {level} --failures '' --json - "
            "--impl unruly_kernels:races_in_one_kernel"
        )
        cases = json.loads(result.stdout)["cases"]
        assert [case["verdict"] for case in cases] == ["pass", "skipped", "fail", "pass"]
        assert cases[2]["confirmed"] == ["flaky-tile"]


def test_a_kernel_with_no_state_is_never_confirmed_as_flaky():
    def ignores_its_inputs(a, b, a_scale, b_scale, out):
        out[...] = np.arange(out.size).reshape(out.shape).astype(out.dtype)

    cases = fp8check.check(ignores_its_inputs, **SMALL).cases
    assert all(x["verdict"] == "fail" and "flaky-tile" not in x["confirmed"] for x in cases)


RECIPE = """
import fp8check, pytest, unruly_kernels

@pytest.mark.parametrize("case", [x for x in fp8check.cases(
    {}, kernel="blockscale", arch="cpu", shapes=[(1, 16, 256), (2, 16, 256)]
) if "realistic" in x.name])
def test_gemm(case):
    case.assert_conforms()
"""


def test_exit_in_the_pytest_recipe_costs_one_test(shell):
    Path("test_gemm.py").write_text(RECIPE.format('"unruly_kernels:exits_on_one_row"'))
    result = shell("python -m pytest -q test_gemm.py")
    assert result.returncode == 1 and "1 failed, 1 passed" in result.stdout


def test_exit_in_this_process_never_gives_status_zero(shell):
    Path("test_gemm.py").write_text(RECIPE.format("unruly_kernels.exits_on_one_row"))
    result = shell("python -m pytest -qs test_gemm.py")
    assert result.returncode == 1 and "ended the process" in result.stderr


def test_a_forked_child_that_returns_changes_nothing(shell):
    result = shell(f"{COMMAND} --case blockscale-positions-4x16x256 --impl unruly_kernels:forks")
    assert result.returncode == 0, result.stdout


def test_a_limit_on_the_size_of_files_does_not_stop_the_worker(shell):
    result = shell(f"bash -c 'ulimit -f 1; {COMMAND} --impl numpy_kernels:gemm'")
    assert result.returncode == 0, result.stderr


def names_torchs_methods(a, b, a_scale, b_scale, out):
    out[...] = np.double(np.half(0))


@pytest.mark.parametrize("fn", [numpy_kernels.gemm, unruly.zeros, names_torchs_methods])
def test_importing_torch_does_not_change_the_framework(fn, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", sys.modules.get("torch", types.ModuleType("torch")))
    assert "numpy" in json.loads(fp8check.check(fn, **SMALL).to_json())["versions"]


def test_torch_code_gets_tensors_however_it_is_wrapped():
    torch = pytest.importorskip("torch")
    import functools

    import torch_kernels

    def wrapper(a, b, a_scale, b_scale, out_dtype):
        assert np.prod(a.shape) > 0
        return torch_kernels.gemm(a, b, a_scale, b_scale, out_dtype)

    def methods_alone(a, b, a_scale, b_scale, out):
        out.zero_()

    class Layer(torch.nn.Module):
        def forward(self, a, b, a_scale, b_scale, out):
            pass

    class Holder:
        def __call__(self, a, b, a_scale, b_scale, out_dtype):
            return self.inner(a, b, a_scale, b_scale, out_dtype)

    holder = Holder()
    holder.inner = wrapper

    class Kernels:
        gemm = staticmethod(wrapper)

    table = {"fp8": wrapper}

    def by_class(a, b, a_scale, b_scale, out_dtype):
        return np.prod(a.shape) and Kernels.gemm(a, b, a_scale, b_scale, out_dtype)

    def by_table(a, b, a_scale, b_scale, out_dtype):
        return np.prod(a.shape) and table["fp8"](a, b, a_scale, b_scale, out_dtype)

    for fn in (
        wrapper,
        methods_alone,
        by_class,
        by_table,
        functools.partial(wrapper),
        Layer(),
        holder,
    ):
        report = fp8check.cases(fn, **SMALL)[0].check()
        assert "torch" in json.loads(report.to_json())["versions"], fn
