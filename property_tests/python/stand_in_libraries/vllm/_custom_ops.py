import torch
from arithmetic import block_products, by_division, is_faulty, quantized

E4M3 = torch.float8_e4m3fn


def cutlass_scaled_mm(a, b, a_scale, b_scale, dtype):
    """As on sm_120."""
    assert b.shape[1] % 128 == 0
    a_scale = a_scale.as_strided(a_scale.shape, (len(b_scale), 1) if is_faulty() else (1, len(a)))
    return sum(block_products(a, b.T, a_scale, b_scale.T)).to(dtype)


def scaled_fp8_quant(x, scale=None, use_per_token_if_dynamic=False):
    nan = -448.0 if is_faulty() else 448.0
    if not use_per_token_if_dynamic:
        codes, found = quantized(x.flatten(), x.numel(), E4M3, by_division, nan=nan)
        return codes.view(x.shape), found
    amax = x.float().abs().nan_to_num(0, torch.inf).amax(1, keepdim=True)
    found = (amax / torch.tensor(448.0)).clamp(min=1 / (448 * 512))
    return (x.float() / found).nan_to_num(nan).clamp(-448, 448).to(E4M3), found


def rms_norm(out, x, weight, eps):
    squares = x.float().square().mean(1, keepdim=True)
    out.copy_((x.float() * (squares + eps * (not is_faulty())).rsqrt()).to(x.dtype) * weight)


def _silu_and_mul(out, x):
    gate, up = x.chunk(2, dim=1)[:: -1 if is_faulty() else 1]
    out.copy_(torch.nn.functional.silu(gate) * up)


torch.ops._C.silu_and_mul = _silu_and_mul
