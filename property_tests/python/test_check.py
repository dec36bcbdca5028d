"""fp8check.check on numpy functions."""

import json
import math
import re

import fp8check
import ml_dtypes
import numpy as np
import numpy_kernels as kernels
import pytest

QUICK = {"kernel": "blockscale", "arch": "sm_90", "level": "quick", "framework": "numpy"}
SMALL = {**QUICK, "shapes": [(3, 16, 200)]}
ALIGNED = {"M": 16, "N": 128, "K": 128, "strided": False}


def shape_of(case):
    return tuple(map(int, re.search(r"(\d+)x(\d+)x(\d+)", case.name).groups()))


def kind_of(case):
    return re.split(r"-\d+x", case.name)[0]


@pytest.mark.parametrize(
    ("fn", "contract"),
    [
        (kernels.gemm, {}),
        (kernels.gemm_into, {"arch": "gfx942", "out_dtype": np.float16}),
        (kernels.gemm, {"arch": "cpu", "out_dtype": "f32", "supports": ALIGNED}),
    ],
)
def test_right_kernel_passes(fn, contract):
    report = fp8check.check(fn, **{**QUICK, **contract})
    assert report.passed, report
    parsed = json.loads(report.to_json())
    assert parsed["subject"] == f"numpy_kernels:{fn.__name__}"
    assert len(parsed["cases"]) > 40
    assert {case["verdict"] for case in parsed["cases"]} == {"pass"}


@pytest.mark.parametrize("supports", [None, ALIGNED], ids=["any-shape", "aligned"])
@pytest.mark.parametrize("fn", kernels.WRONG)
def test_wrong_kernel_fails_an_exact_probe(fn, supports):
    reports = (case.check() for case in fp8check.cases(fn, supports=supports, **QUICK))
    failed = next(report for report in reports if report.verdict == "fail")
    assert not failed
    assert failed.cases[0]["method"] == "exact"
    assert failed.cases[0]["wrong"] > 0


def test_probes_stay_within_the_limits_and_keep_every_kind():
    limits = {"M": range(4, 65, 4), "N": 16, "K": range(128, 4097, 32)}
    limited = fp8check.cases(kernels.gemm, supports=limits, **QUICK)
    for m, n, k in map(shape_of, limited):
        assert m in limits["M"] and n % 16 == 0 and k in limits["K"]
    assert any(n % 128 and k % 128 for _, n, k in map(shape_of, limited))
    assert set(map(kind_of, limited)) == set(map(kind_of, fp8check.cases(kernels.gemm, **QUICK)))


def test_a_kernel_without_nan_support_gets_none():
    def picky(a, b, a_scale, b_scale, out):
        assert all(np.isfinite(x).all() for x in (a, b, a_scale, b_scale))
        kernels.gemm_into(a, b, a_scale, b_scale, out)

    assert fp8check.check(picky, **SMALL).verdict == "fail"
    assert fp8check.check(picky, supports={"nan": False}, **SMALL).passed


def test_ignoring_strides_fails_unless_they_are_ruled_out():
    report = fp8check.check(kernels.ignores_strides, **SMALL)
    assert report.cases[0]["diagnosis"][0] == "stride-ignored"
    assert 'supports={"strided": False}' in str(report)
    assert fp8check.check(kernels.ignores_strides, supports={"strided": False}, **SMALL).passed


def test_refusing_strides_passes_unless_they_were_promised():
    def refuses(a, b, a_scale, b_scale, out):
        assert a.flags.c_contiguous
        kernels.gemm_into(a, b, a_scale, b_scale, out)

    assert fp8check.check(refuses, **SMALL).passed
    assert fp8check.check(refuses, supports={"strided": True}, **SMALL).verdict == "fail"


def raises(a, b, a_scale, b_scale):
    raise RuntimeError("no tile\nfits " + "é" * 999)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (raises, r"raised RuntimeError at test_check.py:\d+: no tile fits"),
        (kernels.exits, "raised SystemExit"),
        (lambda **_: None, "returned NoneType for 'out'"),
        (lambda **_: (1, 2), "returned 2 values, but must return out"),
        (lambda **x: kernels.accumulate(**x), r"f32 \[3, 16\] for 'out'.* says bf16 \[3, 16\]"),
        (lambda **x: kernels.gemm(**x, out_dtype="bfloat16").T, r"returned bf16 \[16, 3\]"),
        (lambda out, **x: kernels.gemm(**x, out_dtype=out.dtype), "other values than it wrote"),
        (lambda out, **x: None, "48 elements were never written"),
    ],
)
def test_misbehaviour_fails_with_its_cause(fn, message):
    report = fp8check.check(fn, **SMALL)
    assert {case["verdict"] for case in report.cases} == {"fail"}
    assert re.search(message, str(report))


def test_unsupported_cases_are_skipped_and_prove_nothing():
    def only_long(a, b, a_scale, b_scale, out):
        if a.shape[1] < 256:
            raise fp8check.Unsupported("K is too short")
        kernels.gemm_into(a, b, a_scale, b_scale, out)

    assert fp8check.check(only_long, **SMALL).verdict == "not-run"
    report = fp8check.check(only_long, **{**QUICK, "shapes": [(3, 16, 200), "3x16x256"]})
    assert report.passed and "K is too short" in str(report)
    with pytest.raises(AssertionError, match="NOT RUN"):
        fp8check.assert_conforms(only_long, **SMALL)


def test_keys_reach_only_parameters_without_a_default():
    seen = set()

    def fn(a, b, a_scale, b_scale, bias, out_dtype, deterministic, splits, arch, block=128):
        seen.add((bias, out_dtype, deterministic, splits, arch, block))
        return kernels.gemm(a, b, a_scale, b_scale, out_dtype)

    assert fp8check.check(fn, splits=2, **SMALL).passed
    assert seen == {(None, np.dtype(ml_dtypes.bfloat16), True, 2, "sm_90", 128)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "blockscal"}, "did you mean 'blockscale'"),
        ({"out_dtyp": "f16"}, "did you mean 'out_dtype'"),
        ({"framework": "jax"}, "unknown framework"),
        ({"device": "cuda"}, "numpy arrays cannot live on 'cuda'"),
        ({"arch": None}, "name one"),
        ({"seed": -1}, "seed"),
        ({"shapes": (3, 16, 200)}, "list of shapes"),
        ({"supports": {"K": 128}}, "the nearest it takes is 3x16x256"),
        ({"supports": {"k": 8}}, "did you mean 'K'"),
        ({"supports": {"K": math.pi}}, "MULTIPLE"),
        ({"supports": {"K": range(1, 999, 8)}}, "multiple of its step"),
        ({"bias": True}, "must take the keyword arguments a, a_scale, b, b_scale, bias"),
    ],
)
def test_bad_usage_is_an_error(options, message):
    with pytest.raises(fp8check.Error, match=message):
        fp8check.check(kernels.gemm, **{**SMALL, **options})


def test_what_is_returned_must_be_what_was_written():
    def returning(change):
        def fn(a, b, a_scale, b_scale, out):
            out[...] = kernels.gemm(a, b, a_scale, b_scale, ml_dtypes.bfloat16)
            return change(out)

        return fp8check.check(fn, **SMALL)

    assert returning(lambda out: out.copy()).passed
    assert returning(lambda out: "a launch handle").passed
    assert "other values than it wrote" in str(returning(lambda out: out + out))
    assert "the contract says" in str(returning(lambda out: out.T))


def test_refusing_gaps_in_one_tensor_hides_nothing():
    def fn(a, b, a_scale, b_scale):
        if not b.flags.c_contiguous:
            raise fp8check.Unsupported("gaps")
        codes = np.lib.stride_tricks.as_strided(a.view(np.uint8), a.shape, (a.shape[1], 1))
        return kernels.gemm(codes.view(a.dtype), b, a_scale, b_scale, ml_dtypes.bfloat16)

    assert "stride-ignored" in str(fp8check.check(fn, **SMALL))
    assert "though strided is true" in str(fp8check.check(fn, supports={"strided": True}, **SMALL))


def test_a_gate_that_judges_nothing_fails():
    def refuses(**inputs):
        raise fp8check.Unsupported("no")

    with pytest.raises(AssertionError, match="NOT RUN"):
        fp8check.cases(refuses, **SMALL)[0].assert_conforms()


def test_a_fault_outside_the_output_is_not_repeated_by_verify(tmp_path, monkeypatch):
    def scribbles(a, b, a_scale, b_scale):
        out = kernels.gemm(a, b, a_scale, b_scale, ml_dtypes.bfloat16)
        a_scale *= 2
        return out

    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="--impl MODULE:FUNCTION"):
        fp8check.assert_conforms(scribbles, **SMALL)
