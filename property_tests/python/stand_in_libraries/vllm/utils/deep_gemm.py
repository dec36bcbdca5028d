"""As on Hopper, where DeepGEMM can run."""

import functools
import os


@functools.cache
def is_deep_gemm_e8m0_used():
    return os.environ.get("VLLM_USE_DEEP_GEMM_E8M0", "1") == "1"
