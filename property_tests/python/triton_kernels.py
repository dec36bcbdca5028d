"""blockscale in Triton, autotuned. It needs a GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def product(
    a,
    b,
    a_scale,
    b_scale,
    c,
    M,
    N,
    K: tl.constexpr,
    SPLIT: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
):
    tl.static_assert(BM >= 16)
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * 64 + tl.arange(0, 64)
    groups = tl.cdiv(K, 128)
    total = tl.zeros((BM, 64), tl.float32)
    for step in range(tl.program_id(2), tl.cdiv(K, BK), SPLIT):
        k = step * BK + tl.arange(0, BK)
        x = tl.load(a + m[:, None] * K + k[None, :], (m[:, None] < M) & (k[None, :] < K), 0.0)
        w = tl.load(b + n[None, :] * K + k[:, None], (n[None, :] < N) & (k[:, None] < K), 0.0)
        group = step * BK // 128  # which is right only while BK <= 128
        of_rows = tl.load(a_scale + m * groups + group, m < M, 0.0)
        of_columns = tl.load(b_scale + n // 128 * groups + group, n < N, 0.0)
        total += tl.dot(x, w) * of_rows[:, None] * of_columns[None, :]
    targets, inside = c + m[:, None] * N + n[None, :], (m[:, None] < M) & (n[None, :] < N)
    if SPLIT > 1:
        tl.atomic_add(targets, total, inside)
    else:
        tl.store(targets, total, inside)


def gemm_of(more=(), split=1, **options):
    configs = [triton.Config({"BM": m, "BK": k}) for m, k in [(8, 64), (16, 128), (64, 64), *more]]
    tuner = triton.autotune(configs, key=["M", "N", "K"], **options)(product)

    def gemm(a, b, a_scale, b_scale, out):
        (m, k), n = a.shape, len(b)
        c = torch.zeros(m, n, device=a.device)
        launch = tuner[lambda x: (triton.cdiv(m, x["BM"]), triton.cdiv(n, 64), split)]
        launch(a, b, a_scale, b_scale, c, m, n, k, split)
        out.copy_(c)

    gemm.tuner = tuner
    return gemm


right = gemm_of()
right_split = gemm_of(split=2, reset_to_zero=["c"], cache_results=True)
no_reset = gemm_of(split=2)
bad_config = gemm_of([(64, 256)])
