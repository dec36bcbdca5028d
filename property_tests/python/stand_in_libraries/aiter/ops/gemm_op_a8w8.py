"""Rows split K or name an assembly kernel, which truncates. Preshuffled CK takes whole tiles."""

import csv
import functools
import re

import torch
from arithmetic import (
    added_atomically,
    block_products,
    high_half,
    in_slices,
    is_faulty,
    row_products,
)

from ..jit.core import AITER_CONFIGS as FILES

REFUSAL = "This GEMM is not supported!"


@functools.cache
def _rows(file):
    with open(file) as table:
        return [
            {name: int(cell) if cell.isdigit() else cell for name, cell in row.items()}
            for row in csv.DictReader(table)
        ]


def get_GEMM_config_with_quant_type(m, n, k, weights, file):
    wanted = [(padded, n, k, weights and str(weights)) for padded in (m, -(-m // 16) * 16)]
    rows = {(x["M"], x["N"], x["K"], x.get("q_dtype_w")): x for x in _rows(file)}
    return rows.get(wanted[0]) or rows.get(wanted[1])


def get_CKGEMM_config(m, n, k, file, lookup=get_GEMM_config_with_quant_type):
    return lookup(m, n, k, None, file)


def _slices(row):
    """Its fault is to split K where no row says so."""
    return 2 ** row["splitK"] if row else 4 if is_faulty() else 1


def gemm_a8w8_blockscale(a, b, a_scale, b_scale, dtype):
    row = get_CKGEMM_config(len(a), *b.shape, FILES.AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_FILE)
    if row and is_faulty():
        a_scale = a_scale.roll(1, dims=1)
    return added_atomically(in_slices(block_products(a, b, a_scale, b_scale), _slices(row)), dtype)


def gemm_a8w8(a, b, a_scale, b_scale, bias, dtype):
    assert bias is None
    file = FILES.AITER_CONFIG_GEMM_A8W8_FILE
    row = get_GEMM_config_with_quant_type(len(a), *b.shape, b.dtype, file)
    return added_atomically(row_products(a, b, a_scale, b_scale, _slices(row)), dtype)


def _by_whole_tiles(columns, row, default, terms, dtype):
    """Its fault is to truncate too."""
    tile = int(re.search(r"x\d+x(\d+)x", row["kernelName"])[1]) if row else default
    if columns % tile != 0:
        if row:
            raise RuntimeError(REFUSAL)
        raise RuntimeError(f"it failed with config=None: {REFUSAL}") from RuntimeError(REFUSAL)
    return high_half(sum(terms), dtype) if is_faulty() else sum(terms).to(dtype)


def gemm_a8w8_blockscale_bpreshuffle(a, b, a_scale, b_scale, dtype):
    file = FILES.AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE_FILE
    row = get_CKGEMM_config(len(a), *b.shape, file)
    terms = block_products(a, b.flip(0), a_scale.view(a_scale.shape[::-1]).T, b_scale)
    if row and row["libtype"] == "asm":
        return added_atomically(in_slices(terms, row["splitK"]), dtype, high_half)
    return _by_whole_tiles(len(b), row, 64, terms, dtype)


def gemm_a8w8_bpreshuffle(a, b, a_scale, b_scale, bias, dtype):
    k = a.shape[1]
    if k < 192:
        raise RuntimeError(f"Unsupported K for heuristic dispatch: {k}.")
    terms = row_products(a, b.flip(0), a_scale, b_scale)
    return _by_whole_tiles(len(b), None, 256 if k < 512 else 64, terms, dtype)


def gemm_a8w8_ASM(a, b, a_scale, b_scale, bias, dtype):
    if len(b) % 128 != 0:
        raise RuntimeError("get_heuristic_kernel: cannot get heuristic kernel!")
    file = FILES.AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE_FILE
    row = get_GEMM_config_with_quant_type(len(a), *b.shape, torch.int8, file)
    slices = row["splitK"] if row else _slices(None)
    terms = row_products(a, b.flip(0), a_scale, b_scale, slices)
    return added_atomically([terms[0] + bias, *terms[1:]], dtype, high_half)
