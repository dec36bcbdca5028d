"""A block-scaled FP8 GEMM in numpy. It is right, and needs no GPU.

fp8check --kernel blockscale --impl docs/examples/numpy_gemm.py:gemm --arch cpu --shape 33x200x384
"""

import ml_dtypes
import numpy as np

BLOCK = 128


@np.errstate(all="ignore")  # some cases hold NaN, or overflow on purpose
def gemm(a: np.ndarray, b: np.ndarray, a_scale: np.ndarray, b_scale: np.ndarray) -> np.ndarray:
    """a is [M,K] and b is [N,K], in FP8. a_scale is [M,K/128] and b_scale is [N/128,K/128]."""
    (m, k), n = a.shape, len(b)
    column_scale = b_scale.repeat(BLOCK, axis=0)[:n]
    total = np.zeros((m, n), np.float32)
    for group, start in enumerate(range(0, k, BLOCK)):
        x = a[:, start : start + BLOCK].astype(np.float32)
        w = b[:, start : start + BLOCK].astype(np.float32)
        total += (x @ w.T) * np.outer(a_scale[:, group], column_scale[:, group])
    return total.astype(ml_dtypes.bfloat16)
