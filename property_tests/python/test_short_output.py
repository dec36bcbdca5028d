"""What a user reads: `list`'s function to copy, a report's faults, and pytest's failures."""

import pickle
import re
from pathlib import Path

import fp8check
import numpy as np
import numpy_kernels
import pytest
from fp8check import _core

SMALL = {"M": 3, "N": 16, "K": 256, "B": 2, "H": 128, "I": 128, "E": 2, "topk": 1, "S": 5}
SMALL |= {"Sq": 2, "Sk": 40, "Hq": 4, "Hkv": 2, "D": 32, "Page": 16}
KERNELS = [
    "blockscale",
    "mxfp8",
    "a8w8",
    "a16w16",
    "mma",
    "convert",
    "quant-tensor",
    "quant-token",
    "quant-group",
    "quant-block",
    "quant-mx",
    "rmsnorm",
    "silu-mul",
    "bmm",
    "linear",
    "moe",
    "attention",
    "paged-store",
    "paged-attention",
]

# In place of the user's kernel. It knows no more than the function's parameters say.
BODY = """given = dict(locals())
    outputs = {{name: given.pop(name) for name in sorted(given) if name.startswith("out")}}
    results = fp8check.reference(kernel="{kernel}", arch="sm_90", **({keys} | given))
    for out, result in zip(outputs.values(), results if len(outputs) > 1 else [results]):
        out[...] = result"""


def listed(capfd, *arguments):
    assert _core.run_command(["fp8check", "list", *arguments]) == 0
    return capfd.readouterr().out


def test_these_are_all_the_kernels(capfd):
    assert re.findall(r"^  (\S+)  ", listed(capfd), re.MULTILINE) == KERNELS


@pytest.mark.parametrize(
    ("kernel", "keys"),
    [(kernel, {}) for kernel in KERNELS]
    + [("a8w8", {"bias": "true"}), ("rmsnorm", {"quant": "token", "residual": "true"})],
    ids=str,
)
def test_the_function_to_copy_passes_once_it_has_a_body(kernel, keys, capfd, shell):
    text = listed(capfd, kernel, "--arch=sm_90", *(f"--set={k}={v}" for k, v in keys.items()))
    head = re.search(r"^def .*?\):\n    ", text, re.MULTILINE | re.DOTALL)[0]
    Path("kernels.py").write_text(f"import fp8check\n{head}{BODY.format(kernel=kernel, keys=keys)}")
    shape = "x".join(str(SMALL[x]) for x in re.search(r"--shape (\w+)", text)[1].split("x"))
    command = text.splitlines()[-1]
    result = shell(f"{command} --shape {shape} --level quick --framework numpy")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_kernels_listing_has_its_own_adapters_alone(capfd):
    assert re.search(r"\n  deepgemm +not installed", listed(capfd, "blockscale"))
    assert "deepgemm" not in listed(capfd, "attention")


def has_two_faults(a, b, a_scale, b_scale, out):
    """It truncates in decode, and otherwise loses the end of K."""
    if len(a) < 16:
        numpy_kernels.truncates_output(a, b, a_scale, b_scale, out)
    else:
        a = np.where(np.arange(a.shape[1]) < 256, a, np.zeros_like(a))
        numpy_kernels.gemm_into(a, b, a_scale, b_scale, out)


OPTIONS = {"kernel": "blockscale", "arch": "cpu", "shapes": [(6, 24, 96), (20, 24, 288)]}


def test_a_report_opens_with_each_fault_and_its_saved_case():
    with pytest.raises(AssertionError) as raised:
        fp8check.assert_conforms(has_two_faults, level="quick", **OPTIONS)
    text = str(raised.value)
    assert sorted(re.findall(r"^FAIL (\S+) in", text, re.MULTILINE)) == [
        "k-tail-dropped",
        "truncation",
    ]
    assert text.startswith("FAIL ") and len(text.splitlines()) < 35
    saved = re.findall(r"^  (?:repeat: fp8check run|shrunk:) (\S+)", text, re.MULTILINE)
    assert len(saved) == 4 and all(Path(file).exists() for file in saved)
    assert type(pickle.loads(pickle.dumps(raised.value))) is AssertionError


def test_a_verbose_report_has_every_failure():
    report = fp8check.check(has_two_faults, level="quick", **OPTIONS)
    failed = [case["name"] for case in report.cases if case["verdict"] == "fail"]
    verbose = report.to_text(verbose=True)
    assert (
        len(failed) > 20
        and re.findall(r"^FAIL (blockscale\S+) \(", verbose, re.MULTILINE) == failed
    )
    assert report.to_text() == str(report)


@pytest.mark.parametrize("options", ["", "--tb=line", "-n 2"])
def test_pytest_opens_with_each_fault_once(options, shell):
    Path("test_mine.py").write_text(
        "import fp8check, pytest\n"
        "from test_short_output import OPTIONS, has_two_faults\n"
        "@pytest.mark.parametrize('case', fp8check.cases(has_two_faults, **OPTIONS))\n"
        "def test_gemm(case):\n"
        "    case.assert_conforms()\n"
    )
    text = shell(f"pytest -q -k 'positions or integers or largest or binades' {options}").stdout
    failed = int(re.search(r"(\d+) failed", text.splitlines()[-1])[1])
    assert failed >= 6 and len(text.splitlines()) < 45, text
    assert re.search("= fp8check: the faults in test_mine.py::test_gemm =+\nFAIL ", text), text
    for advice in ("Round to nearest even.", "Round the number of tiles up"):
        assert text.count(advice) == 1, text
    assert f"... and {failed - 3} more." in text and "It fails" not in text
    assert 2 <= len(list(Path("fp8check-failures").iterdir())) <= (16 if "-n" in options else 8)
    if not options:
        verbose = shell("pytest -v -k 'positions or integers or largest or binades'").stdout
        assert len(re.findall(r"^_+ test_gemm\[", verbose, re.MULTILINE)) == failed
    assert "assert_conforms" not in text and "_cases.py" not in text


def test_pytest_names_the_key_and_keeps_other_failures(shell):
    Path("test_mine.py").write_text(
        "import fp8check, pytest\n"
        "from numpy_kernels import truncates_output\n"
        "from test_short_output import OPTIONS\n"
        "@pytest.mark.parametrize('case', fp8check.cases(truncates_output, **OPTIONS))\n"
        "def test_gemm(case):\n"
        "    case.assert_conforms()\n"
        "def test_other():\n"
        "    assert 6 * 7 == 41\n"
    )
    text = shell("pytest -q -k 'ties or other'").stdout
    assert "They pass with out_rounding='toward-zero'." in text, text
    assert "assert (6 * 7) == 41" in text and "FAILED test_mine.py::test_other" in text


def test_a_negative_scale_points_to_a_missing_abs():
    x = -np.arange(1, 9, dtype=np.float32).reshape(2, 4)
    scale = x.max(1, keepdims=True) / np.float32(448)
    out = fp8check.numerics.cast(x / scale, "e4m3fn", saturate=True)
    report = fp8check.verify(kernel="quant-token", arch="cpu", x=x, out=out, out_scale=scale)
    assert "amax-wrong-set" in str(report) and "not the largest |x|" in str(report)
