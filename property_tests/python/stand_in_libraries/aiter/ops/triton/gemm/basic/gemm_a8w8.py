"""With split-K, a second kernel adds the bias in f32."""

from arithmetic import is_faulty, row_products

from ...utils import gemm_config_utils


def _get_config(m, n, k):
    return gemm_config_utils._get_gemm_config_cached("GEMM-A8W8", m, n, k)


def gemm_a8w8(a, b, a_scale, b_scale, bias, dtype, y):
    splits = _get_config(len(a), *b.shape)[0]["NUM_KSPLIT"]
    total = sum(row_products(a, b, a_scale, b_scale, splits))
    y.copy_(total.to(dtype) + bias if splits == 1 or is_faulty() else total + bias)
