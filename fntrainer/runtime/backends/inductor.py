"""Generates a region's code with Inductor."""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from fntrainer import _torch, tree
from fntrainer.ir import kinds
from fntrainer.ir.dataflow import is_op
from fntrainer.ir.graph import inputs_of
from fntrainer.ir.instructions import Region
from fntrainer.ir.origin import Origin, inherited_origin
from fntrainer.ir.primitives import Codegen, kernels_for
from fntrainer.ir.values import value_of
from fntrainer.runtime.backends import _inductor_api, cpp, kernel_cache, matmul, pooling, products
from fntrainer.runtime.backends.eager import Kernel, Reuses, runnable
from fntrainer.runtime.backends.guards import Guarded, raising

_CALLABLE_FROM_CPP = (
    kinds.aten._scaled_dot_product_flash_attention_for_cpu.default,
    kinds.aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
# The C++ wrapper calls ATen through shims that pass every scalar as a double, which silently
# changes some results' dtype. Inductor may pick such a call while lowering, so its code is checked.
_SHIM = r"aoti_torch_(cpu_\w+|\w+_out|call_dispatcher)\("
_TRUSTED_SHIMS = {
    *(f"cpu_{name}" for name in ("mm_out", "bmm_out", "addmm_out", "convolution")),
    *(f"cpu_{op.overloadpacket.__name__}" for op in _CALLABLE_FROM_CPP),
    "fntrainer_matmul_out",
}
_SERIAL_ELEMENTS = 32768


class Building(NamedTuple):
    """A region whose C++ may still be with the compiler. `finish` waits, and gives the kernel."""

    codes: Sequence[cpp.Code]
    finish: Callable[[], Kernel]


def settings() -> Hashable:
    """The global state that generated code depends on."""
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
    )


def generate(
    region: Region, reuses: Reuses, name: str | None, wrap_in_cpp: bool = True
) -> Building:
    """The result is kept on disk under `name`, if there is one."""
    mode = _torch.new_fake_mode()
    with _torch.without_modes(), torch.inference_mode(False), torch.no_grad():
        with mode:
            values = map(value_of, inputs_of(region.graph))
            inputs = [torch.empty(v.shape, dtype=v.dtype, device=v.device) for v in values]
            guarded = Guarded(runnable(region.graph, reuses, channels_last=True))
            with _labelled(guarded.graph, region.graph):
                module = make_fx(
                    lambda *xs: guarded.run(*xs), _decompositions(region.cpu_matmul), "fake"
                )(*inputs)
            module.graph.eliminate_dead_code()
            options: dict[str, Any] = {}
            if any(x.is_cuda for x in inputs):
                products.fuse_into_matmuls(module.graph)
                module.graph.eliminate_dead_code()
                if _works_leaf_by_leaf(region.graph):
                    options = _inductor_api.sharing_launches()
        module.recompile()
        options |= _options(module.graph, wrap_in_cpp)
        needed = matmul.build_for(module.graph)
        generated = _inductor_api.compile_module(module, inputs, mode, options, _build)
    codes = {key: x for key, x in generated.namespace.items() if isinstance(x, cpp.Code)}
    shims = re.findall(_SHIM, generated.source)
    if options["cpp_wrapper"] and not _TRUSTED_SHIMS.issuperset(shims):
        return generate(region, reuses, name, wrap_in_cpp=False)
    errors = guarded.errors

    def finish() -> Kernel:
        if needed:
            needed.result()
        functions = {key: code.result() for key, code in codes.items()}
        if isinstance(code := generated.wrapper, cpp.Code):
            if name and _is_self_contained(region):
                kernel_cache.store(name, kernel_cache.Entry(code.name, bool(needed), errors))
            return raising(_inductor_api.on_tensors(code.result()), errors)
        generated.namespace.update(functions)
        if name and generated.artifacts:
            kernel_cache.store_artifacts(name, generated.artifacts)
        return raising(generated.kernel, errors)

    return Building([*codes.values(), *filter(None, [needed])], finish)


def _build(source: str, entry: str) -> cpp.Code:
    return cpp.Code(source, entry, group=matmul.is_called_in(source))


def _is_self_contained(region: Region) -> bool:
    """A user's own operator may mean something else in the next process."""
    namespaces = {getattr(node.target, "namespace", "aten") for node in region.graph.nodes}
    return namespaces <= {"aten", "prims", "fntrainer"}


def _labelled(graph: Graph, region: Graph) -> AbstractContextManager[object]:
    """Tracing `graph` in this context names GPU kernels after the region's scopes."""
    if not any(x.is_cuda for x in tree.leaves([node.meta.get("val") for node in region.nodes])):
        return nullcontext()
    origins = {node.name: inherited_origin(node) for node in region.nodes}
    for node in graph.nodes:
        if node.op == "call_function" and node.name in origins:
            _inductor_api.label_kernels(node, _label(origins[node.name]))
    return preserve_node_meta()


def _label(origin: Origin) -> str:
    """`mlp_backward` for `model.layers.3.mlp.up_proj`: equal layers share their kernels."""
    inside_layer = re.search(r"(?:^|\.)\d+\.([^.\d][^.]*)", origin.scope)
    part = inside_layer[1] if inside_layer else origin.scope.rstrip(".0123456789").split(".")[-1]
    words = (part, "" if part and origin.phase == "forward" else origin.phase)
    return re.sub(r"\W", "_", "_".join(filter(None, words)), flags=re.ASCII)


def _works_leaf_by_leaf(region: Graph) -> bool:
    """Whether it is an update, or casts of weights, whose many short kernels can share a launch."""
    ops = list(filter(is_op, region.nodes))
    is_update = all(inherited_origin(op).phase == "update" for op in ops)
    return all(map(kinds.is_cast, ops)) or (is_update and not any(map(kinds.is_matmul, ops)))


def _options(graph: Graph, wrap_in_cpp: bool) -> dict[str, Any]:
    values = tree.leaves([node.meta.get("val") for node in graph.nodes])
    on_cpu = all(value.is_cpu and not value.is_complex() for value in values)
    # A C++ wrapper keeps Python out from between kernels, but cannot call every operator.
    calls = (n.target for n in graph.nodes if n.op == "call_function" and not kinds.is_item(n))
    built_in = all(op in _CALLABLE_FROM_CPP or _inductor_api.generates(op) for op in calls)
    # Waking threads costs more than a short loop does, so those run on one, as they do in ATen.
    chunk = max(_SERIAL_ELEMENTS // torch.get_num_threads(), 512)
    wrapped = wrap_in_cpp and on_cpu and built_in
    return {
        "cpp_wrapper": wrapped,
        "cpp.min_chunk_size": chunk,
        # jit has checked the inputs already. Other operators' results may have any strides.
        "size_asserts": not wrapped,
    }


@functools.cache
def _decompositions(cpu_matmul: bool) -> dict[Any, Any]:
    for op, formula in kernels_for(Codegen.ELEMENTWISE).items():
        _inductor_api.lower_by_element(op, formula)
    found = pooling.preferred_in(_inductor_api.decompositions()) | kernels_for(Codegen.TRACE)
    return matmul.preferred_in(found) if cpu_matmul else found
