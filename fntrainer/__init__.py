"""A declarative, JAX-style functional trainer for PyTorch."""

from fntrainer import ops, optim, random, tree
from fntrainer.autodiff import grad, stop_gradient, value_and_grad
from fntrainer.graph.info import node_info
from fntrainer.module import from_module
from fntrainer.program.program import Program, transform
from fntrainer.sharding.errors import Error, PerformanceWarning
from fntrainer.sharding.mesh import Mesh, P
from fntrainer.stages.jit import eval_shape, jit
from fntrainer.tracing.naming import scope, tag

__all__ = [
    "Error",
    "Mesh",
    "P",
    "PerformanceWarning",
    "Program",
    "eval_shape",
    "from_module",
    "grad",
    "jit",
    "node_info",
    "ops",
    "optim",
    "random",
    "scope",
    "stop_gradient",
    "tag",
    "transform",
    "tree",
    "value_and_grad",
]
