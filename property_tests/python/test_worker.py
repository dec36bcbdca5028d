"""Hangs, crashes and hostile buffers, for a function in a worker process."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import fp8check
import numpy_kernels
import pytest

CASES = [f"--shape {m}x16x200 --case blockscale-positions-{m}x16x200" for m in (1, 2)]
TWO = f"fp8check --kernel blockscale --arch sm_90 {' '.join(CASES)} --json -"

KERNELS = """
import os, signal, subprocess, time
from pathlib import Path
import numpy as np
from numpy_kernels import gemm_into

if Path("ruined").exists():
    os._exit(1)

def hangs(a, b, a_scale, b_scale, out):
    if len(a) == 1:
        Path("pid.new").write_text(str(os.getpid()))
        os.rename("pid.new", "pid")
        time.sleep(600)
    gemm_into(a, b, a_scale, b_scale, out)

def starts_what_hangs(a, b, a_scale, b_scale, out):
    if len(a) == 1:
        subprocess.run("echo $$ >pid; exec sleep 60 >/dev/null 2>&1", shell=True)
    gemm_into(a, b, a_scale, b_scale, out)

def raises(a, b, a_scale, b_scale, out):
    with open("pids", "a") as file:
        print(os.getpid(), file=file)
    raise NameError("a bug")

def interrupts(a, b, a_scale, b_scale, out):
    Path("pid").write_text(str(os.getpid()))
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)

def ruins(a, b, a_scale, b_scale, out):
    Path("ruined").touch()
    os.abort()

def wraps(a, b, a_scale, b_scale, out):
    a = np.stack([a[i if i * a.strides[0] < 2**31 else 0] for i in range(len(a))])
    gemm_into(a, b, a_scale, b_scale, out)

def overruns_far_rows(a, b, a_scale, b_scale, out):
    gemm_into(a, b, a_scale, b_scale, out)
    if out.strides[0] > 2**30:
        np.lib.stride_tricks.as_strided(out[-2].view(np.int16), [out.shape[1] + 1])[-1] = 0
"""

# Offsets past 2^31 are tried only on a GPU. These pages are never touched.
AS_IF_ON_A_GPU = """
from fp8check._arrays import Numpy
from kernels import *
Numpy.gpu = lambda self: ("sm_90", "a stand-in")
"""

# As after a device-side assert, every wait fails for the rest of the first process.
LOSES_ITS_GPU = """
from pathlib import Path
import fp8check
from fp8check._arrays import Numpy
from numpy_kernels import gemm_into

def refuse(self):
    raise RuntimeError("CUDA error: device-side assert triggered")

def gemm(a, b, a_scale, b_scale, out):
    if not Path("faulted").exists():
        Path("faulted").touch()
        Numpy.wait = refuse
    gemm_into(a, b, a_scale, b_scale, out)

def check():
    options = {"arch": "cpu", "shapes": [(1, 16, 200)], "level": "quick", "framework": "numpy"}
    return fp8check.check(gemm, kernel="blockscale", **options)
"""


@pytest.fixture(autouse=True)
def kernels(in_empty_folder):
    Path("kernels.py").write_text(KERNELS)
    Path("far.py").write_text(AS_IF_ON_A_GPU)


def outcome(result):
    return result.returncode, *json.loads(result.stdout)["cases"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("kernel", ["hangs", "starts_what_hangs"])
def test_a_hang_costs_its_own_case_alone(shell, kernel):
    status, hung, after = outcome(shell(f"{TWO} --impl kernels:{kernel} --timeout 3"))
    assert (status, hung["verdict"], after["verdict"]) == (1, "fail", "pass")
    assert "timed out after 3 s" in hung["notes"][0] and "--timeout 3" in hung["repeat"]
    assert not is_running(Path("pid").read_text())


COMPILES = """
import functools, os, shutil, subprocess
from numpy_kernels import gemm_into

@functools.cache
def wait_for(program, seconds, script="while :; do :; done"):
    os.symlink(shutil.which("timeout"), program)
    subprocess.run([f"./{program}", "--foreground", str(seconds), "sh", "-c", script])

def compiles(a, b, a_scale, b_scale, out):
    wait_for("ninja" if len(a) == 1 else "other", 2)
    gemm_into(a, b, a_scale, b_scale, out)

def never_ends(a, b, a_scale, b_scale, out):
    if len(a) == 1:
        wait_for("ninja", 100, "exec sleep 100")
    wait_for("nvcc", 100)
"""


def test_the_time_in_which_a_compiler_runs_does_not_count(shell):
    Path("jit.py").write_text(COMPILES)
    _, compiled, waited = outcome(shell(f"{TWO} --impl jit:compiles --timeout 1"))
    assert compiled["verdict"] == "pass" and "timed out" in waited["notes"][0]


def test_a_hang_beside_a_compiler_still_ends(shell):
    Path("jit.py").write_text(COMPILES)
    _, idle, busy = outcome(shell(f"{TWO} --impl jit:never_ends --timeout 0.2"))
    assert idle["verdict"] == "fail" and "timed out" in idle["notes"][0]
    assert busy["verdict"] == "not-run" and "a compiler was still running" in busy["notes"][0]


def test_timeout_from_python():
    options = {"kernel": "blockscale", "arch": "cpu", "shapes": [(1, 16, 200)], "timeout": 0.2}
    assert "timed out" in str(fp8check.cases("kernels:hangs", **options)[0].check())
    with pytest.raises(fp8check.Error, match="needs a worker process"):
        fp8check.check(numpy_kernels.gemm, **options)


def test_an_exception_costs_no_new_process(shell):
    status, first, second = outcome(shell(f"{TWO} --impl kernels:raises"))
    assert (status, first["verdict"], second["verdict"]) == (1, "fail", "fail")
    first_pid, second_pid = Path("pids").read_text().split()
    assert first_pid == second_pid


def test_ctrl_c_in_python_ends_a_call_and_its_worker(request):
    # A shell's background jobs ignore SIGINT, and the tests may be one.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    options = {"kernel": "blockscale", "arch": "cpu", "shapes": [(1, 16, 200)]}
    with pytest.raises(KeyboardInterrupt):
        fp8check.check("kernels:interrupts", **options)
    assert not is_running(Path("pid").read_text())


def test_after_a_gpu_fault_a_function_goes_on_in_a_worker(shell):
    Path("faulty.py").write_text(LOSES_ITS_GPU)
    result = shell("python -c 'import faulty; print(faulty.check().to_json())'")
    first, *rest = json.loads(result.stdout)["cases"]
    assert first["verdict"] == "fail" and "the kernel crashed" in first["notes"][0]
    assert {case["verdict"] for case in rest} == {"pass"}


def test_a_worker_that_cannot_start_again_leaves_the_verdicts_so_far(shell):
    status, crashed, after = outcome(shell(f"{TWO} --impl kernels:ruins"))
    assert (status, crashed["verdict"], after["verdict"]) == (1, "fail", "not-run")
    assert "cannot be started again" in after["notes"][0]


def test_a_hung_worker_dies_with_the_command(shell):
    with subprocess.Popen([sys.executable, "-m", *TWO.split(), "--impl", "kernels:hangs"]) as run:
        while not Path("pid").exists() and run.poll() is None:
            time.sleep(0.05)
        run.kill()
    worker = int(Path("pid").read_text())
    deadline = time.monotonic() + 30
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    if is_running(worker):
        os.kill(worker, signal.SIGKILL)
        pytest.fail("the worker lived on")


@pytest.mark.parametrize(
    ("function", "fault", "note"),
    [
        ("gemm_into", None, None),
        ("wraps", "index-wrap-32", "takes 'a' past 2^31 elements"),
        ("overruns_far_rows", "out-of-bounds", "into the gap after row 2 of 'out'"),
    ],
)
def test_buffers_that_reach_past_32_bits(shell, function, fault, note):
    command = "fp8check --kernel blockscale --shape 4x16x200 --case blockscale-positions-4x16x200"
    status, case = outcome(shell(f"{command} --impl far:{function} --level thorough --json -"))
    assert (status, case["ran_on"]) == (1 if fault else 0, "device")
    if fault:
        assert fault in case["diagnosis"] and note in " ".join(case["notes"])


def test_the_command_shrinks_a_failure_maps_it_and_records_versions(shell):
    impl = "--impl numpy_kernels:drops_last_product"
    shape = "--shape 48x256x512 --case blockscale-positions-48x256x512"
    result = shell(f"fp8check --kernel blockscale --arch cpu {shape} {impl} --json - --html p")
    assert "<svg" in Path("p").read_text()
    report = json.loads(result.stdout)
    assert report["versions"]["numpy"] == numpy_kernels.np.__version__
    (case,) = report["cases"]
    status, again = outcome(shell(f"fp8check run {case['shrunk']} {impl} --json -"))
    assert status == 1 and again["elements"] * 8 <= case["elements"]


def test_python_shrinks_a_failure_and_writes_the_commands_reports(shell):
    options = {"kernel": "blockscale", "arch": "cpu", "shapes": [(48, 256, 512)]}
    case = fp8check.cases(numpy_kernels.drops_last_product, framework="numpy", **options)[0]
    report = case.check()
    assert not Path("fp8check-failures").exists()
    (test,) = ElementTree.fromstring(report.to_junit()).iter("testcase")
    assert test.get("name") == case.name and test.find("failure") is not None
    assert "FAIL" in report.to_markdown()
    assert case.name in report.to_html() and "<svg" in report.to_html()

    with pytest.raises(AssertionError, match="shrunk: ") as raised:
        case.assert_conforms()
    file = str(raised.value).partition("shrunk: ")[2].split()[0]
    status, shrunk = outcome(shell(f"fp8check verify {file} --json -"))
    assert status == 1 and shrunk["elements"] * 8 <= 48 * 256


def test_a_profile_holds_for_its_own_call_alone(shell):
    profile = Path(__file__).with_name("made_up_profile.json")
    name = "blockscale-realistic-4x32x256"
    options = {"kernel": "blockscale", "arch": "gfx950", "shapes": [(4, 32, 256)]}

    def method(**more):
        cases = fp8check.cases(numpy_kernels.gemm, framework="numpy", **options, **more)
        return next(case for case in cases if case.name == name).check().cases[0]["method"]

    assert [method(profile=profile), method()] == ["replay", "bound"]
    with ThreadPoolExecutor(2) as threads:
        methods = threads.map(lambda file: method(profile=file), [profile, None] * 4)
        assert list(methods) == ["replay", "bound"] * 4
    command = f"fp8check --kernel blockscale --shape 4x32x256 --case {name} --profile {profile}"
    command += " --impl numpy_kernels:gemm --json -"
    assert outcome(shell(f"{command} --arch gfx950"))[1]["evidence"] == "measured"
    assert shell(f"{command} --arch sm_90").returncode == 2


BUSY_KERNELS = """
import threading, time
from pathlib import Path
from numpy_kernels import gemm_into

def tick():
    while True:
        with open("ticks", "a") as file:
            file.write(".")
        time.sleep(0.01)

threading.Thread(target=tick, daemon=True).start()

def slow(a, b, a_scale, b_scale, out):
    time.sleep(0.15)
    gemm_into(a, b, a_scale, b_scale, out)
"""

BUSY_CALLER = """
import os, time, fp8check
every = fp8check.cases("busy.py:slow", kernel="blockscale", arch="cpu", level="quick",
                       framework="numpy", shapes=[(4, 128, 128), (16, 256, 512)])
small, large = (next(x for x in every if shape in x.name) for shape in ("4x128x128", "16x256x512"))
small.assert_conforms()
"""


def run_busy_caller(folder, rest):
    (folder / "busy.py").write_text(BUSY_KERNELS)
    path = os.pathsep.join([str(Path(numpy_kernels.__file__).parent), *sys.path])
    command = [sys.executable, "-c", BUSY_CALLER + rest]
    return subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": path})


def test_a_forked_caller_leaves_its_parents_worker_alone(tmp_path):
    rest = """
if (child := os.fork()) == 0:
    print(large.check().verdict, flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(small.check().verdict)
"""
    assert run_busy_caller(tmp_path, rest).split() == [b"pass", b"pass"]


def test_a_functions_threads_go_on_between_calls(tmp_path):
    rest = """
before = os.path.getsize("ticks")
deadline = time.monotonic() + 20
while os.path.getsize("ticks") < before + 10 and time.monotonic() < deadline:
    time.sleep(0.05)
print(os.path.getsize("ticks") - before)
"""
    assert int(run_busy_caller(tmp_path, rest)) >= 10
