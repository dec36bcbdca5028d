"""DeepGEMM's adapter for Hopper, through a stand-in that demands what its entry point does."""

import pytest
from in_process import check

kernels = pytest.importorskip("torch_kernels")


@pytest.mark.parametrize(
    ("layout", "strides"), [("row-major", (3, 1)), ("tma-aligned", (1, 8))], ids=str
)
def test_scales_arrive_by_row_with_their_layout_in_the_strides(provide, layout, strides):
    def fp8_gemm_nt(a, b, out):
        assert a[1].shape == (6, 3) and a[1].stride() == strides
        kernels.gemm_into(a[0], b[0], a[1], b[1], out)

    provide({"deep_gemm:fp8_gemm_nt": fp8_gemm_nt})
    report = check("deepgemm", "blockscale", [(6, 136, 384)], a_scale_layout=layout)
    assert report.passed, report
