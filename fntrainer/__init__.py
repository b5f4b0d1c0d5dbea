"""A declarative, JAX-style functional trainer for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from fntrainer import _gc, _source  # noqa: F401  (The second notes the source as it is now.)

if TYPE_CHECKING:
    from fntrainer import debug, extend, ops, optim, random, tree
    from fntrainer._jit.jit import eval_shape, jit
    from fntrainer.autodiff import grad, stop_gradient, value_and_grad
    from fntrainer.checkpoints.loading import load
    from fntrainer.checkpoints.saving import save, save_async
    from fntrainer.cost.hardware import Hardware
    from fntrainer.errors import Error, PerformanceWarning
    from fntrainer.ir.checkpointing import checkpoint
    from fntrainer.ir.naming import scope, tag
    from fntrainer.ir.origin import node_info
    from fntrainer.ir.program import Program
    from fntrainer.ir.registry import register_op
    from fntrainer.ir.transform import transform
    from fntrainer.loop.fit import fit
    from fntrainer.module import from_module
    from fntrainer.runtime.distributed.launch import launch
    from fntrainer.runtime.distributed.transfer import device_get, device_put, from_local
    from fntrainer.sharding.mesh import Mesh, P
    from fntrainer.sharding.rules import register_rule
    from fntrainer.tools.plan.plan import plan
    from fntrainer.tools.verify.verify import verify
    from fntrainer.tracing.control_flow import cond, scan
    from fntrainer.tracing.layers import layer

__all__ = [
    "Error",
    "Hardware",
    "Mesh",
    "P",
    "PerformanceWarning",
    "Program",
    "checkpoint",
    "cond",
    "debug",
    "device_get",
    "device_put",
    "eval_shape",
    "extend",
    "fit",
    "from_local",
    "from_module",
    "grad",
    "jit",
    "launch",
    "layer",
    "load",
    "node_info",
    "ops",
    "optim",
    "plan",
    "random",
    "register_op",
    "register_rule",
    "save",
    "save_async",
    "scan",
    "scope",
    "stop_gradient",
    "tag",
    "transform",
    "tree",
    "value_and_grad",
    "verify",
]

# Names load at first use, so that the command line can answer before torch has been imported.
_SUBMODULES = ("debug", "extend", "models", "ops", "optim", "random", "transforms", "tree")
_HOMES = {
    "autodiff": ("grad", "stop_gradient", "value_and_grad"),
    "checkpoints.loading": ("load",),
    "checkpoints.saving": ("save", "save_async"),
    "ir.checkpointing": ("checkpoint",),
    "tracing.control_flow": ("cond", "scan"),
    "tracing.layers": ("layer",),
    "ir.origin": ("node_info",),
    "ir.registry": ("register_op",),
    "loop.fit": ("fit",),
    "module": ("from_module",),
    "tools.plan.plan": ("plan",),
    "cost.hardware": ("Hardware",),
    "ir.program": ("Program",),
    "ir.transform": ("transform",),
    "runtime.distributed.launch": ("launch",),
    "runtime.distributed.transfer": ("device_get", "device_put", "from_local"),
    "errors": ("Error", "PerformanceWarning"),
    "sharding.mesh": ("Mesh", "P"),
    "sharding.rules": ("register_rule",),
    "_jit.jit": ("eval_shape", "jit"),
    "ir.naming": ("scope", "tag"),
    "tools.verify.verify": ("verify",),
}


def _import(module: str) -> Any:
    with _gc.importing():
        return importlib.import_module(f"{__name__}.{module}")


def _load(name: str) -> Any:
    if name in _SUBMODULES:
        return _import(name)
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(_import(home), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker should still catch a mistyped name.
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
