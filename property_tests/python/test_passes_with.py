"""A failure names the keys with which the kernel then passes, and only those."""

import json

import fp8check
import ml_dtypes
import numpy as np
import numpy_kernels as kernels
import pytest

OPTIONS = {"kernel": "blockscale", "arch": "cpu", "level": "quick", "shapes": [(24, 64, 512)]}
TRUNCATES = {"out_rounding": "toward-zero"}


def passes_with(report):
    assert report.verdict == "fail"
    found = json.loads(report.to_json())["passes_with"]
    assert ("passes with --set" in str(report)) == (found is not None)
    return found


def test_a_freedom_is_named_with_its_cost():
    report = fp8check.check(kernels.truncates_output, **OPTIONS)
    found = passes_with(report)
    again = fp8check.check(kernels.truncates_output, **OPTIONS, **TRUNCATES)
    assert again.passed
    assert (found["keys"], found["whole"], found["cases"]) == (TRUNCATES, True, len(again.cases))
    # Errors are uniform over one ULP from zero, and not over one ULP around it.
    assert found["cost"]["error"] / found["cost"]["reference_error"] == pytest.approx(2, rel=0.15)
    assert 2**-10 < found["cost"]["reference_error"] < 2**-9
    for text in (str(report), report.to_junit(), report.to_html(), report.to_markdown()):
        assert "--set out_rounding=toward-zero" in text


def test_narrow_partials_are_named():
    assert passes_with(fp8check.check(kernels.sums_in_bf16, **OPTIONS))["keys"] == {
        "partials": "bf16"
    }


def test_two_freedoms_are_named_together():
    def kernel(a, b, a_scale, b_scale, bias, out):
        kernels.truncates_output(a, b, a_scale, b_scale, out)
        with np.errstate(all="ignore"):
            total = out.astype(np.float32) + bias.astype(np.float32)
        out.view(np.uint16)[...] = total.view(np.uint32) >> 16

    found = passes_with(fp8check.check(kernel, **OPTIONS, bias=True))
    assert found["keys"] == {**TRUNCATES, "bias_add": "after-round"}


@pytest.mark.parametrize("kernel", [kernels.drops_last_product, kernels.flushes_subnormals])
def test_no_key_excuses_a_fault(kernel):
    assert passes_with(fp8check.check(kernel, **OPTIONS)) is None


def test_a_key_that_explains_every_failure_must_suit_the_other_cases_too():
    def kernel(a, b, a_scale, b_scale, out):
        (kernels.truncates_output if len(a) > 8 else kernels.gemm_into)(a, b, a_scale, b_scale, out)

    options = {**OPTIONS, "shapes": [(24, 64, 128), (8, 64, 128)]}
    assert not fp8check.check(kernel, **options, **TRUNCATES).passed
    found = passes_with(fp8check.check(kernel, **options))
    assert found is None or fp8check.check(kernel, **options, **found["keys"]).passed


def test_a_single_case_is_run_again_alone():
    cases = fp8check.cases(kernels.truncates_output, **OPTIONS)
    report = next(case for case in cases if "ties-a" in case.name).check()
    found = passes_with(report)
    assert (found["keys"], found["whole"], found["cases"]) == (TRUNCATES, False, 3)
    assert "realistic" in found["cost"]["name"]
    assert "not the whole check" in str(report)


@pytest.mark.parametrize("shape", [(6, 40, 256), (700, 300, 1024)])
def test_a_dump_is_judged_again(shape):
    (m, n, k), random = shape, np.random.default_rng(1)
    a, b = (
        random.standard_normal((x, k), np.float32).astype(ml_dtypes.float8_e4m3fn) for x in (m, n)
    )
    scales = (random.random((x, k // 128), np.float32) for x in (m, -(-n // 128)))
    dump = dict(zip(("a", "b", "a_scale", "b_scale"), (a, b, *scales), strict=True))
    dump["out"] = np.zeros((m, n), ml_dtypes.bfloat16)
    kernels.truncates_output(**dump)
    assert (
        passes_with(fp8check.verify(kernel="blockscale", arch="cpu", **dump))["keys"] == TRUNCATES
    )
    dump["out"][-1, -1] += 64
    assert passes_with(fp8check.verify(kernel="blockscale", arch="cpu", **dump)) is None
