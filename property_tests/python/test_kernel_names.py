"""Paths get different names where their code differs, and nowhere else."""

import pytest
from fp8check._kernel_names import path_name, triton_name


def triton(k, **settings):
    lengths = {"K": k, "stride_am": k, "hidden": k, "GRID_MN": 7 * k, "sm_scale": k**-0.5}
    return triton_name("gemm", {}, {**lengths, "BLOCK_K": 128, **settings}, {3, k})


def test_constexprs_that_follow_a_length_make_no_path():
    assert {triton(k) for k in (2, 16, 128, 129, 4096, 7168)} == {"gemm(BLOCK_K=128)"}
    assert {triton(k, SPLITK_BLOCK_SIZE=k // 2) for k in (600, 1001, 7168)} == {triton(2)}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("BLOCK_K", [64, 128, 192, 1024]),
        ("BM", [16, 128]),
        ("EVEN_K", [True, False]),
        ("MODE", [0, 1, 2]),
        ("num_warps", [4, 8]),
        ("ACTIVATION", ["silu", "gelu", None, abs]),
    ],
)
def test_a_setting_makes_a_path(name, values):
    assert len({triton(128, **{name: value}) for value in values}) == len(values)


HELPERS = [
    "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>(int)",
    "void at::native::(anonymous namespace)::CatArrayBatchedCopy<float, unsigned int, 2>(float*)",
    "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float> >(at::native::ReduceOp)",
    "Memcpy DtoD (Device -> Device)",
]


def test_torchs_helpers_make_no_path():
    assert path_name([], ["nvjet_tst_64x8_64x16_1x2", *HELPERS], ()) == "nvjet_tst_64x8_64x16_1x2"
    assert path_name([], HELPERS[:1], ()) == path_name([], HELPERS[1:], ()) == "torch operations"


def test_a_template_keeps_its_tiles_and_drops_its_lengths():
    symbol = "void deep_gemm::fp8_gemm<7168u, 200u, 128u, 112u, true>(float*, cute::tuple<int>)"
    assert path_name([], [symbol], {200, 7168, 128}) == "fp8_gemm<_,_,128,112,true>"


def test_long_names_are_cut_and_stay_apart():
    symbols = [f"void cutlass::kernel<{'cute::Layout, ' * 200}{stages}>(int)" for stages in (3, 4)]
    first, second = (path_name([], [symbol], ()) for symbol in symbols)
    assert first != second and len(first) <= 100
