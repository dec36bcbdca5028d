"""Sweeps of subjects that pick a kernel for each row."""

import json
from pathlib import Path

import pytest

SHUFFLED = "a8w8_blockscale_bpreshuffle_tuned_gemm.csv"

KERNELS = """
import numpy_kernels as k

def by_row(a, b, a_scale, b_scale, out, tuning):
    tuning["picked"] = "default" if tuning["kernelName"] == "absent" else tuning["kernelName"]
    if tuning["splitK"] == "4":  # as aiter's assembly kernels do, it truncates each slice
        k.sums_in_bf16(a, b, a_scale, b_scale, out, k.truncates_output)
    else:
        k.gemm_into(a, b, a_scale, b_scale, out)

def silent(a, b, a_scale, b_scale, out, tuning):
    by_row(a, b, a_scale, b_scale, out, dict(tuning))
"""

SPLITS = """M,N,K,libtype,splitK,kernelName,picked
2,16,512,asm,4,atomic,atomic
3,16,512,ck,4,plain,plain
4,16,512,ck,0,absent,absent
"""


@pytest.fixture
def sweep(shell):
    def run(arguments):
        result = shell(f"fp8check sweep {arguments} --failures '' --json -")
        assert result.stdout, result.stderr
        cases = json.loads(result.stdout)["cases"]
        return result.returncode, [case["verdict"] for case in cases], cases

    return run


def test_each_row_has_its_own_contract_and_must_be_the_one_that_ran(sweep):
    Path("kernels.py").write_text(KERNELS)
    Path(SHUFFLED).write_text(SPLITS)
    status, verdicts, cases = sweep(f"{SHUFFLED} --arch cpu --impl kernels:by_row")
    assert (status, verdicts) == (1, ["pass", "fail", "not-run"])
    assert [case["picked"] for case in cases] == ["atomic", "plain", "default"]

    # No column of the table can speak for the subject.
    _, verdicts, cases = sweep(f"{SHUFFLED} --arch cpu --impl kernels:silent")
    assert verdicts == ["fail", "fail", "pass"]
    assert "atomic adds" in str(cases[0]["notes"]) and "row's shape" in cases[2]["notes"][-1]


def test_a_subject_that_does_not_name_its_kernel_need_not_truncate_as_the_rows_does(shell):
    Path("kernels.py").write_text(KERNELS)
    Path(SHUFFLED).write_text("M,N,K,libtype,splitK,kernelName\n2,16,512,asm,1,truncating\n")
    assert shell(f"fp8check sweep {SHUFFLED} --arch cpu --impl kernels:silent").returncode == 0
    assert not list(Path().glob("fp8check-failures/*"))
    assert shell(f"fp8check sweep {SHUFFLED} --arch cpu --impl kernels:by_row").returncode == 1
    assert list(Path().glob("fp8check-failures/*"))


# As aiter does, it reads its variable once, pads M, and has a default for any miss.
AITER_GEMMS = """
import csv, os
from torch_kernels import gemm

with open(os.environ.get("AITER_CONFIG_GEMM_A8W8_BLOCKSCALE", os.devnull)) as table:
    ROWS = {tuple(int(row[x]) for x in "MNK"): row for row in csv.DictReader(table)}

def get_CKGEMM_config(m, n, k):
    return ROWS.get((m, n, k)) or ROWS.get((-(-m // 16) * 16, n, k))

def gemm_a8w8_blockscale_ck(a, b, a_scale, b_scale, dtype, name):
    return gemm(a, b, a_scale, b_scale * (2 if name == "wrong" else 1), dtype)

def gemm_a8w8_blockscale(a, b, a_scale, b_scale, dtype):
    row = get_CKGEMM_config(len(a), *b.shape)
    name = row["kernelName"] if row and row["libtype"] == "ck" else "default"
    return gemm_a8w8_blockscale_ck(a, b, a_scale, b_scale, dtype, name)
"""

TRITON_GEMM = """
from aiter.ops.triton.utils import gemm_config_utils
from torch_kernels import gemm

def gemm_a8w8_blockscale(a, b, a_scale, b_scale, dtype, y):
    config = gemm_config_utils._get_gemm_config_cached("")[0] if len(a) < 100 else {"gain": 1}
    y.copy_(gemm(a, b, a_scale, b_scale * config["gain"], dtype))
"""

VLLM_GEMM = """
from torch_kernels import gemm

def get_w8a8_block_fp8_configs(n, k, block_n, block_k): ...

def w8a8_triton_block_scaled_mm(a, b, a_scale, b_scale, block, dtype):
    configs = get_w8a8_block_fp8_configs(*b.shape, *block)
    config = configs[min(configs, key=lambda m: abs(m - len(a)))]
    return gemm(a, b, a_scale, b_scale * config["gain"], dtype)
"""

LIBRARIES = {
    "aiter": "from aiter.ops.gemm_op_a8w8 import gemm_a8w8_blockscale\n__version__ = '0.0.7'",
    "aiter.ops": "",
    "aiter.ops.gemm_op_a8w8": AITER_GEMMS,
    "aiter.jit.utils.chip_info": "def get_cu_num(): return 256",
    "aiter.ops.triton.utils.gemm_config_utils": "def _get_gemm_config_cached(name): ...",
    "aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale": TRITON_GEMM,
    "vllm": "",
    "vllm.model_executor.layers.quantization.utils.fp8_utils": VLLM_GEMM,
}

TUNED = """gfx,cu_num,M,N,K,libtype,kernelId,splitK,kernelName
gfx950,256,1,16,128,ck,0,0,right
gfx950,256,2,16,128,ck,1,0,wrong
gfx950,256,3,16,128,flydsl,2,0,unbuilt
gfx950,128,4,16,128,ck,0,0,right
gfx942,304,5,16,128,ck,0,0,right
gfx950,256,6,16,128,ck,3,0,shadowed
gfx950,256,6,16,128,ck,0,0,right
gfx950,256,7,8,128,ck,0,0,right
"""


@pytest.fixture
def libraries(shell, monkeypatch):
    pytest.importorskip("torch")
    for module, source in LIBRARIES.items():
        file = Path("libraries", *module.split("."), "__init__.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    monkeypatch.setenv("PYTHONPATH", "libraries", prepend=":")


def test_aiter_is_pointed_at_the_table_and_its_pick_is_recorded(sweep, libraries):
    table = Path("a8w8_blockscale_tuned_gemm.csv")
    table.write_text(TUNED)
    status, verdicts, cases = sweep(
        f"{table} --impl aiter --arch gfx950 --device cpu --level quick"
    )
    assert status == 1
    assert verdicts == [
        "pass",
        "fail",
        "not-run",
        "skipped",
        "skipped",
        "not-run",
        "pass",
        "skipped",
    ]
    assert cases[1]["row"] == {"file": str(table), "line": 3, "kernel_name": "wrong"}
    assert "its default ck kernel, in place of the row's flydsl one" in cases[2]["notes"][0]
    assert "128 compute units" in cases[3]["notes"][0]
    assert [i for i, case in enumerate(cases) if case["for_another_gpu"]] == [3, 4]
    assert cases[5]["picked"] == "right kernelId=0"


def test_a_triton_config_is_the_one_that_runs(sweep, libraries):
    aiter = Path("gfx950-GEMM-A8W8_BLOCKSCALE-N=16-K=128.json")
    aiter.write_text('{"M_LEQ_1": {"gain": 1}, "M_LEQ_4": {"gain": 2}, "any": {"gain": 1}}')
    _, verdicts, cases = sweep(f"{aiter} --impl aiter --arch gfx950 --device cpu --level quick")
    assert verdicts == ["pass", "fail", "not-run"] and "without reading" in cases[2]["picked"]

    vllm = Path("N=16,K=128,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json")
    vllm.write_text('{"1": {"gain": 2}, "4": {"gain": 1}}')
    _, verdicts, cases = sweep(f"{vllm} --impl vllm-triton --arch h200 --device cpu --level quick")
    assert verdicts == ["fail", "pass"] and cases[1]["picked"] == "M=4"
