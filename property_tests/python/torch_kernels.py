"""blockscale in torch."""

import torch


def gemm(a, b, a_scale, b_scale, out_dtype):
    total = torch.zeros(len(a), len(b), device=a.device)
    b_scale = b_scale.repeat_interleave(128, dim=0)[: len(b)]
    for group, (x, w) in enumerate(zip(a.split(128, dim=1), b.split(128, dim=1), strict=True)):
        total += (x.float() @ w.float().T) * (a_scale[:, group, None] * b_scale[:, group])
    return total.to(out_dtype)


def gemm_into(a, b, a_scale, b_scale, out):
    out.copy_(gemm(a, b, a_scale, b_scale, out.dtype))


def dequantizes_to_bf16(a, b, a_scale, b_scale):
    x = a.float() * a_scale.repeat_interleave(128, dim=1)[:, : a.shape[1]]
    scales = b_scale.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)
    w = b.float() * scales[: len(b), : b.shape[1]]
    return (x.bfloat16().float() @ w.bfloat16().float().T).bfloat16()


def reads_scales_transposed(a, b, a_scale, b_scale, out):
    gemm_into(a, b, a_scale.view(a_scale.shape[::-1]).T, b_scale, out)


def writes_past_end(a, b, a_scale, b_scale, out):
    gemm_into(a, b, a_scale, b_scale, out)
    out.as_strided((len(out) + 1, 1), out.stride())[-1] = 0


def skips_last_row(a, b, a_scale, b_scale, out):
    gemm_into(a[:-1], b, a_scale[:-1], b_scale, out[:-1])


def changes_its_scales(a, b, a_scale, b_scale, out):
    gemm_into(a, b, a_scale, b_scale, out)
    b_scale *= 2
