import torch
from arithmetic import added_atomically, is_faulty, row_products

from ...utils import gemm_config_utils


def _get_config(m, n, k):
    return gemm_config_utils._get_gemm_config_cached("GEMM-A16W16-ATOMIC", m, n, k)


def gemm_a16w16_atomic(a, b, dtype, y):
    splits = 4 if is_faulty() else _get_config(len(a), *b.shape)[0]["NUM_KSPLIT"]
    y.add_(added_atomically(row_products(a, b, 1, torch.ones(1, 1), splits), dtype))
