"""The checker's bit-exact references, as plain functions. See docs/numerics.md.

    >>> from fp8check import numerics
    >>> numerics.cast([1.3, 500.0], "e4m3fn", saturate=True)
    array([1.25, 448], dtype='float8_e4m3fn')

Every function takes numpy arrays, torch tensors on any device, lists or numbers, and computes on
the CPU. A result has the framework and device of the first input. A dtype is a name such as
"e4m3fn" or "bf16", or a dtype of torch, numpy or ml_dtypes. A bad value raises fp8check.Error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from . import _core
from ._arrays import Arrays, Numpy, arch_of, arrays_of, dtype_name, pack
from ._keys import key_texts

__all__ = [
    "GemmSchedule",
    "Quantized",
    "attention",
    "cast",
    "dequantize",
    "from_layout",
    "gemm",
    "mma",
    "quantize",
    "to_layout",
    "ulp_distance",
]

Array: TypeAlias = Any  # torch is optional, so its type cannot be named here
Dtype: TypeAlias = Any
Rounding: TypeAlias = Literal["nearest-even", "nearest-away", "toward-zero", "up", "down"]
Granularity: TypeAlias = Literal["tensor", "token", "channel", "group", "block", "mx"]
Layout: TypeAlias = Literal[
    "row-major",
    "transposed",
    "tma-aligned",
    "packed-ue8m0",
    "swizzle-128x4",
    "aiter-shuffle",
    "preshuffle-16x16",
]


class Quantized(NamedTuple):
    """A tensor is about `codes * scales`."""

    codes: Array
    scales: Array


@dataclass(frozen=True, kw_only=True)
class GemmSchedule:
    """How a GEMM kernel orders its arithmetic. What is left out is as the arch's usual kernels do.

    docs/numerics.md explains each field.
    """

    unit: str | None = None
    promote_every: int | None = None
    scale_at: Literal["promotion", "split", "end"] | None = None
    scale_order: Literal["product", "a-first", "b-first"] = "product"
    fma: bool | None = None
    k_per_split: int = 0
    reduction: Literal["in-order", "neighbours", "halves"] = "in-order"
    partials: Literal["f32", "bf16", "f16"] = "f32"
    bias_first: bool = False


def cast(
    x: Array, dtype: Dtype, *, saturate: bool = False, rounding: Rounding = "nearest-even"
) -> Array:
    """Rounds each element once to a floating-point format.

    With `saturate`, overflow and Inf give the largest finite value. Without it they give Inf, or
    NaN in a format that has no Inf, as ml_dtypes does.
    """
    return _like(x, _core.cast(_packed("x", x), dtype_name(dtype), bool(saturate), rounding))


def ulp_distance(first: Array, second: Array, dtype: Dtype = None) -> Array:
    """How many steps of a format lie between the elements of two arrays of one shape, as f64.

    Both are first rounded to `dtype`, which by default is the narrower of theirs. +0 equals -0, any
    NaN equals any other, and a NaN is infinitely far from a number.
    """
    packed = _packed("first", first), _packed("second", second)
    return _like(first, _core.ulp_distance(*packed, _name_if_given(dtype)))


def quantize(
    x: Array,
    by: Granularity,
    *,
    dtype: Dtype = "e4m3fn",
    size: int | None = None,
    recipe: str | None = None,
    scale_dtype: Dtype = None,
    scale: Array = None,
    **recipe_parameters: Any,
) -> Quantized:
    """Gives FP8 codes and their scales, with the bits of a library's quantizer.

    One scale covers the "tensor", a "token" (a row), a "group" of `size` elements of a row, a square
    "block" of that side, or 32 elements for "mx". `size` is 128 by default. `scale` is a static
    scale for the tensor. docs/quantizers.md lists the recipes, and parameters such as `floor`.
    """
    codes, scales = _core.quantize(
        _packed("x", x),
        by,
        dtype_name(dtype),
        _length(size),
        recipe or "",
        _name_if_given(scale_dtype),
        None if scale is None else _packed("scale", scale),
        key_texts(recipe_parameters),
    )
    return Quantized(_like(x, codes), _like(x, scales))


def dequantize(
    codes: Array, scales: Array, by: Granularity, *, size: int | None = None, dtype: Dtype = "f32"
) -> Array:
    """Multiplies each code by its scale. `by` and `size` are those that `quantize` was given.

    The product is taken in f32 and rounded to `dtype`. For f64, it is taken in f64.
    """
    packed = _packed("codes", codes), _packed("scales", scales)
    return _like(codes, _core.dequantize(*packed, by, _length(size), dtype_name(dtype)))


def to_layout(matrix: Array, layout: Layout) -> Array:
    """Stores scales or weights [..., rows, columns] as a kernel wants them."""
    return _like(matrix, _core.to_layout(_packed("matrix", matrix), layout))


def from_layout(stored: Array, layout: Layout, shape: Sequence[int]) -> Array:
    """Undoes `to_layout`. `shape` ends in the rows and columns of the matrix."""
    if len(shape) < 2:
        raise _core.Error(f"shape={shape} must give the rows and the columns")
    return _like(stored, _core.from_layout(_packed("stored", stored), layout, shape[-2], shape[-1]))


def mma(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    arch: str | None = None,
    unit: str | None = None,
    a_scale: Array = None,
    b_scale: Array = None,
    operand_dtype: Dtype = None,
) -> Array:
    """Gives `c + a @ b.T` as one chain of the arch's matrix instruction computes it.

    `a` is [..., M, K] and `b` is [..., N, K]. `unit` names another instruction than the fastest,
    such as "mma.sync". Operands of f32 or f64 must hold exact values of `operand_dtype`, which by
    default is the arch's e4m3. With no `arch`, the GPU that holds `a` decides.
    """
    tensors = _all_packed({"a": a, "b": b}, c=c, a_scale=a_scale, b_scale=b_scale)
    return _like(a, _core.mma(tensors, _arch(arch, a), unit or "", _name_if_given(operand_dtype)))


def gemm(
    a: Array,
    b: Array,
    a_scale: Array = None,
    b_scale: Array = None,
    *,
    arch: str | None = None,
    size: int | None = None,
    bias: Array = None,
    out_dtype: Dtype = "bf16",
    schedule: GemmSchedule | None = None,
    operand_dtype: Dtype = None,
) -> Array:
    """Gives `(a * a_scale) @ (b * b_scale).T + bias` with the bits of a kernel on the arch.

    `a` is [..., M, K] and `b` is [N, K]. The shapes of the scales say what each covers: a tensor, a
    row, or groups or blocks of 128, 64 or 32. `size` states that length, so that it is checked.
    `arch` and `operand_dtype` are as for `mma`.
    """
    if not isinstance(schedule, GemmSchedule | None):
        raise _core.Error("schedule= takes a numerics.GemmSchedule")
    tensors = _all_packed({"a": a, "b": b}, a_scale=a_scale, b_scale=b_scale, bias=bias)
    out, operands = dtype_name(out_dtype), _name_if_given(operand_dtype)
    return _like(a, _core.gemm(tensors, _length(size), _arch(arch, a), out, schedule, operands))


def attention(
    q: Array,
    k: Array,
    v: Array,
    q_scale: Array = None,
    k_scale: Array = None,
    v_scale: Array = None,
    *,
    arch: str | None = None,
    causal: bool | Literal["top-left"] = False,
    window: int | None = None,
    softmax_scale: float | None = None,
    q_lens: Array = None,
    k_lens: Array = None,
    p_dtype: Dtype = None,
    p_scale: float | Literal["per-tile"] | None = None,
    out_dtype: Dtype = None,
    schedule: str | None = None,
    operand_dtype: Dtype = None,
    **keys: Any,
) -> Array:
    """Gives attention for `q` [B, Sq, Hq, D] over FP8 `k` and `v` [B, Sk, Hkv, D].

    With a `schedule`, such as "tile:32,splits:16", it has the bits of a kernel that follows it. With
    none, the softmax weights are cast to `p_dtype` and all else is done in f64. The other options
    are the contract keys of docs/attention.md. `arch` and `operand_dtype` are as for `mma`.
    """
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    tensors = _all_packed({"q": q, "k": k, "v": v}, **scales, q_lens=q_lens, k_lens=k_lens)
    softmax_scale = None if softmax_scale is None else float(softmax_scale)
    keys.update(causal=causal, window=window, softmax_scale=softmax_scale, p_scale=p_scale)
    keys.update(out_dtype=out_dtype, schedule=schedule)
    weights, operands = _name_if_given(p_dtype), _name_if_given(operand_dtype)
    return _like(q, _core.attention(tensors, _arch(arch, q), weights, operands, key_texts(keys)))


def _framework(value: Array) -> Arrays:
    return arrays_of(value) or Numpy()


def _packed(name: str, value: Array) -> "_core._Packed":
    is_plain = isinstance(value, int | float | list | tuple | np.generic)
    return pack(name, np.asarray(value) if is_plain else value)


def _all_packed(operands: dict[str, Array], **optional: Array) -> "dict[str, _core._Packed]":
    given = operands | {name: value for name, value in optional.items() if value is not None}
    return {name: _packed(name, value) for name, value in given.items()}


def _like(value: Array, packed: "_core._Packed") -> Array:
    return _framework(value).from_bytes(*packed)


def _length(size: int | None) -> int | None:
    if size is not None and not isinstance(size, int | np.integer):
        raise _core.Error(f"size={size!r} must be one whole number, such as 128")
    return size


def _name_if_given(dtype: Dtype) -> str | None:
    return None if dtype is None else dtype_name(dtype)


def _arch(arch: str | None, value: Array) -> str:
    return arch or arch_of(_framework(value).gpu())
