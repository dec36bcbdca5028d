"""The package's command, its worker process, and its use from pytest."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import fp8check
import pytest

SMALL = "--kernel blockscale --arch sm_90 --shape 2x16x200"
ONE = f"{SMALL} --case blockscale-positions-2x16x200"


def test_built_in_kernel(shell):
    result = shell(f"fp8check {SMALL} --backend emulated")
    assert result.returncode == 0 and "Your own kernel was not tested" in result.stdout
    assert shell("fp8check --version").stdout == f"fp8check {version('fp8check')}\n"


def test_wheel_carries_its_libraries(shell):
    lines = shell(f"ldd {fp8check._core.__file__}").stdout.splitlines()
    system = r"\s*(/|linux-|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so)"
    carried = [line for line in lines if not re.match(system, line)]
    assert len(lines) > len(carried)
    assert all(str(Path(fp8check.__file__).parent) in line for line in carried), carried


def test_what_a_function_prints_stays_out_of_the_json(shell):
    result = shell(f"fp8check {SMALL} --impl numpy_kernels:chatters --json -")
    assert result.returncode == 0 and "tuning..." in result.stderr
    assert json.loads(result.stdout)["subject"] == "numpy_kernels:chatters"


def test_a_crash_fails_its_own_case_alone(shell):
    cases = "--case blockscale-positions-1x16x200 --case blockscale-positions-2x16x200"
    result = shell(
        f"fp8check {SMALL} --shape 1x16x200 {cases} --impl numpy_kernels:crashes_on_one_row --json -"
    )
    assert result.returncode == 1
    crashed, after = json.loads(result.stdout)["cases"]
    assert "Segmentation fault" in crashed["notes"][0]
    assert (crashed["verdict"], after["verdict"]) == ("fail", "pass")
    assert shell(crashed["repeat"]).returncode == 1


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("numpy_kernels:ends_process", 1, "ended its process (exit status 0)"),
        ("numpy_kernels:ignores_strides", 1, "--supports strided=false"),
        ("numpy_kernels:ignores_strides --supports strided=false", 0, "PASS"),
        ("numpy_kernels:gemm --supports K=1..199/8", 2, "the nearest it takes is 2x16x192"),
        ("numpy_kernels:gem", 2, "did you mean 'gemm'"),
        ("numpy_kernels:WRONG", 2, "not a function"),
        ("no_such_module:gemm", 2, "no module 'no_such_module'"),
        ("absent.py:gemm", 2, "there is no file absent.py"),
        ("vlm-triton", 2, "did you mean 'vllm-triton'"),
        ("broken.py:gemm", 2, "importing broken.py raised SyntaxError"),
        ("needy.py:gemm", 3, "install no_such_library"),
        ("lazy.py:gemm", 3, "install no_such_library"),
        ("quitter.py:gemm", 3, "cannot load quitter.py:gemm: Python crashed, or ended its process"),
    ],
)
def test_exit_status_and_message(shell, arguments, status, message):
    Path("broken.py").write_text("def gemm(")
    Path("needy.py").write_text("import no_such_library")
    Path("lazy.py").write_text("def gemm(**inputs): import no_such_library")
    Path("quitter.py").write_text("import os; os._exit(0)")
    result = shell(f"fp8check {ONE} --impl {arguments}")
    assert message in result.stdout + result.stderr
    assert result.returncode == status


def test_ctrl_c_stops_the_command_and_its_worker():
    Path("slow.py").write_text(
        "import time\ndef gemm(**inputs): print('running', flush=True); time.sleep(600)"
    )
    command = [sys.executable, "-m", "fp8check", *ONE.split(), "--impl", "slow:gemm"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        assert process.stderr.readline() == b"running\n"
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=60)  # until both have closed the pipe
    assert process.returncode == -signal.SIGINT


@pytest.mark.skipif("FP8CHECK_NATIVE" not in os.environ, reason="it names the native command")
def test_native_command_hands_over(shell):
    native = os.environ["FP8CHECK_NATIVE"]
    result = shell(f"{native} {ONE} --impl numpy_kernels:truncates_output --json -")
    assert json.loads(result.stdout)["subject"] == "numpy_kernels:truncates_output"
    assert "vllm-triton" in shell(f"{native} list adapters").stdout
    result = shell(f"env PATH=/nowhere {native} {ONE} --impl numpy_kernels:gemm")
    assert result.returncode == 3 and "pip install" in result.stderr


GATE = """
import fp8check, numpy_kernels, pytest

def gemm(a, b, a_scale, b_scale, out):
    if len(a) == 1:
        raise fp8check.Unsupported("one row")
    right = len(a) == 2
    (numpy_kernels.gemm_into if right else numpy_kernels.ignores_strides)(a, b, a_scale, b_scale, out)

SHAPES = [(m, 16, 200) for m in (1, 2, 3)]

@pytest.mark.parametrize("case", fp8check.cases(gemm, kernel="blockscale", arch="cpu", shapes=SHAPES))
def test_gemm(case):
    case.assert_conforms()
"""


def test_pytest_has_one_test_for_each_case_and_a_failure_repeats(shell):
    Path("test_gate.py").write_text(GATE)
    result = shell(
        "python -m pytest -n 2 -k 'positions and 200]' --junitxml=junit.xml test_gate.py"
    )
    outcomes = {
        test.get("name"): [child.tag for child in test]
        for test in ElementTree.parse("junit.xml").iter("testcase")
    }
    assert outcomes == {
        "test_gemm[blockscale-positions-1x16x200]": ["skipped"],
        "test_gemm[blockscale-positions-2x16x200]": [],
        "test_gemm[blockscale-positions-3x16x200]": ["failure"],
    }
    repeated = shell(re.search(r"repeat: (fp8check run .*)", result.stdout)[1])
    assert repeated.returncode == 1
    assert "32 of 48 elements wrong" in repeated.stdout and "stride-ignored" in repeated.stdout
    assert shell("fp8check run fp8check-failures --impl numpy_kernels:gemm").returncode == 0
