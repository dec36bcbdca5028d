"""Times each function of fp8check.numerics beside numpy or torch, on 16 elements and on many."""

import timeit
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch
from fp8check import numerics

FP8, BF16, F32 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float32
RANDOM = np.random.default_rng(1)
Work = Callable[[], Any]
Row = tuple[str, Work, str, Work]  # a title and our work, then the peer's


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, F32) * 50


def cast_rows(rows: int, columns: int) -> Iterator[Row]:
    x = normal(rows, columns)

    def row(title: str, source: Any, to: Any) -> Row:
        given = x.astype(source)
        return title, lambda: numerics.cast(given, to), "ml_dtypes", lambda: given.astype(to)

    yield row("`cast`, f32 to e4m3", F32, FP8)
    yield row("`cast`, f64 to e4m3", np.float64, FP8)
    yield row("`cast`, bf16 to e4m3", BF16, FP8)
    yield row("`cast`, e4m3 to f32", FP8, F32)
    yield row("`cast`, f32 to bf16", F32, BF16)
    tensor, dtype = torch.from_numpy(x), torch.float8_e4m3fn
    title = "`cast` of a torch tensor, f32 to e4m3"
    yield title, lambda: numerics.cast(tensor, dtype), "torch", lambda: tensor.to(dtype)


def element_rows(rows: int, columns: int) -> Iterator[Row]:
    x, size = normal(rows, columns), min(columns, 128)
    first, second = x.astype(BF16), normal(rows, columns).astype(BF16)
    codes, scales = numerics.quantize(x, "group", size=size)

    def ulp_distance() -> Any:
        p, q = (y.view(np.int16).astype(np.int32) for y in (first, second))
        return np.abs(np.where(p < 0, -32768 - p, p) - np.where(q < 0, -32768 - q, q))

    def quantize() -> Any:
        groups = x.reshape(rows, -1, size)
        scale = np.maximum(np.abs(groups).max(2, keepdims=True), 1e-10) / 448
        return (groups / scale).clip(-448, 448).astype(FP8), scale

    def dequantize() -> Any:
        return codes.astype(F32).reshape(rows, -1, size) * scales[..., None]

    yield (
        "`ulp_distance` in bf16",
        lambda: numerics.ulp_distance(first, second),
        "numpy",
        ulp_distance,
    )
    yield "`quantize` by group", lambda: numerics.quantize(x, "group", size=size), "numpy", quantize
    yield (
        "`dequantize` by group",
        lambda: numerics.dequantize(codes, scales, "group", size=size),
        "numpy",
        dequantize,
    )
    yield "`to_layout`, transposed", lambda: numerics.to_layout(x, "transposed"), "numpy", x.T.copy
    scale_bytes = codes.view(np.uint8)

    def swizzle() -> Any:
        padded = np.pad(scale_bytes, ((0, -rows % 128), (0, 0)))
        return padded.reshape(-1, 4, 32, columns // 4, 4).transpose(0, 3, 2, 1, 4).copy()

    stored = swizzle().reshape(-1, columns)

    def unswizzle() -> Any:
        tiles = stored.reshape(-1, columns // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4)
        return tiles.reshape(-1, columns)[:rows]

    layout: numerics.Layout = "swizzle-128x4"
    yield "`to_layout`, swizzled", lambda: numerics.to_layout(scale_bytes, layout), "numpy", swizzle
    yield (
        "`from_layout`, swizzled",
        lambda: numerics.from_layout(stored, layout, x.shape),
        "numpy",
        unswizzle,
    )


def product_rows(m: int, n: int, k: int) -> Iterator[Row]:
    a, a_scale = numerics.quantize(normal(m, k), "group")
    b, b_scale = numerics.quantize(normal(n, k), "block")

    def mma() -> Any:
        return a.astype(np.float64) @ b.astype(np.float64).T

    def gemm() -> Any:
        x = a.astype(np.float64) * a_scale.repeat(min(k, 128), 1)
        w = b.astype(np.float64) * b_scale.repeat(min(n, 128), 0).repeat(min(k, 128), 1)
        return (x @ w.T).astype(BF16)

    yield "`mma` on sm_90", lambda: numerics.mma(a, b, arch="sm_90"), "numpy in f64", mma
    yield (
        "`gemm` on sm_90",
        lambda: numerics.gemm(a, b, a_scale, b_scale, arch="sm_90"),
        "numpy in f64",
        gemm,
    )


def attention_rows(length: int, heads: int, size: int) -> Iterator[Row]:
    q, k, v = (torch.randn(1, length, heads, size).to(torch.float8_e4m3fn) for _ in range(3))

    def sdpa() -> Any:
        wide = (x.double().transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*wide)

    peer = "torch SDPA in f64"
    yield "`attention`", lambda: numerics.attention(q, k, v, arch="sm_90"), peer, sdpa
    yield (
        "`attention` with a schedule",
        lambda: numerics.attention(q, k, v, arch="sm_90", schedule="built-in"),
        peer,
        sdpa,
    )


def cells_of(own: Work, peer: Work, calls: int) -> str:
    """Our time and our speed over the peer's. The two take turns, and the least time counts."""
    times = [[timeit.timeit(work, number=calls) / calls for work in (own, peer)] for _ in range(5)]
    ours, theirs = np.min(times, axis=0)
    shown = f"{ours * 1e6:,.0f} µs" if calls > 1 else f"{ours * 1e3:,.0f} ms"
    return f"{shown} | {theirs / ours:.2f}x"


def main() -> None:
    print("\n| Function | Peer | 16 elements | Our speed | Large input | Our speed |")
    print("|---|---|--:|--:|--:|--:|")
    for small, large in (
        (cast_rows(4, 4), cast_rows(4096, 4096)),
        (element_rows(4, 4), element_rows(4096, 4096)),
        (product_rows(4, 4, 4), product_rows(512, 4096, 4096)),
        (attention_rows(4, 1, 4), attention_rows(1024, 4, 128)),
    ):
        for (title, own, name, peer), (_, own_large, _, peer_large) in zip(
            small, large, strict=True
        ):
            cells = cells_of(own, peer, 300), cells_of(own_large, peer_large, 1)
            print("|", " | ".join((title, name, *cells)), "|", flush=True)


if __name__ == "__main__":
    main()
