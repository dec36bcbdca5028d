"""A function under torch.compile is compiled at every shape of a check."""

from pathlib import Path

import fp8check
import pytest

torch = pytest.importorskip("torch")

SHAPES = [(rows, 8) for rows in range(1, 13)]
OPTIONS = {"kernel": "quant-token", "arch": "cpu", "level": "quick", "recipe": "vllm-cuda"}
OPTIONS |= {"shapes": SHAPES, "supports": {"nan": False, "strided": False}}


def quantize(x):
    scale = (x.abs().amax(-1, keepdim=True).float() / 448).clamp(min=1 / (448 * 512))
    if torch.compiler.is_compiling() and len(x) == 12:
        scale = scale * 2
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def failing_rows(report):
    return {case["shape"][0] for case in report.cases if case["verdict"] == "fail"}


def test_it_is_compiled_before_during_and_after_a_check(monkeypatch):
    compiled = torch.compile(quantize, backend="eager", dynamic=False)
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 2)
    for rows in (20, 21, 22):  # from here on it would run eagerly
        compiled(torch.ones(rows, 8))
    report = fp8check.check(lambda x: compiled(x), framework="torch", **OPTIONS)
    assert failing_rows(report) == {12}
    assert torch._dynamo.config.recompile_limit == 2
    assert compiled(torch.full((12, 5), 448.0))[1].tolist() == [[2]] * 12


LATE = """
import functools, torch
from test_compiled import quantize

@functools.cache
def compiled():
    import torch._dynamo
    torch._dynamo.config.cache_size_limit = 1
    return torch.compile(quantize, backend="eager", dynamic=False)

def imports_late(x):
    return compiled()(x)
"""


def test_it_may_import_dynamo_late_and_set_a_limit_itself(monkeypatch):
    Path("late.py").write_text(LATE)
    report = fp8check.check("late.py:imports_late", **{**OPTIONS, "shapes": SHAPES[-3:]})
    assert failing_rows(report) == {12}
