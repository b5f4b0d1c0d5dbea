"""A declarative, JAX-style functional trainer for PyTorch."""

from fntrainer import tree
from fntrainer.sharding.errors import Error, PerformanceWarning

__all__ = ["Error", "PerformanceWarning", "tree"]
