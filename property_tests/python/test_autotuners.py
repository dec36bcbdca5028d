"""Every config of an autotuner is judged. A stand-in takes Triton's place, in other processes."""

import json
import re
from pathlib import Path

import fp8check
import pytest

STAND_INS = str(Path(__file__).parent / "stand_ins")
OPTIONS = {"kernel": "blockscale", "arch": "cpu", "framework": "numpy", "level": "quick"}


@pytest.fixture
def check(shell, monkeypatch):
    """Returns the cases of the command's report."""
    monkeypatch.setenv("PYTHONPATH", STAND_INS, prepend=":")

    def run(name, shapes=("3x16x384",), more=""):
        options = "--kernel blockscale --arch cpu --framework numpy --level quick --json -"
        chosen = " ".join(f"--shape {shape}" for shape in shapes)
        result = shell(f"fp8check {options} {chosen} {more} --impl tuned_kernels:{name}")
        assert result.stdout, result.stderr
        return json.loads(result.stdout)["cases"]

    return run


def failures(cases):
    return [case for case in cases if case["verdict"] == "fail"]


def blamed(cases):
    return {note for case in cases for note in case["notes"] if note.startswith("only in config")}


def paths(case):
    return [(path["name"], path["failed"]) for path in case["paths"]]


def test_each_config_that_fits_is_a_path_and_a_length_is_no_part_of_it(check):
    cases = check("right", ["3x16x384", "2x16x640"])
    assert not failures(cases)
    names = [f"add_product(BK={tile} num_warps=4 EVEN)" for tile in (64, 128)]
    assert all(paths(case) == [(name, False) for name in names] for case in cases)


@pytest.mark.parametrize("name", ["pruned", "zeroed_by_hook", "needs_no_gaps"])
def test_right_kernels_pass(check, name):
    assert {case["verdict"] for case in check(name, ["3x16x384", "3x16x128"])} == {"pass"}


@pytest.mark.parametrize(
    ("name", "failed"), [("bad_config", [False, False, True]), ("bad_winner", [True, False])]
)
def test_a_wrong_config_is_named_and_its_failure_repeats(check, shell, name, failed):
    cases = failures(check(name))
    assert blamed(cases) == {"only in config BK=256 of add_product"}
    assert [path["failed"] for path in cases[0]["paths"]] == failed
    assert cases[0]["wrong"] > 0 and cases[0]["picked"] is None
    saved = f"{cases[0]['shrunk']} --framework numpy --impl tuned_kernels:{name}"
    for command in cases[0]["repeat"], f"fp8check run {saved}":
        assert "only in config BK=256" in shell(command).stdout
    assert shell(f"fp8check verify {cases[0]['shrunk']}").returncode == 1


def test_an_output_that_is_not_reset_fails_and_no_config_is_blamed(check, shell):
    cases = check("no_reset")
    assert "autotuner does not reset" in str(failures(cases)[0]["notes"]) and not blamed(cases)
    text = shell(failures(cases)[0]["repeat"]).stdout
    assert "flaky-tile" in text and "only in config" not in text


def test_another_configs_results_in_a_workspace_hide_nothing(check):
    cases = failures(check("two_tuners"))
    assert blamed(cases) == {"only in config ROWS=2 of copy"}
    assert [path["failed"] for path in cases[0]["paths"]] == [False, False, True]


def test_a_config_that_crashes_is_named(check):
    one_case = "--case blockscale-realistic-3x16x384 --failures ''"
    (case,) = failures(check("crashing_config", more=one_case))
    assert blamed([case]) == {"only in config BK=16 of add_product"}
    assert "crashed" in str(case["notes"]) and paths(case)[-1][1]


IN_PROCESS = f"""
import sys, fp8check

def imports_late(a, b, a_scale, b_scale, out):
    import tuned_kernels
    tuned_kernels.bad_config(a, b, a_scale, b_scale, out)

finders = list(sys.meta_path)
for _ in range(2):
    print(fp8check.cases(imports_late, shapes=["3x16x384"], **{OPTIONS})[0].check())
import triton, tuned_kernels
tuner = tuned_kernels.bad_config.tuner
assert tuner.cache == {{}} and tuner.cache_results and len(tuner.configs) == 3
assert not vars(tuner).keys() & {{"best_config", "do_bench"}}
assert triton.Autotuner.run.__module__ == "triton.runtime.autotuner"
assert triton.JITFunction.run.__module__ == "triton.runtime.jit"
assert sys.meta_path == finders and "torch._dynamo" not in sys.modules
"""


def test_a_check_in_process_leaves_triton_as_it_was(check, shell):
    Path("script.py").write_text(IN_PROCESS)
    result = shell("python script.py")
    assert result.returncode == 0, result.stderr
    assert len(re.findall("^  only in config BK=256", result.stdout, re.MULTILINE)) == 2


def test_the_name_that_a_function_reports_is_its_path_even_if_it_raises():
    def raises(a, b, a_scale, b_scale, out, tuning):
        tuning["picked"] = "split-k"
        raise NameError

    assert paths(fp8check.check(raises, shapes=["1x1x1"], **OPTIONS).cases[0]) == [
        ("split-k", True)
    ]
