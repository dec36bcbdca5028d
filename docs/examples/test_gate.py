"""A pytest gate for a kernel, with one test for each case. This one needs no GPU.

pytest docs/examples/test_gate.py
"""

from pathlib import Path

import fp8check
import pytest

# A function that is named by a string runs in a worker process, so a crash or a hang costs one
# test. An installed one is named "package.module:function".
GEMM = f"{Path(__file__).with_name('numpy_gemm.py')}:gemm"

# For a kernel on a GPU, leave out `arch`. Without `shapes`, `level="quick"` covers many more.
CASES = fp8check.cases(GEMM, kernel="blockscale", arch="cpu", shapes=[(3, 200, 384), (65, 16, 200)])


@pytest.mark.parametrize("case", CASES)
def test_gemm(case: fp8check.Case) -> None:
    case.assert_conforms()
