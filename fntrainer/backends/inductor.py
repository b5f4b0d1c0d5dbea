"""Compiles a region with Inductor, whose disk cache serves later processes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from fntrainer import _torch, tree
from fntrainer.backends.eager import Reuses, runnable
from fntrainer.backends.guards import Guarded
from fntrainer.graph.builder import inputs_of
from fntrainer.graph.primitives import FORMULAS, LOWERINGS
from fntrainer.graph.values import value_of

_BUILT_IN = ("aten", "prims", "inductor")
_SERIAL_ELEMENTS = 32768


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
            guarded = Guarded(runnable(region, reuses))
            module = make_fx(lambda *xs: guarded.run(*xs), _decompositions(), "fake")(*inputs)
        module.graph.eliminate_dead_code()
        module.recompile()
        kernel = _torch.inductor_compile(module, inputs, mode, _options(module.graph))
    return _unshared(guarded.raising(kernel))


def _options(graph: Graph) -> dict[str, Any]:
    """A C++ wrapper keeps Python out from between kernels. It is known to serve ATen on CPUs."""
    values = tree.leaves([node.meta.get("val") for node in graph.nodes])
    on_cpu = all(value.is_cpu and not value.is_complex() for value in values)
    targets = (node.target for node in graph.nodes if node.op == "call_function")
    built_in = all(getattr(op, "namespace", "aten") in _BUILT_IN for op in targets)
    # Waking threads costs more than a short loop does, so those run on one, as they do in ATen.
    chunk = max(_SERIAL_ELEMENTS // torch.get_num_threads(), 512)
    return {
        "cpp_wrapper": on_cpu and built_in,
        "cpp.min_chunk_size": chunk,
        # jit has checked each argument's shape, and the executor passes only dense tensors.
        "size_asserts": not on_cpu,
    }


@functools.cache
def _decompositions() -> dict[Any, Any]:
    for op, formula in FORMULAS.items():
        _torch.lower_by_element(op, formula)
    traced = {op: kernel for op, kernel in LOWERINGS.items() if op not in FORMULAS}
    return _torch.inductor_decompositions() | traced


def _unshared(kernel: Callable[[list[Any]], Sequence[Any]]) -> Callable[[list[Any]], Sequence[Any]]:
    """Inductor drops copies, and may return one buffer twice. The first run shows where."""
    shared: list[int] | None = None

    def run(inputs: list[Any]) -> Sequence[Any]:
        nonlocal shared
        if shared is None:
            owners = [StorageWeakRef(x.untyped_storage()) for x in inputs]
            results = kernel(inputs)
            memory = [StorageWeakRef(x.untyped_storage()) for x in results]
            shared = [i for i, found in enumerate(memory) if found in (*owners, *memory[:i])]
        else:
            results = kernel(inputs)
        return (
            [x.clone() if i in shared else x for i, x in enumerate(results)] if shared else results
        )

    return run
