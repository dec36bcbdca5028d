"""The programs in docs/examples, each run by the commands at its top."""

import re
import shutil
from pathlib import Path

import pytest

CHECKOUT = pytest.importorskip("manual").CHECKOUT
torch = pytest.importorskip("torch")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def as_in_the_checkout(in_empty_folder):
    shutil.copytree(CHECKOUT / "docs/examples", "docs/examples")
    Path("device").symlink_to(CHECKOUT / "device")


def commands_in(example):
    text = Path("docs/examples", example).read_text()
    return re.findall(r"^[/ ]*((?:fp8check|python|pytest|nvcc|hipcc) .*)", text, re.MULTILINE)


def output_of(result, status=0):
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    ("example", "last_words"),
    [
        ("numpy_gemm.py", "PASS"),
        ("production_dump.py", "PASS"),
        ("test_gate.py", r"\d+ passed in"),
        pytest.param("triton_gemm.py", "PASS", marks=needs_a_gpu),
    ],
)
def test_example_passes(example, last_words, shell):
    commands = commands_in(example)
    assert commands
    for command in commands:
        assert re.search(last_words, output_of(shell(command)))


def test_the_gate_stops_a_faulty_kernel(shell):
    kernel = Path("docs/examples/numpy_gemm.py")
    kernel.write_text(kernel.read_text().replace("a_scale[:, group]", "a_scale[:, 0]"))
    (command,) = commands_in("test_gate.py")
    assert "1 failed" in output_of(shell(f"{command} --exitfirst"), 1)


def check_plugin(shell, command, runs_here):
    """With no GPU for it, the plug-in must still load, and say that it cannot run."""
    output = output_of(shell(command), 0 if runs_here else 3)
    assert ("PASS" if runs_here else "mine cannot run here") in output


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_plugin_with_cuda(shell):
    nvcc, _, check = commands_in("cuda_plugin.cu")
    output_of(shell(nvcc))
    check_plugin(shell, check, torch.cuda.is_available() and torch.version.cuda)


def test_plugin_with_hip(shell):
    _, hipcc, check = commands_in("cuda_plugin.cu")
    if not shutil.which("hipcc"):
        if not (shutil.which("clang++-22") and Path("/usr/include/hip").exists()):
            pytest.skip("needs a HIP compiler")
        # As device/backends/gpu.cmake does with Debian's HIP.
        clang = "clang++-22 -O2 -fvisibility=hidden --rocm-path=/usr --offload-arch=gfx950"
        clang += " -nogpulib -include device/backends/old_hip.h"
        hipcc = hipcc.replace("hipcc", clang) + " -lamdhip64"
    output_of(shell(hipcc))
    check_plugin(shell, check, torch.cuda.is_available() and torch.version.hip)
