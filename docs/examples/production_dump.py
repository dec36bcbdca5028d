"""Saves one call of a GEMM as a serving program would, and judges it later. A CPU will do.

python docs/examples/production_dump.py
fp8check verify dump.safetensors
"""

import sys

import fp8check
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file


def quantize(x: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values, and one f32 scale for each block of `rows` x 128."""
    blocks = x.float().view(-1, rows, x.shape[1] // 128, 128)
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).view(x.shape), scale[:, 0, :, 0]


def gemm(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    """In a real program, this is the library's kernel."""
    w_scale = w_scale.repeat_interleave(128, dim=0)
    total = torch.zeros(len(x), len(w), device=x.device)
    for group in range(x_scale.shape[1]):
        k = slice(128 * group, 128 * group + 128)
        total += (x[:, k].float() @ w[:, k].float().T) * x_scale[:, group, None] * w_scale[:, group]
    return total.bfloat16()


def serve(path: str) -> None:
    """The serving program's part. It needs safetensors, and not fp8check."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x, x_scale = quantize(torch.randn(24, 1024, device=device), rows=1)
    w, w_scale = quantize(torch.randn(256, 1024, device=device), rows=128)
    y = gemm(x, w, x_scale, w_scale)

    # With these names and this metadata, the dump is a case file, which `fp8check verify` judges.
    tensors = {"a": x, "b": w, "a_scale": x_scale, "b_scale": w_scale, "out": y}
    arch = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, path, metadata={"kernel": "blockscale", "arch": arch})


def judge(path: str) -> fp8check.Report:
    """This part runs on any machine. `verify` takes tensors from torch.load or from memory too."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    return fp8check.verify(kernel=metadata["kernel"], arch=metadata["arch"], **load_file(path))


if __name__ == "__main__":
    serve("dump.safetensors")
    report = judge("dump.safetensors")
    print(report)
    sys.exit(0 if report.passed else 1)
