"""Group quantization from bf16, beside the same recipe in numpy and ml_dtypes, in one run."""

import time
from collections.abc import Callable
from typing import Any

import fp8check
import ml_dtypes
import numpy as np

SHAPE = (4096, 7168)


def with_numpy(x: Any) -> Any:
    groups = x.astype(np.float32).reshape(len(x), -1, 128)
    scale = np.maximum(np.abs(groups).max(axis=2), np.float32(1e-10)) / np.float32(448)
    codes = np.clip(groups / scale[..., None], -448, 448).astype(ml_dtypes.float8_e4m3fn)
    return codes.reshape(x.shape), scale


def with_fp8check(x: Any) -> Any:
    return fp8check.reference(kernel="quant-group", arch="cpu", recipe="vllm-cuda", x=x)


def cpu_seconds(work: Callable[[Any], Any], x: Any) -> float:
    """Of the quickest of five calls, summed over threads."""
    taken = []
    for _ in range(5):
        start = time.process_time()
        work(x)
        taken.append(time.process_time() - start)
    return min(taken)


def main() -> None:
    x = np.random.default_rng(1).standard_normal(SHAPE, np.float32).astype(ml_dtypes.bfloat16)
    for ours, theirs in zip(with_fp8check(x), with_numpy(x), strict=True):
        if ours.tobytes() != theirs.tobytes():
            raise SystemExit("the two disagree")
    peer, own = cpu_seconds(with_numpy, x), cpu_seconds(with_fp8check, x)
    print(f"numpy {peer * 1e3:.0f} ms, fp8check {own * 1e3:.0f} ms: {peer / own:.1f}x")


if __name__ == "__main__":
    main()
