"""As on AMD, where the kernel is wrong with a tile of K under 128, which its loader widens."""

from arithmetic import block_products

_is_cuda = False


def get_w8a8_block_fp8_configs(n, k, block_n, block_k):
    return {1: {"BLOCK_SIZE_K": 128}}


def w8a8_block_fp8_matmul_triton(a, b, a_scale, b_scale, block, dtype):
    (config,) = get_w8a8_block_fp8_configs(*b.shape, *block).values()
    if config["BLOCK_SIZE_K"] != 128:
        a_scale = a_scale[:, :1].expand_as(a_scale)
    return sum(block_products(a, b, a_scale, b_scale)).to(dtype)
