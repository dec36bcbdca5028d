"""Tells whether an FP8 GPU kernel is right, with no tolerance to choose. See docs/python.md."""

from . import _core, numerics
from ._cases import Case, assert_conforms, cases, check
from ._core import Error, Unavailable
from ._report import Report
from ._runner import Unsupported
from ._tensors import reference, verify
from ._watch import watch

__all__ = [
    "Case",
    "Error",
    "Report",
    "Unavailable",
    "Unsupported",
    "assert_conforms",
    "cases",
    "check",
    "numerics",
    "reference",
    "verify",
    "watch",
]
__version__ = _core.version()
