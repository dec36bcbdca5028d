"""What a kernel may refuse, and when too little was judged for a pass."""

import json
from pathlib import Path

import fp8check
import numpy_kernels
import pytest
import unruly_kernels as unruly

SMALL = {"kernel": "blockscale", "arch": "cpu", "level": "quick", "shapes": [(4, 16, 256)]}
COMMAND = "fp8check --kernel blockscale --arch cpu --level quick --shape 4x16x256 --failures ''"
PARTIAL_GROUP = "quant-group-positions-14x13"
TABLE = "a8w8_blockscale_untuned_gemm.csv"
SWEEP = "fp8check sweep --arch cpu --failures '' --impl"

REFUSALS = [
    fp8check.Unsupported("no"),
    AssertionError("no"),
    ValueError("no"),
    NotImplementedError("no"),
    RuntimeError("expected a contiguous tensor"),
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul"),
]
BUGS = [
    NameError("name 'strides' is not defined"),
    TypeError("oops"),
    IndexError("oops"),
    RecursionError("oops"),
    SystemExit(0),
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("Triton Error [HIP]: Code: 719, Messsage: unspecified launch failure"),
]


@pytest.mark.parametrize("error", REFUSALS + BUGS, ids=repr)
def test_only_some_errors_refuse_an_optional_case(error):
    def quantize(x, out, out_scale):
        raise error

    cases = fp8check.cases(quantize, kernel="quant-group", arch="cpu", framework="numpy")
    [case] = next(case for case in cases if case.name == PARTIAL_GROUP).check().cases
    assert case["verdict"] == ("skipped" if error in REFUSALS else "fail")


@pytest.mark.parametrize("error", REFUSALS + BUGS, ids=repr)
def test_only_some_errors_refuse_gaps_and_every_report_counts_them(error):
    def gemm(a, b, a_scale, b_scale, out):
        if not all(x.flags.c_contiguous for x in (a, b, out)):
            raise error
        numpy_kernels.gemm_into(a, b, a_scale, b_scale, out)

    report = fp8check.check(gemm, **SMALL)
    assert report.passed == (error in REFUSALS)
    if report.passed:
        count = len(report.cases)
        assert json.loads(report.to_json())["refused"] == {"strided": count}
        for text in (str(report), report.to_junit(), report.to_html(), report.to_markdown()):
            assert f"gaps between rows in {count} cases" in text and str(error) in text
        assert fp8check.check(gemm, supports={"strided": True}, **SMALL).verdict == "fail"


@pytest.mark.parametrize("how", ["crashes", "hangs"])
def test_a_crash_or_a_hang_fails_an_optional_case(shell, how):
    result = shell(
        f"fp8check --kernel quant-group --arch cpu --case {PARTIAL_GROUP} --timeout 1 "
        f"--impl unruly_kernels:quantize_{how}_on_partial_group"
    )
    assert result.returncode == 1, result.stdout


def test_a_probe_that_is_always_refused_is_no_pass_until_it_is_waived(shell):
    report = fp8check.check(unruly.takes_no_nan, **SMALL)
    assert report.verdict == "not-run" and '{"specials": False}' in str(report)
    report = fp8check.check(unruly.takes_no_nan, supports={"specials": False}, **SMALL)
    assert report.passed and "waived and not run: specials" in str(report)
    assert not any("specials" in case["name"] for case in report.cases)
    with pytest.raises(fp8check.Error, match="specials"):
        fp8check.check(unruly.takes_no_nan, supports={"specails": False}, **SMALL)

    command = f"{COMMAND} --impl unruly_kernels:takes_no_nan"
    assert shell(command).returncode == 3
    assert shell(f"{command} --supports specials=false").returncode == 0
    chosen = "--case blockscale-specials-4x16x256 --case blockscale-positions-4x16x256"
    assert shell(f"{command} {chosen}").returncode == 0


def test_a_probe_that_is_refused_at_one_shape_alone_is_counted():
    options = {**SMALL, "shapes": [(4, 16, 256), (4, 32, 256)]}
    report = fp8check.check(unruly.takes_wide_weights, **options)
    assert report.passed and "realistic in 1 case" in report.to_text(verbose=True)
    assert "skipped cases: it needs N >= 32" in str(report)


def test_under_pytest_a_probe_that_is_always_refused_fails_its_tests():
    cases = fp8check.cases(unruly.takes_no_nan, **SMALL)
    with pytest.raises(AssertionError, match="refused every case of specials"):
        next(case for case in cases if "specials" in case.name).assert_conforms()


def test_a_run_in_which_no_case_passed_is_no_pass(shell):
    Path("known.txt").write_text("*\n")
    command = f"{COMMAND} --impl unruly_kernels:zeros --known-failures known.txt"
    result = shell(command)
    assert result.returncode == 3 and "No case passed" in result.stdout
    assert shell(f"{command} --case blockscale-positions-4x16x256").returncode == 0


def test_a_row_whose_realistic_probe_is_refused_is_skipped(shell):
    Path(TABLE).write_text("M,N,K\n16,32,256\n")
    result = shell(f"{SWEEP} unruly_kernels:takes_powers_of_two {TABLE} --json -")
    report = json.loads(result.stdout)
    assert result.returncode == 3 and report["cases"][0]["verdict"] == "skipped"
    assert report["refused"]["realistic"] == 1


def test_refused_probes_are_judged_by_merge_and_not_by_a_shard(shell):
    Path(TABLE).write_text("M,N,K\n16,32,256\n32,32,256\n")
    for waiver, status in (("", 3), ("--supports specials=false", 0)):
        for i in (1, 2):
            shard = f"--shard {i}/2 --json {i}.json {waiver}"
            assert shell(f"{SWEEP} unruly_kernels:takes_no_nan {TABLE} {shard}").returncode == 0
        assert shell("fp8check merge 1.json 2.json").returncode == status


def test_a_table_for_this_gpu_needs_a_judged_row(shell):
    narrow, foreign = f"narrow_{TABLE}", "a8w8_blockscale_tuned_gemm.csv"
    Path(TABLE).write_text("M,N,K\n4,32,256\n")
    Path(narrow).write_text("M,N,K\n4,16,256\n")
    Path(foreign).write_text("gfx,cu_num,M,N,K\ngfx942,304,4,32,256\n")
    sweep = f"{SWEEP} unruly_kernels:takes_wide_weights {TABLE}"
    result = shell(f"{sweep} {narrow}")
    assert result.returncode == 3 and f"{narrow}: no row of this table" in result.stdout
    assert shell(f"{sweep} {foreign}").returncode == 0


def test_a_kernel_meets_every_probe_though_its_first_row_is_refused(shell):
    Path(TABLE).write_text("M,N,K\n32,16,256\n16,16,256\n")
    assert shell(f"{SWEEP} unruly_kernels:hides_nan {TABLE}").returncode == 1

    Path("known.txt").write_text("*-16x16x256 fault=crash\n")
    known = f"{SWEEP} unruly_kernels:hides_nan_or_crashes {TABLE} --known-failures known.txt"
    result = shell(known)
    assert result.returncode == 1 and "2 cases: 2 failed" in result.stdout
    assert "Known to fail: 1 of 2 cases" in result.stdout

    # No shard holds both rows.
    for i in (1, 2):
        shell(f"{SWEEP} unruly_kernels:hides_nan {TABLE} --shard {i}/2 --json {i}.json")
    result = shell("fp8check merge 1.json 2.json")
    assert result.returncode == 3 and "met only the probes" in result.stdout


@pytest.mark.parametrize("option", ["checkpoint", "profile"])
def test_an_empty_path_is_refused(option):
    with pytest.raises(fp8check.Error, match="empty"):
        fp8check.check(numpy_kernels.gemm, **{option: ""}, **SMALL)
