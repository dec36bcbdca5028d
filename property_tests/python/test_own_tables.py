"""An adapter finds the tuning tables that its library reads, and no others."""

from pathlib import Path

import pytest
from fp8check import _adapters

BLOCKS = "dtype=fp8_w8a8,block_shape=[128,128].json"
H100, H200 = "device_name=NVIDIA_H100_80GB_HBM3", "device_name=NVIDIA_H200"
GEMMS = "vllm/model_executor/layers/quantization/utils/configs"
EXPERTS = "vllm/model_executor/layers/fused_moe/configs"
SGLANG = (
    f"sglang/kernels/ops/gemm/configs/N=1,K=2,{H100},dtype=fp8_w8a8,block_shape=[128, 128].json"
)
TRITON = "aiter/ops/triton/configs"

OWN = {
    ("vllm-triton", "blockscale", "NVIDIA H100 80GB HBM3"): [f"{GEMMS}/N=1,K=2,{H100},{BLOCKS}"],
    ("vllm", "moe", "NVIDIA H200 NVL"): [f"{EXPERTS}/E=8,N=2,{H200},{BLOCKS}"],
    ("sglang-triton", "blockscale", "NVIDIA H100 80GB HBM3"): [SGLANG],
    ("aiter", "blockscale", "AMD Instinct MI355X"): [
        "aiter/configs/a8w8_blockscale_tuned_gemm.csv",
        "aiter/configs/model_configs/dsv4_a8w8_blockscale_tuned_gemm.csv",
    ],
    ("aiter-triton", "a8w8", "AMD Instinct MI355X"): [
        f"{TRITON}/gemm/gfx950-GEMM-A8W8-N=1-K=2.json",
        f"{TRITON}/gemm/gfx950-GEMM-A8W8.json",
        f"{TRITON}/gfx950/triton/gemm/gemm_a8w8/DEFAULT.json",
    ],
}
OTHERS = [
    f"{GEMMS}/N=1,K=2,{H200},{BLOCKS}",
    f"{GEMMS}/N=1,K=2,{H100},{BLOCKS.replace('fp8', 'int8')}",
    f"{EXPERTS}/E=8,N=2,{H200},dtype=fp8_w8a8.json",
    "aiter/configs/a8w8_blockscale_untuned_gemm.csv",
    "aiter/configs/model_configs/a8w8_blockscale_bpreshuffle_tuned_gemm_dsv3.csv",
    f"{TRITON}/gemm/gfx942-GEMM-A8W8.json",
    f"{TRITON}/gemm/gfx950-GEMM-A8W8_BLOCKSCALE.json",
    f"{TRITON}/gfx950/gluon/gemm/gemm_a8w8/DEFAULT.json",
]


def test_aiter_is_not_pointed_at_a_table_that_it_reads_anyway():
    row = {"table": "a8w8", "kernelName": "tile", "file": __file__}
    environment = _adapters.find("aiter", "a8w8").library.environment
    assert "AITER_JIT_DIR" in environment(row) and not environment({**row, "installed": "true"})


@pytest.mark.parametrize(("name", "kernel", "product"), OWN)
def test_an_adapter_names_its_tables(name, kernel, product, tmp_path, monkeypatch):
    packages = [f"{package}/__init__.py" for package in ("vllm", "sglang", "aiter")]
    for file in map(Path, [*packages, *OTHERS, *(x for own in OWN.values() for x in own)]):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.syspath_prepend(tmp_path)
    found = _adapters.find(name, kernel).own_tables("gfx950", product)
    assert found == [str(tmp_path / file) for file in OWN[name, kernel, product]]
