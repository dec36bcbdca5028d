"""vLLM's attention, scaled GEMM and quantizers, through stand-ins that take tensors as they do."""

import collections
import contextlib
import functools
import types

import fp8check
import pytest
from fp8check._adapters import vllm_quant
from in_process import check

torch = pytest.importorskip("torch")
paged = pytest.importorskip("paged_stand_in")

E4M3 = torch.float8_e4m3fn
QUANTIZATION = "vllm.model_executor.layers.quantization"
GroupShape = collections.namedtuple("GroupShape", "row col")


def unified_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, **options):
    given = types.SimpleNamespace(**options)
    assert given.kv_quant_mode == "fp8" and given.softcap == 0
    assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q.diff().max() <= given.max_seqlen_q
    assert seqused_k.max() <= given.max_seqlen_k
    scratch = given.softmax_segm_output.shape
    assert scratch[1:3] == (q.shape[1], given.num_par_softmax_segments) and scratch[3] >= q.shape[2]
    assert given.softmax_segm_max.shape == given.softmax_segm_expsum.shape == scratch[:3]
    assert given.max_seqlen_q > 1 or scratch[0] >= len(q), "a small decode batch is split"
    masks = given.causal, given.window_size[0] + 1
    for i, length in enumerate(seqused_k):
        rows = slice(*cu_seqlens_q[i : i + 2])
        keys, values = (paged.gathered(x, block_table[i], length) for x in (k, v))
        if q.dtype == E4M3:
            scale = given.q_descale.double() * given.k_descale * given.softmax_scale
            lifted = paged.attend(q[rows], keys, values, scale, *masks, lifted_by_256)
            out[rows] = lifted * given.v_descale
        else:
            keys, values = (keys * given.k_descale).to(q), (values * given.v_descale).to(q)
            scale = given.softmax_scale
            out[rows] = paged.attend(q[rows], keys, values, scale, *masks, lambda p: p.to(q))


def lifted_by_256(weights):
    return (weights * 256).to(E4M3).float() / 256


def triton_scaled_mm(a, weight, a_scale, b_scale, out_dtype, bias):
    a_scale, b_scale = (x.view(-1, 1) if x.dim() == 1 else x for x in (a_scale, b_scale))
    assert a_scale.shape in ((1, 1), (len(a), 1))
    assert b_scale.shape in ((1, 1), (weight.shape[1], 1))
    total = a.double() @ weight.double() * a_scale * b_scale.T
    return (total if bias is None else total + bias).to(out_dtype)


def to_codes(x, scale):
    return (x / scale).clamp(-448, 448).to(E4M3)


def floored(amax):
    return (amax / 448).clamp(min=1 / (448 * 512))


class QuantFP8:
    configs = ()

    def __init__(self, static, group_shape, use_ue8m0=True, compile_native=True):
        assert self.configs, "the current vLLM config is not set"
        self.static, self.shape, self.use_ue8m0 = static, group_shape, use_ue8m0

    def forward_native(self, x, scale=None):
        assert self.static == (scale is not None)
        if self.shape.col > 0:
            groups = x.float().unflatten(1, (-1, self.shape.col))
            scale = floored(groups.abs().nan_to_num(0, torch.inf).amax(2, keepdim=True))
            scale = scale.log2().ceil().exp2() if self.use_ue8m0 else scale
            return to_codes(groups, scale).flatten(1), scale[..., 0]
        if scale is None:
            amax = x.float().abs().amax(1, keepdim=True)
            scale = floored(amax if self.shape.row == 1 else amax.amax(0))
        return to_codes(x.float() * scale.reciprocal(), 1), scale


@contextlib.contextmanager
def set_current_vllm_config(config):
    QuantFP8.configs = (config,)
    yield
    QuantFP8.configs = ()


def silu_groups(x, group, silu_dtype=torch.float32, product_dtype=torch.float32):
    """With the amax of each group, which ignores NaN."""
    gate, up = x.float().chunk(2, dim=1)
    silu = (gate / (1 + (-gate).exp())).to(silu_dtype)
    groups = (silu * up).to(product_dtype).float().unflatten(1, (-1, group))
    return groups, groups.abs().nan_to_num(0, torch.inf).amax(2, keepdim=True)


def saturated(groups, scale):
    return to_codes((groups / scale).nan_to_num(448), 1).flatten(1)


def column_major(scale):
    return scale.T.contiguous().T


def silu_packed(x, group, out):
    assert x.is_contiguous()
    groups, amax = silu_groups(x, group, product_dtype=torch.bfloat16)
    exponents = (amax / 448).clamp(min=1e-10).log2().ceil()
    out.copy_(saturated(groups, exponents.exp2()))
    scale = (exponents[..., 0] + 127).clamp(max=255).byte()
    words = torch.nn.functional.pad(scale, (0, -scale.shape[1] % 4)).view(torch.int32)
    return out, column_major(words)


def silu_column_major(x, use_ue8m0):
    assert len(x) % 128 == 0
    groups, amax = silu_groups(x.as_strided(x.shape, (x.shape[1], 1)), 128, x.dtype, x.dtype)
    scale = amax.clamp(min=1e-10) * (1 / 448)
    scale = scale.log2().ceil().exp2() if use_ue8m0 else scale
    return saturated(groups, scale), column_major(scale[..., 0])


def silu_per_block(x, group, quant_dtype, scale_ub, is_scale_transposed):
    assert x.is_contiguous() and quant_dtype == E4M3 and scale_ub is None
    groups, amax = silu_groups(x, group)
    scale = floored(amax)[..., 0]
    return saturated(groups, scale[..., None]), column_major(
        scale
    ) if is_scale_transposed else scale


ENTRY_POINTS = {
    "vllm.v1.attention.ops.triton_unified_attention:unified_attention": unified_attention,
    "vllm.v1.kv_cache_interface:KVQuantMode": types.SimpleNamespace(FP8_PER_TENSOR="fp8"),
    f"{QUANTIZATION}.compressed_tensors.triton_scaled_mm:triton_scaled_mm": triton_scaled_mm,
    "vllm.config:VllmConfig": object,
    "vllm.config:set_current_vllm_config": set_current_vllm_config,
    f"{QUANTIZATION}.input_quant_fp8:QuantFP8": QuantFP8,
    f"{QUANTIZATION}.utils.quant_utils:GroupShape": GroupShape,
    f"{QUANTIZATION}.utils.fp8_utils:silu_mul_quant_fp8_packed_triton": silu_packed,
    f"{QUANTIZATION}.utils.fp8_utils:silu_mul_per_token_group_quant_fp8_colmajor": silu_column_major,
    "vllm._custom_ops:silu_and_mul_per_block_quant": silu_per_block,
}


@pytest.fixture(autouse=True)
def compiled(monkeypatch, provide):
    """The names of what was handed to torch.compile, which would take seconds for each."""
    names = []
    provide(ENTRY_POINTS)
    monkeypatch.setattr(torch, "compile", lambda fn, **options: names.append(fn.__name__) or fn)
    uncached = vllm_quant._quant_fp8.__wrapped__
    monkeypatch.setattr(vllm_quant, "_quant_fp8", functools.cache(uncached))
    return names


DECODE, PREFILL = (3, 1, 70, 4, 2, 40, 16), (3, 9, 40, 4, 2, 32, 16)


@pytest.mark.parametrize(
    ("impl", "kernel", "shape", "keys"),
    [
        ("vllm-triton", "paged-attention", DECODE, {}),
        ("vllm-triton", "paged-attention", PREFILL, {"q_lens": True, "cache_layout": "hnd"}),
        ("vllm-triton-fp8-q", "paged-attention", PREFILL, {"window": 20}),
        ("vllm-triton-fp8-q", "paged-attention", PREFILL, {"causal": False, "q_lens": True}),
        ("vllm-triton", "a8w8", (6, 40, 96), {"bias": True}),
        ("vllm-triton", "a8w8", (6, 40, 96), {"a_dtype": "int8", "b_scale_per": "tensor"}),
        ("vllm-packed", "silu-mul", (5, 640), {}),
        ("vllm-column-major", "silu-mul", (128, 256), {}),
        ("vllm-column-major", "silu-mul", (128, 128), {"recipe": "vllm-triton-ue8m0"}),
        ("vllm-per-block", "silu-mul", (5, 256), {}),
        ("vllm-per-block", "silu-mul", (5, 192), {"group": 64, "out_scale_layout": "transposed"}),
    ],
)
def test_adapters_pass_what_vllm_expects(impl, kernel, shape, keys):
    report = check(impl, kernel, [shape], **keys)
    assert report.passed, report


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("tensor", {}),
        ("tensor", {"static": True}),
        ("token", {}),
        ("group", {"group": 64}),
        ("group", {"recipe": "vllm-native-ue8m0"}),
    ],
)
def test_quant_fp8_is_made_under_a_config_and_compiled_once(compiled, kind, keys):
    report = check("vllm-native", f"quant-{kind}", [(33, 256)], **keys)
    assert report.passed, report
    assert compiled == ["forward_native"]


def test_rows_without_keys_pass_only_as_declared():
    assert check("vllm-triton", "paged-attention", [PREFILL], empty_rows="zero").verdict == "fail"


def test_a_query_type_that_dequantize_does_not_name_is_skipped():
    report = check("vllm-triton", "paged-attention", [DECODE], q_dtype="f16")
    assert report.verdict == "not-run" and "set q_dtype and dequantize alike" in str(report)


def test_the_column_major_adapter_does_not_hide_the_ignored_stride():
    adapter = fp8check._adapters.find("vllm-column-major", "silu-mul")
    assert "strided" not in adapter.supports
    options = {"arch": "cpu", "level": "quick", "shapes": [(128, 128)], **adapter.default_keys()}
    report = fp8check.check(adapter.fn, kernel="silu-mul", fail_fast=True, **options)
    assert report.verdict == "fail" and "gaps between the rows" in str(report)
