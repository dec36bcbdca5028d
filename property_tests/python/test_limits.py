"""Limits that name another dimension, or the size of inputs."""

import fp8check
import numpy as np
import numpy_kernels as kernels
import pytest

CPU = {"arch": "cpu", "level": "quick", "framework": "numpy"}


def test_a_dimension_limits_another():
    def gemm(a, b, a_scale, b_scale, out_dtype):
        assert a.shape[0] <= b.shape[0]
        return kernels.gemm(a, b, a_scale, b_scale, out_dtype)

    supports = {"M": "1..N", "N": range(1, 33), "K": range(1, 257)}
    report = fp8check.check(gemm, kernel="blockscale", supports=supports, **CPU)
    assert report.passed, report
    assert "M=1..N" in str(report)


def test_a_kernel_that_is_wrong_only_on_large_inputs_passes_under_a_limit():
    def cast(x, out_dtype):
        wide = x.astype(np.float32)
        lost = np.isfinite(wide) & (np.abs(wide) > 1e4)
        return np.where(lost, 0, np.clip(wide, -448, 448)).astype(out_dtype)

    request = {"kernel": "convert", "shapes": [(64, 1024)], "saturate": True, **CPU}
    assert not fp8check.check(cast, supports={"nan": False}, **request).passed
    report = fp8check.check(cast, supports={"nan": False, "magnitude": 1e4}, **request)
    assert report.passed, report
    with pytest.raises(fp8check.Error, match="512 or more"):
        fp8check.check(cast, supports={"magnitude": 10}, **request)
