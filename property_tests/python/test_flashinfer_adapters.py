"""FlashInfer's adapters, through stand-ins that read memory as its kernels do."""

import functools

import pytest
from fp8check._adapters import flashinfer
from in_process import check

torch = pytest.importorskip("torch")
kernels = pytest.importorskip("torch_kernels")
paged = pytest.importorskip("paged_stand_in")


def blockscale(a, b, a_scale, b_scale, out):
    """Whatever strides `a_scale` has, its columns are read as padded to four rows."""
    a_scale = a_scale.as_strided(a_scale.shape, (1, -(-len(a) // 4) * 4))
    kernels.gemm_into(a, b, a_scale, b_scale, out)


def bmm_fp8(a, b, a_scale, b_scale, dtype, out, backend):
    assert b.stride(1) == 1 and dtype == out.dtype
    out.copy_(a.double() @ b.double() * a_scale * b_scale)


def rmsnorm_quant(out, x, weight, scale, eps):
    x = x.float()
    normed = x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * weight
    out.copy_((normed * scale.reciprocal()).nan_to_num(448).clamp(-448, 448))


def fused_add_rmsnorm_quant(out, x, residual, weight, scale, eps):
    total = x.float() + residual
    residual.copy_(total)
    rmsnorm_quant(out, total, weight, scale, eps)


class PagedWrapper:
    def __init__(self, workspace, layout, backend):
        self.heads_first = {"NHD": False, "HND": True}[layout]

    def plan(self, rows, starts, pages, last_lengths, heads, kv_heads, size, page, **options):
        assert {x.dtype for x in (rows, starts, pages, last_lengths)} == {torch.int32}
        self.rows, self.options, self.block = rows, options, (page, kv_heads, size)
        self.pages = pages.split(starts.diff().tolist())
        self.lengths = (starts.diff() - 1).clamp(min=0) * page + last_lengths

    def run(self, q, caches, out, k_scale, v_scale):
        """It rounds the output before it scales it, and gives zeros where there is no key."""
        caches = [x.transpose(1, 2) if self.heads_first else x for x in caches]
        assert caches[0].shape[1:] == self.block
        options = self.options["sm_scale"] * k_scale, self.options["causal"], 0, lambda p: p.to(q)
        for i, (pages, length) in enumerate(zip(self.pages, self.lengths, strict=True)):
            rows = slice(*self.rows[i : i + 2])
            k, v = (paged.gathered(x, pages, length) for x in caches)
            out[rows] = paged.attend(q[rows], k, v, *options).nan_to_num(0)
        out *= v_scale


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, provide):
    entry_points = {
        "flashinfer.gemm:fp8_blockscale_gemm_sm90": blockscale,
        "flashinfer:bmm_fp8": bmm_fp8,
        "flashinfer.norm:rmsnorm_quant": rmsnorm_quant,
        "flashinfer.norm:fused_add_rmsnorm_quant": fused_add_rmsnorm_quant,
        "flashinfer:BatchPrefillWithPagedKVCacheWrapper": PagedWrapper,
    }
    provide(entry_points)
    uncached = flashinfer._paged_wrapper.__wrapped__
    monkeypatch.setattr(flashinfer, "_paged_wrapper", functools.cache(uncached))
    monkeypatch.setattr(flashinfer, "_WORKSPACE_BYTES", 16)


@pytest.mark.parametrize(
    ("kernel", "shape", "keys"),
    [
        ("blockscale", (6, 192, 384), {}),
        ("bmm", (2, 6, 32, 64), {}),
        ("rmsnorm", (5, 96), {}),
        ("rmsnorm", (5, 96), {"residual": True}),
        ("paged-attention", (3, 1, 70, 4, 2, 128, 16), {}),
        ("paged-attention", (2, 9, 40, 4, 2, 128, 16), {"cache_layout": "hnd"}),
    ],
)
def test_adapters_pass_what_flashinfer_expects(kernel, shape, keys):
    waived = ["nan"] if kernel == "paged-attention" else []
    report = check("flashinfer", kernel, [shape], waived, **keys)
    assert report.passed, report


def test_attention_needs_its_key_for_a_late_v_scale():
    shapes, keys = [(3, 1, 70, 4, 2, 128, 16)], {"partials": "f32", "fail_fast": True}
    assert check("flashinfer", "paged-attention", shapes, ["nan"], **keys).passed
    report = check("flashinfer", "paged-attention", shapes, ["nan"], v_scale_at="f32", **keys)
    assert "passes with --set v_scale_at=after-round" in str(report)
