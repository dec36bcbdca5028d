"""As much of Triton's interface as a check uses. Its kernels are plain Python functions."""

from .runtime.autotuner import Autotuner, Config, Heuristics
from .runtime.jit import CompilationError, JITFunction, OutOfResources

__all__ = ["Autotuner", "CompilationError", "Config", "Heuristics", "JITFunction", "OutOfResources"]
