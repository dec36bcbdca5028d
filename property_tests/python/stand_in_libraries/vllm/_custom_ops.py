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


def reshape_and_cache_flash(k, v, k_cache, v_cache, slots, name, k_scale, v_scale):
    """Its fault takes a negative slot for one that counts from the end."""
    assert name == "fp8" and k_cache.dtype == torch.uint8 and slots.dtype == torch.int64
    kept, page = (slots >= 0) | is_faulty(), k_cache.shape[1]
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        codes = (x[kept].float() / scale).clamp(-448, 448).to(E4M3).view(torch.uint8)
        cache[slots[kept] // page, slots[kept] % page] = codes.view(-1, *cache.shape[2:])


def reshape_and_cache(k, v, k_cache, v_cache, *rest):
    """The caches are [blocks,Hkv,D/16,Page,16] and [blocks,Hkv,D,Page]."""
    reshape_and_cache_flash(k, v, k_cache.movedim(3, 1), v_cache.movedim(3, 1), *rest)


def _silu_and_mul(out, x):
    gate, up = x.chunk(2, dim=1)[:: -1 if is_faulty() else 1]
    out.copy_(torch.nn.functional.silu(gate) * up)


torch.ops._C.silu_and_mul = _silu_and_mul
