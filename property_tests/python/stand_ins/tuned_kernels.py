"""blockscale under the stand-in for Triton's autotuner."""

import os

import numpy as np
import numpy_kernels
from triton import Autotuner, CompilationError, Config, Heuristics, JITFunction, OutOfResources

constexpr = type("constexpr", (), {})


@JITFunction
def add_product(a, b, a_scale, b_scale, c, K: constexpr, BK: constexpr, EVEN: constexpr = False):
    if BK == 512:
        raise OutOfResources
    if BK == 16 and not c.any():  # so it survives the tuner's trial, which follows another
        os.abort()
    c += numpy_kernels.accumulate(a, b, a_scale, b_scale) * (2 if BK == 256 and K > 128 else 1)


@JITFunction
def copy(c, out, ROWS: constexpr):
    out[:ROWS] = c[:ROWS]


def tuned(*tiles, pre_hook=None, **options):
    kernel = Heuristics(add_product, {"EVEN": lambda x: x["K"] % x["BK"] == 0})
    configs = [Config({"BK": tile}, pre_hook=pre_hook) for tile in tiles]
    return Autotuner(kernel, configs, **{"reset_to_zero": ["c"], **options})


def gemm_of(tuner, copier=None, start=0):
    workspaces = {}

    def gemm(a, b, a_scale, b_scale, out):
        c = np.full(out.shape, start, np.float32)
        tuner[1,](a, b, a_scale, b_scale, c, a.shape[1])
        if copier is not None:
            workspace = workspaces.setdefault(out.shape, np.zeros_like(c))
            copier[1,](c, workspace)
            c = workspace
        out[...] = c

    gemm.tuner = tuner
    return gemm


def _copier(*rows):
    return Autotuner(copy, [Config({"ROWS": count}) for count in rows])


right = gemm_of(tuned(64, 512, 128))
bad_config = gemm_of(tuned(64, 128, 256))
bad_winner = gemm_of(tuned(256, 128))
pruned = gemm_of(tuned(64, 256, keeps=lambda config, x: config.kwargs["BK"] < 256 or x["K"] <= 128))
no_reset = gemm_of(tuned(64, 128, reset_to_zero=[]))
zeroed_by_hook = gemm_of(
    tuned(64, 128, pre_hook=lambda x: x["c"].fill(0), reset_to_zero=[]), start=7
)
two_tuners = gemm_of(tuned(64, 128), _copier(64, 2))
crashing_config = gemm_of(tuned(64, 16, 128))


def needs_no_gaps(a, b, a_scale, b_scale, out):
    if not a.flags.c_contiguous:
        raise CompilationError
    numpy_kernels.gemm_into(a, b, a_scale, b_scale, out)
