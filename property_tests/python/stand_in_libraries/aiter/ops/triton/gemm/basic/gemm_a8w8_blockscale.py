"""The plain launcher takes its Gluon kernel from two rows on."""

from arithmetic import block_products, is_faulty

from ...utils import gemm_config_utils


def gemm_a8w8_blockscale(a, b, a_scale, b_scale, dtype, y):
    backend = "gluon" if len(a) > 1 else "triton"
    gemm_config_utils._get_gemm_config_cached("GEMM-A8W8_BLOCKSCALE", len(a), *b.shape, backend)
    y.copy_(sum(block_products(a, b, a_scale, b_scale)))


def gemm_a8w8_blockscale_preshuffle(a, b, a_scale, b_scale, dtype, y, is_x_scale_tranposed=True):
    assert b.shape[1] == 16 * a.shape[1]
    if is_x_scale_tranposed or is_faulty():
        a_scale = a_scale.view(-1, len(a)).T
    y.copy_(sum(block_products(a, b.view(-1, a.shape[1]).flip(0), a_scale, b_scale)))
