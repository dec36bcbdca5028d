"""What the other GEMMs' adapters hand to stand-ins that read memory as their libraries do."""

import fp8check
import in_process
import pytest
from fp8check import _adapters

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # its threads spin while they wait, and these tensors are small


def product(a, b, a_scale=1, b_scale=1, bias=None):
    total = (a.double() * a_scale) @ (b.double() * b_scale).mT
    return total if bias is None else total + bias


def e8m0(scales, rows, columns, operand):
    values = torch.where(scales == 255, torch.nan, 2.0 ** (scales.double() - 127))
    values = values.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return values[: operand.shape[0], : operand.shape[1]]


def a8w8(a, b, a_scale, b_scale, bias, dtype):
    return product(a, b, a_scale, b_scale, bias).to(dtype)


def batched(a, b, a_scale, b_scale, bias, dtype):
    assert b_scale.shape == (len(b), 1, b.shape[1]) and bias.shape == b_scale.shape
    return a8w8(a, b, a_scale, b_scale.mT, bias, dtype)


def after_round(fn):
    def late(a, b, a_scale, b_scale, bias, dtype, **out):
        (y,) = out.values()
        y.copy_(fn(a, b, a_scale, b_scale, bias * 0, dtype) + bias)

    return late


def group32(a, b, a_scale, b_scale, dtype, y, weight_group_rows):
    a_scale = e8m0(a_scale.view(torch.uint8), 1, 32, a)
    y.copy_(product(a, b, a_scale, e8m0(b_scale.view(torch.uint8), weight_group_rows, 32, b)))


def deepgemm(a, b, out):
    def unpacked(codes, words):
        assert len(words) == len(codes) and words.stride() == (1, -(-len(codes) // 4) * 4)
        scales = torch.stack([words >> shift & 255 for shift in (0, 8, 16, 24)], dim=2)
        return e8m0(scales.flatten(1), 1, 128, codes)

    out.copy_(product(a[0], b[0], unpacked(*a), unpacked(*b)))


def scaled_mm(
    a, b, a_scale, b_scale, bias=None, gain=None, out_dtype=None, *, out, use_fast_accum=False
):
    def unswizzled(scales, codes):
        tiles = scales.view(torch.uint8).view(-(-len(codes) // 128), -1, 32, 4, 4)
        return e8m0(tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1), 1, 32, codes)

    if a_scale.element_size() == 1:
        a_scale, b_scale = unswizzled(a_scale, a), unswizzled(b_scale, b.T)
    elif a_scale.dim() == 2:
        assert a_scale.shape == (len(a), 1) and b_scale.shape == (1, b.shape[1])
        b_scale = b_scale.T
    total = product(a, b.T, a_scale, b_scale, bias)
    out.copy_(total if gain is None else (total * gain).clamp(-448, 448))


BASIC = "aiter.ops.triton.gemm.basic"
ENTRY_POINTS = {
    "aiter:gemm_a8w8": a8w8,
    "aiter:gemm_a8w8_bpreshuffle": lambda a, b, *rest: a8w8(a, b.flip(0), *rest),
    "aiter:batched_gemm_a8w8_CK": batched,
    "aiter.ops.shuffle:shuffle_weight": lambda weight, layout: weight.flip(0),
    f"{BASIC}.gemm_a8w8:gemm_a8w8": after_round(a8w8),
    f"{BASIC}.gemm_a8w8_per_token_scale:gemm_a8w8_per_token_scale": (
        lambda a, b, a_scale, b_scale, dtype, y: y.copy_(product(a, b, a_scale, b_scale))
    ),
    "aiter.ops.triton.gemm.batched.batched_gemm_a8w8:batched_gemm_a8w8": after_round(batched),
    f"{BASIC}.gemm_a16w16:gemm_a16w16": (
        lambda a, b, bias, dtype, y: y.copy_(product(a, b, bias=bias))
    ),
    f"{BASIC}.gemm_a16w16_atomic:gemm_a16w16_atomic": lambda a, b, dtype, y: y.add_(product(a, b)),
    f"{BASIC}.gemm_a8w8_blockscale_group32:gemm_a8w8_blockscale_group32": group32,
    "deep_gemm:fp8_gemm_nt": deepgemm,
}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, provide):
    provide(ENTRY_POINTS)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


@pytest.mark.parametrize(
    ("kernel", "name", "keys"),
    [
        ("a8w8", "torch", {"bias": True}),
        ("a8w8", "torch", {"b_scale_per": "tensor"}),
        ("a8w8", "torch", {"a_scale_per": "tensor", "b_scale_per": "tensor"}),
        (
            "a8w8",
            "torch",
            {"a_scale_per": "tensor", "b_scale_per": "tensor", "out_dtype": "e4m3fn"},
        ),
        ("a8w8", "aiter", {"bias": True, "a_dtype": "int8"}),
        ("a8w8", "aiter-bpreshuffle", {}),
        ("a8w8", "aiter-batched", {"bias": True}),
        ("a8w8", "aiter-triton", {"bias": True, "bias_add": "after-round"}),
        ("a8w8", "aiter-triton-per-token", {}),
        ("a8w8", "aiter-triton-batched", {"bias": True}),
        ("a16w16", "torch", {"batched": True}),
        ("a16w16", "aiter-triton", {"bias": True}),
        ("a16w16", "aiter-triton-atomic", {}),
        ("mxfp8", "torch", {}),
        ("mxfp8", "aiter-triton", {}),
        ("mxfp8", "aiter-triton", {"block": "1x32"}),
        ("blockscale", "deepgemm-ue8m0", {}),
    ],
)
def test_adapters_prepare_their_tensors(kernel, name, keys):
    adapter = _adapters.find(name, kernel)
    contract = {**adapter.default_keys(), **keys}
    report = fp8check.assert_conforms(
        adapter.fn, kernel=kernel, arch="cpu", shapes=[(6, 144, 640)], **contract
    )
    assert {case["verdict"] for case in report.cases} == {"pass"}


@pytest.mark.parametrize(
    ("kernel", "name"),
    [("mxfp8", "torch"), ("mxfp8", "aiter-triton"), ("blockscale", "deepgemm-ue8m0")],
)
def test_a_library_that_misreads_a_scale_byte_fails(kernel, name, monkeypatch):
    def second_as_first(scales, *rest, right=e8m0):
        return right(torch.cat([scales[:, :1], scales[:, :1], scales[:, 2:]], dim=1), *rest)

    monkeypatch.setitem(globals(), "e8m0", second_as_first)
    report = in_process.check(name, kernel, [(6, 144, 640)], fail_fast=True)
    assert any(case["verdict"] == "fail" and case["wrong"] > 0 for case in report.cases)


@pytest.mark.parametrize("a_block_rows", [1, 128])
@pytest.mark.parametrize("name", ["torch", "torch-functional"])
def test_torch_takes_rows_of_weight_scales(name, a_block_rows, monkeypatch):
    def in_memory(scale, by_row, codes, padding):
        """As cuBLASLt reads it, whatever its strides say."""
        rows, groups = len(codes), -(-codes.shape[1] // 128)
        if by_row:
            found = scale.as_strided((rows, groups), (1, rows))
        else:
            found = scale.as_strided((-(-rows // 128), groups), (groups + -groups % padding, 1))
        found = found.repeat_interleave(1 if by_row else 128, 0).repeat_interleave(128, 1)
        return found[:rows, : codes.shape[1]]

    def multiplied(a, b, a_scale, b_scale, padding):
        of_a = in_memory(a_scale, a_block_rows == 1, a, padding)
        return product(a, b.T, of_a, in_memory(b_scale, True, b.T, padding))

    def functional(a, b, a_scale, a_recipe, b_scale, b_recipe, output_dtype):
        assert (a_recipe.name, b_recipe.name) == (f"BlockWise{a_block_rows}x128", "BlockWise1x128")
        return multiplied(a, b, a_scale, b_scale, 4).to(output_dtype)

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", functional)
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda *tensors, out_dtype, out: out.copy_(multiplied(*tensors, 1))
    )
    keys = {"block": "1x128", "a_block_rows": a_block_rows}
    assert in_process.check(name, "blockscale", [(132, 16, 384)], **keys).passed
