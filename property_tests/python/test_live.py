"""watch(judge=True), on numpy arrays."""

from pathlib import Path

import fp8check
import numpy as np
import numpy_kernels as kernels
import pytest
from test_tensors import H100, random_inputs


@pytest.fixture(autouse=True)
def silent_at_exit(monkeypatch):
    monkeypatch.setattr("atexit.register", lambda function: None)


def wrong_past_six_rows(a, b, a_scale, b_scale):
    return kernels.gemm(a, b, a_scale * (2 if len(a) > 6 else 1), b_scale, np.float16)


def verdicts(watched):
    return [(case["shape"][0], case["verdict"]) for case in watched.report().cases]


def test_the_first_call_at_each_shape_is_judged_and_a_failure_is_saved(shell):
    watched = fp8check.watch(wrong_past_six_rows, judge=True, **H100)
    for rows in (6, 6, 7, 6, 7, 2):
        inputs = random_inputs(rows)
        assert np.array_equal(watched(**inputs), wrong_past_six_rows(**inputs))
    assert verdicts(watched) == [(6, "pass"), (7, "fail"), (2, "pass")]
    assert shell(watched.report().cases[1]["repeat"]).returncode == 1


def test_inputs_are_read_before_the_call_can_overwrite_them():
    def reuses_its_scales(a, b, a_scale, b_scale, out):
        kernels.gemm_into(a, b, a_scale, b_scale, out)
        a_scale[...] = 5

    watched = fp8check.watch(reuses_its_scales, judge=True, **H100)
    watched(**random_inputs(), out=np.empty((6, 40), np.float16))
    assert watched.report().passed


@pytest.mark.parametrize("warm_ups", [1, 6])
def test_a_warm_up_on_zeros_does_not_stand_for_its_shape(warm_ups):
    watched = fp8check.watch(wrong_past_six_rows, judge=True, **H100)
    inputs = random_inputs(7)
    for _ in range(warm_ups):
        watched(**{**inputs, "a": np.zeros_like(inputs["a"])})
    for _ in range(warm_ups):
        watched(**inputs)
    assert verdicts(watched)[-1] == (7, "fail")


@pytest.mark.parametrize("inputs", [lambda **_: 1 / 0, lambda a, **_: {"a": a}])
def test_the_model_goes_on_after_a_wrong_set_up(inputs):
    watched = fp8check.watch(wrong_past_six_rows, judge=True, inputs=inputs, **H100)
    for _ in range(3):
        assert watched(**random_inputs()).shape == (6, 40)
    (case,) = watched.report().cases
    assert case["verdict"] == "not-run" and "could not be judged" in case["notes"][0]


def test_the_model_goes_on_if_a_failure_cannot_be_saved():
    Path("fp8check-failures").touch()
    watched = fp8check.watch(wrong_past_six_rows, judge=True, **H100)
    watched(**random_inputs(7))
    assert "could not be saved" in str(watched.report())


def test_the_report_is_printed_at_exit(shell):
    Path("model.py").write_text(
        "from test_live import *\n"
        "fp8check.watch(wrong_past_six_rows, judge=True, **H100)(**random_inputs(7))"
    )
    result = shell("python model.py")
    assert result.returncode == 0 and "FAIL blockscale-call-1-7x40x256" in result.stderr


def test_nothing_is_judged_by_default():
    with pytest.raises(fp8check.Error, match="judge=True"):
        fp8check.watch(wrong_past_six_rows, **H100).report()
