"""The real FMS on the CPU, and stand-ins that read memory as aiter does."""

import sys
import types

import fp8check
import pytest
from in_process import check

torch = pytest.importorskip("torch")

F16 = dict.fromkeys(["q_dtype", "dequantize", "p_dtype", "out_dtype"], "f16")


@pytest.fixture
def fms():
    return pytest.importorskip("fms_mo.aiu_addons.fp8.fp8_attn")


def codes(values):
    return torch.tensor(values).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("impl", "kernel", "shape", "keys"),
    [
        ("fms", "attention", (2, 40, 90, 4, 2, 64), {}),
        (
            "fms",
            "attention",
            (2, 1, 600, 2, 1, 128),
            {**F16, "score_dtype": "f16", "causal": False},
        ),
        ("fms-scaled-bmm", "attention", (1, 20, 70, 4, 2, 128), {}),
        ("fms", "paged-attention", (3, 5, 140, 4, 2, 128, 64), {}),
        ("fms", "paged-attention", (2, 9, 7, 2, 1, 64, 64), F16),
        ("fms", "paged-store", (3, 70, 2, 64, 64), {}),
        ("fms", "paged-store", (2, 5, 2, 64, 64), {"x_dtype": "f16"}),
    ],
)
def test_fms_keeps_the_contract(fms, impl, kernel, shape, keys):
    report = check(impl, kernel, [shape], **keys)
    assert report.passed, report


def test_fms_math_rounds_its_scores(fms):
    report = check("fms", "attention", [(1, 4, 90, 2, 1, 64)], causal=False, score_dtype="f32")
    assert any("offset" in case["name"] and case["verdict"] == "fail" for case in report.cases)


def test_fms_stores_through_bf16(fms):
    x = torch.full((1, 1, 1, 1), 3.1875, dtype=torch.bfloat16)
    cache, scale = codes([0.0] * 64).view(1, 64, 1, 1), torch.tensor([2.999])
    stored, _ = torch.ops.spyre.scaled_paged_attn_store(
        x, x, cache, cache, scale, scale, torch.tensor([[-1]])
    )
    assert (x.float() / scale).to(torch.float8_e4m3fn).item() == 1.125
    assert stored[0, 63].item() == 1  # and -1 is the last slot


def test_fms_refuses_an_empty_sequence(fms):
    cache, one = codes([1.0] * 64).view(1, 64, 1, 1), torch.ones(1)
    zero = torch.zeros(1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="non-empty"):
        torch.ops.spyre.scaled_paged_attn_compute(
            torch.ones(1, 1, 1, 1), cache, cache, one, one, 1.0, zero, zero, zero[None]
        )


def test_fms_math_is_causal_from_the_top_left(fms):
    values = fms._construct_fp8_cache(codes([1.0, 3.0]).view(1, 1, 2, 1), torch.ones(1))
    query = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16)
    out = fms._math_fp8_compute_op(query, values, values, 1, 1, 0.0, None, is_causal_mask=True)
    assert out.item() == 1  # the paged form gives 2


def attend(q, k, v, scales, softmax_scale, causal, window_size):
    """One sequence, with FlashAttention's conventions and unlifted e4m3 weights."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    dq, dk, dv = (x.double().repeat_interleave(q.shape[1] // len(x))[:, None, None] for x in scales)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (side if side >= 0 else len(k) + len(q) for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    x = torch.einsum("ihd,jhd->hij", q, k) * dq * dk * softmax_scale
    x = torch.nn.functional.pad(x.masked_fill(hidden, -torch.inf), (0, 1), value=-1e300)
    p = (x - x.amax(-1, keepdim=True)).exp()[..., :-1]
    out = p.float().to(torch.float8_e4m3fn).double() @ v.transpose(0, 1)
    return (out * dv / p.sum(-1, keepdim=True).clamp(min=1)).transpose(0, 1).float()


def prefill(q, k, v, softmax_scale, causal, window_size, q_descale, k_descale, v_descale):
    assert q_descale.shape == k_descale.shape == v_descale.shape == (len(k), k.shape[2])
    batch = zip(q, k, v, zip(q_descale, k_descale, v_descale, strict=True), strict=True)
    return torch.stack([attend(*one, softmax_scale, causal, window_size) for one in batch])


def decode(q, k_cache, v_cache, cache_seqlens, page_table, **options):
    rows = []
    for i, length in enumerate(cache_seqlens):
        k, v = (x.float()[page_table[i]].flatten(0, 1)[None, :length] for x in (k_cache, v_cache))
        own = {name: x[i, None] if torch.is_tensor(x) else x for name, x in options.items()}
        rows.append(prefill(q[i, None], k, v, **own))
    return torch.cat(rows)


@pytest.mark.parametrize(
    ("impl", "kernel", "shape", "keys"),
    [
        ("aiter-triton", "attention", (2, 9, 40, 4, 2, 32), {"causal": True, "window": 20}),
        ("aiter-triton", "attention", (2, 9, 40, 4, 2, 32), {"scales": "tensor", "window": 5}),
        ("aiter-triton", "paged-attention", (3, 2, 70, 4, 2, 32, 16), {"prescale": "none"}),
    ],
)
def test_adapter_passes_what_its_library_expects(monkeypatch, impl, kernel, shape, keys):
    aiter = types.SimpleNamespace(flash_attn_func=prefill, flash_attn_with_kvcache=decode)
    monkeypatch.setitem(sys.modules, "aiter.ops.triton.attention.mha_v3", aiter)
    report = check(impl, kernel, [shape], **keys)
    assert report.passed, report


def lifted(lift, q, k, v, q_scale, k_scale, v_scale, softmax_scale):
    """One KV head, in tiles of 32 keys. With no `lift`, each tile's largest weight goes to 448."""
    x = torch.einsum("bihd,bjd->bihj", q.double(), k[:, :, 0].double())
    x = x * (q_scale.double() * k_scale.double() * softmax_scale).view(-1, 1, 1, 1)
    p = (x - x.amax(-1, keepdim=True)).exp()
    cast = []
    for tile in p.split(32, -1):
        factor = lift or 448 / tile.amax(-1, keepdim=True).clamp(min=1e-30)
        cast.append((tile * factor).float().to(torch.float8_e4m3fn).double() / factor)
    out = torch.einsum("bihj,bjd->bihd", torch.cat(cast, -1), v[:, :, 0].double())
    return (out * v_scale.view(-1, 1, 1, 1) / p.sum(-1, keepdim=True)).float().bfloat16()


def check_lifted(fn, **keys):
    options = {"arch": "cpu", "level": "quick", "framework": "torch", "scales": "sequence", **keys}
    return fp8check.check(fn, kernel="attention", shapes=[(2, 3, 200, 2, 1, 64)], **options)


def with_lift(lift):
    def kernel(q, k, v, q_scale, k_scale, v_scale, softmax_scale):
        return lifted(lift, q, k, v, q_scale, k_scale, v_scale, softmax_scale)

    return kernel


@pytest.mark.parametrize("lift", [128, 200, 240, 256, 448, None])
def test_a_safe_lift_needs_no_key(lift):
    report = check_lifted(with_lift(lift))
    assert report.passed, report


def test_unlifted_weights_must_be_declared():
    report = check_lifted(with_lift(1))
    assert report.verdict == "fail"
    assert "p_scale=1" in str(report)
    assert check_lifted(with_lift(1), p_scale=1).passed


def test_a_function_that_takes_p_scale_gets_a_safe_one():
    given = set()

    def kernel(q, k, v, q_scale, k_scale, v_scale, softmax_scale, p_scale):
        given.add(p_scale)
        return lifted(p_scale, q, k, v, q_scale, k_scale, v_scale, softmax_scale)

    assert check_lifted(kernel).passed
    assert given == {256}
