"""A block-scaled FP8 GEMM in Triton, and its check. It needs a GPU with FP8 tensor cores.

python docs/examples/triton_gemm.py
fp8check --kernel blockscale --impl docs/examples/triton_gemm.py:gemm --level quick
"""

import sys

import fp8check
import torch
import triton
import triton.language as tl


@triton.jit
def gemm_kernel(
    a, b, a_scale, b_scale, out, M, N, K,
    stride_a, stride_b, stride_a_scale, stride_b_scale, stride_out,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    # A row's offset can pass 2^31, so rows are counted in 64 bits.
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_m, in_n = m < M, n < N
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for group in range(tl.cdiv(K, 128)):
        k = group * 128 + tl.arange(0, 128)
        in_k = k < K
        x = tl.load(a + m[:, None] * stride_a + k[None, :], in_m[:, None] & in_k[None, :], 0.0)
        w = tl.load(b + n[None, :] * stride_b + k[:, None], in_n[None, :] & in_k[:, None], 0.0)
        x_scale = tl.load(a_scale + m * stride_a_scale + group, in_m, 0.0)
        w_scale = tl.load(b_scale + n // 128 * stride_b_scale + group, in_n, 0.0)
        # The tensor core sums 128 products, and that sum is scaled and added in f32.
        total += tl.dot(x, w) * (x_scale[:, None] * w_scale[None, :])
    targets = out + m[:, None] * stride_out + n[None, :]
    tl.store(targets, total.to(out.dtype.element_ty), in_m[:, None] & in_n[None, :])


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    out: torch.Tensor,  # fp8check's own buffer, so that a stray or a missing write is seen
) -> None:
    (m, k), n = a.shape, len(b)
    tensors = a, b, a_scale, b_scale, out
    row_strides = [tensor.stride(0) for tensor in tensors]
    grid = triton.cdiv(m, 64), triton.cdiv(n, 64)
    gemm_kernel[grid](*tensors, m, n, k, *row_strides, BLOCK_M=64, BLOCK_N=64)


if __name__ == "__main__":
    report = fp8check.check(gemm, kernel="blockscale", level="quick")
    print(report)
    sys.exit(0 if report.passed else 1)
