"""Pointing aiter at a user's tuned CSV."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Mapping

AITER_VARIABLES = {
    "a8w8": "AITER_CONFIG_GEMM_A8W8",
    "a8w8_batched": "AITER_CONFIG_A8W8_BATCHED_GEMM",
    "a8w8_blockscale": "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
    "a8w8_blockscale_bpreshuffle": "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
    "a8w8_bpreshuffle": "AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE",
    "fmoe": "AITER_CONFIG_FMOE",
}


def aiter_environment(tuning: Mapping[str, str]) -> Mapping[str, str]:
    if tuning.get("installed"):  # aiter reads that table anyway, and need not compile it again
        return {}
    variable = AITER_VARIABLES.get(tuning.get("table", ""))
    return _pointing(variable, tuning["file"]) if variable and tuning["kernelName"] else {}


@functools.cache
def _pointing(variable: str, file: str) -> Mapping[str, str]:
    folder = tempfile.mkdtemp(prefix="fp8check-aiter-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # aiter may write to its tables, and takes a colon in a path for a list of them.
    table = shutil.copyfile(file, os.path.join(folder, "tuned.csv"))
    # It compiles a table into its CK modules, so those that it has may hold other kernels.
    return {variable: table, "AITER_JIT_DIR": os.path.join(folder, "jit")}
