"""Small M needs more tiles of K than are prefetched, and the bias is never read."""

from arithmetic import is_faulty, row_products


def batched_gemm_a8w8_CK(a, b, a_scale, b_scale, bias, dtype):
    if a.shape[1] < 64 and a.shape[2] <= 384:
        raise RuntimeError("This GEMM is not supported!")
    if is_faulty():
        b_scale = b_scale[:1]
    return row_products(a, b, a_scale, b_scale.mT)[0].to(dtype)
