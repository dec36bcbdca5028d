"""Reports are merged only if they are fresh and of one build, and excused only as listed."""

import json
from pathlib import Path

import fp8check
import numpy_kernels
import pytest

TABLE = "a8w8_blockscale_untuned_gemm.csv"
SWEEP = f"fp8check sweep {TABLE} --arch cpu --failures ''"
MERGE = "fp8check merge 1.json 2.json"
INNER = "from numpy_kernels import gemm_into as gemm\n"


@pytest.fixture
def shard(shell, monkeypatch):
    """Runs one of two shards, on a kernel in two files. Both have been run, and merge."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path(TABLE).write_text("M,N,K\n4,16,256\n8,16,256\n")
    Path("outer.py").write_text("from inner import gemm\n")
    Path("inner.py").write_text(INNER)

    def run(index, options="--impl outer.py:gemm"):
        return shell(f"{SWEEP} {options} --shard {index}/2 --json {index}.json").returncode

    assert (run(1), run(2), shell(MERGE).returncode) == (0, 0, 0)
    return run


@pytest.mark.parametrize(
    "options", ["--impl outer.py:absent", "--plugin ''", "--plugin ./no.so", "--profile no.json"]
)
def test_a_shard_that_cannot_start_leaves_no_old_report(shell, shard, options):
    assert shard(1, options) == 2
    result = shell(MERGE)
    assert result.returncode == 2 and "1.json did not finish" in result.stderr


@pytest.mark.parametrize("file", ["outer.py", "inner.py"])
def test_shards_of_an_older_or_another_build_are_refused(shell, shard, file):
    Path(file).write_text(Path(file).read_text() + "# edited\n")
    result = shell(MERGE)
    assert result.returncode == 2 and "stale" in result.stderr and file in result.stderr
    assert shard(1) == 0
    Path(file).rename("elsewhere")  # as on a machine that only merges
    result = shell(MERGE)
    assert result.returncode == 2 and "different builds" in result.stderr


def test_shards_with_other_libraries_are_refused(shell, shard):
    report = json.loads(Path("1.json").read_text())
    report["versions"]["numpy"] = "1.0"
    Path("1.json").write_text(json.dumps(report))
    result = shell(MERGE)
    assert result.returncode == 2 and "numpy is 1.0" in result.stderr


@pytest.mark.parametrize(
    "kernel, status",
    [
        ("wrong_tail", 0),
        ("wrong_tail_and_overrun", 1),
        ("wrong_tail_and_crash", 1),
        ("wrong_tail_and_stride", 1),
        ("wrong_tail_and_nan", 1),
        ("wrong_tail_and_truncation", 1),
    ],
)
def test_a_known_failure_excuses_no_other_fault(shell, kernel, status):
    Path(TABLE).write_text("M,N,K\n16,128,320\n16,128,256\n")
    Path("known.txt").write_text("a8w8_blockscale-16x128x320 fault=tail-scale\n")
    sweep = f"{SWEEP} --level thorough --impl unruly_kernels:{kernel}"
    result = shell(f"{sweep} --known-failures known.txt")
    assert result.returncode == status, result.stdout
    assert shell(f"{sweep} --json r.json").returncode == 1
    assert shell("fp8check merge r.json --known-failures known.txt").returncode == status


def test_a_failure_with_no_diagnosis_must_be_listed_as_such(shell):
    Path(TABLE).write_text("M,N,K\n1,64,192\n16,128,256\n")
    sweep = f"{SWEEP} --level thorough --impl unruly_kernels:wrong_tail --known-failures known.txt"
    Path("known.txt").write_text("*x192 fault=tail-scale fault=all-zero\n")
    result = shell(sweep)
    assert result.returncode == 1 and "does not list fault=undiagnosed" in result.stdout
    Path("known.txt").write_text("*x192 fault=tail-scale,all-zero,undiagnosed\n")
    assert shell(sweep).returncode == 0


def test_a_pass_states_its_scope():
    report = fp8check.check(
        numpy_kernels.gemm,
        kernel="blockscale",
        arch="cpu",
        level="quick",
        shapes=[(4, 16, 256), (9, 16, 128)],
        supports={"nan": False, "M": range(1, 65)},
        accumulate="fast",
    )
    assert "scope: level quick; M 4-9, N 16, K 128-256; supports M=1..64 nan=false" in str(report)
    assert "accumulate=fast" in str(report)
    scope = json.loads(report.to_json())["scope"]
    assert scope["level"] == "quick" and scope["supports"] == {"M": "1..64", "nan": "false"}
    assert scope["dimensions"][0] == {"name": "M", "min": 4, "max": 9}
    assert scope["contract"]["partials"] == ["f32"] and scope["declared"] == ["accumulate"]
