"""Compiles a region with Inductor, whose disk cache serves later processes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

from fntrainer import _torch
from fntrainer.backends.eager import Reuses, runnable
from fntrainer.graph.builder import inputs_of
from fntrainer.graph.primitives import LOWERINGS
from fntrainer.graph.values import value_of


def settings() -> Hashable:
    """The global state that generated code depends on."""
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
    )


def compile_graph(region: Graph, reuses: Reuses) -> Callable[[list[Any]], Sequence[Any]]:
    mode = _torch.new_fake_mode()
    with _torch.without_modes(), torch.inference_mode(False), torch.no_grad():
        with mode:
            values = map(value_of, inputs_of(region))
            inputs = [torch.empty(v.shape, dtype=v.dtype, device=v.device) for v in values]
            forward = runnable(region, reuses).forward
            module = make_fx(lambda *xs: forward(*xs), _decompositions(), "fake")(*inputs)
        module.graph.eliminate_dead_code()
        module.recompile()
        return _torch.inductor_compile(module, inputs, mode, {"cpp_wrapper": False})


@functools.cache
def _decompositions() -> dict[Any, Any]:
    return _torch.inductor_decompositions() | LOWERINGS
