"""Following a function's paths after the plan, stopping early, and listing the plan."""

import json

import fp8check
import numpy_kernels as kernels

LIMITS = {"M": range(1, 257), "N": range(8, 9), "K": range(256, 257), "strided": False}
THIN = {"kernel": "blockscale", "arch": "cpu", "level": "quick", "supports": LIMITS}


def drops_a_row_on_a_rare_path(a, b, a_scale, b_scale, out, tuning):
    tuning["picked"] = "small" if len(a) <= 150 else "rare" if len(a) <= 154 else "large"
    kernels.gemm_into(a, b, a_scale, b_scale, out)
    if tuning["picked"] == "rare":
        out[-1] = 0


def test_a_path_that_the_plan_misses_is_found_and_its_failure_repeats(shell):
    planned = [case.name for case in fp8check.cases(drops_a_row_on_a_rare_path, **THIN)]
    report = fp8check.check(drops_a_row_on_a_rare_path, **THIN)
    assert [case["name"] for case in report.cases[: len(planned)]] == planned
    assert all(case["verdict"] != "fail" for case in report.cases[: len(planned)])
    assert "only on the path rare" in str(report)

    failed = [case for case in report.cases if case["verdict"] == "fail"][-1]
    (again,) = json.loads(shell(f"{failed['repeat']} --json -").stdout)["cases"]
    assert (again["name"], again["worst"]) == (failed["name"], failed["worst"])


def test_fail_fast_stops_at_the_first_failure():
    report = fp8check.check(kernels.truncates_output, fail_fast=True, **THIN)
    verdicts = [case["verdict"] for case in report.cases]
    assert verdicts[-2:] == ["fail", "not-run"] and verdicts.count("fail") == 1
    assert report.verdict == "fail" and "stopped" in str(report)


def test_listing_an_adapters_plan_needs_neither_its_library_nor_a_gpu(shell):
    options = "--kernel blockscale --arch h100 --level quick --impl deepgemm"
    listed = json.loads(shell(f"fp8check {options} --list --json -").stdout)["cases"]
    planned = fp8check.cases("deepgemm", kernel="blockscale", arch="h100", level="quick")
    assert [case["name"] for case in listed] == [case.name for case in planned]
