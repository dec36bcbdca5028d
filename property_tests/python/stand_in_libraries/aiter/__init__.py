import enum

from .ops.batched_gemm_op_a8w8 import batched_gemm_a8w8_CK  # noqa: F401
from .ops.gemm_op_a8w8 import *

QuantType = enum.Enum("QuantType", "per_1x128")
ActivationType = enum.Enum("ActivationType", "Silu")
