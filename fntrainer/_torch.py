"""Every private torch name that the project uses, but for those in backends/_inductor_api.py."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
import torch._decomp
import torch.utils._python_dispatch
import torch.utils._pytree
from torch._subclasses import fake_tensor, functional_tensor
from torch.fx import _lazy_graph_module
from torch.fx.experimental import proxy_tensor, symbolic_shapes

_is_autocast_enabled = torch.is_autocast_enabled  # The tracer replaces it.
OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
FakeTensor = fake_tensor.FakeTensor
DATA_DEPENDENT_ERRORS = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
NO_FAKE_KERNEL = fake_tensor.UnsupportedOperatorException


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class TracingMode(DispatchMode):
    """For use only under `ignoring_torch_compile`, so that no call needs a guard against it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def add_call(graph: Any, name: str, target: Any, args: Any, kwargs: Any) -> torch.fx.Node:
    """`graph.create_node`, for a name that is valid already, in a third of the time."""
    names = graph._graph_namespace
    if name in names._used_names:
        name = names.create_name(name, None)
    names._used_names.add(name)
    node = torch.fx.Node(graph, name, "call_function", target, args, kwargs)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def set_arguments(node: torch.fx.Node, args: Any, kwargs: Any) -> None:
    """Assigning to `node.args` does the same, but files the node in its graph again."""
    node._update_args_kwargs(args, kwargs)


def pytree_node(cls: type) -> Any:
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


def schema(op: Any) -> Any:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether the op is defined by other ops, and so normally never reaches a dispatch mode."""
    # `prim.device`, which fake tensors send, is unknown to the dispatcher.
    if op.namespace == "prim" or not op._can_decompose():
        return False
    # Some pointwise gradients have a formula beside their kernel, and it is the kernel that runs.
    has_kernel = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    return not (has_kernel and torch.Tag.pointwise in op.tags)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def times_written(tensor: torch.Tensor) -> int | None:
    """None for an inference tensor, which keeps no count."""
    return None if tensor.is_inference() else int(tensor._version)


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor that is still alive uses this one's memory."""
    storage = tensor.untyped_storage()  # This object is a user too.
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def same_metadata(tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """A native test that other tensors have the sizes, strides, dtypes and devices of these."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    is_nested = operator.attrgetter("is_nested")  # A nested tensor would abort the process.
    return lambda others: not any(map(is_nested, others)) and check(*others)


def as_overload(op: Any) -> Any:
    """The operator behind a `torch.ops` name or a `torch.library.custom_op`, or else None."""
    op = getattr(op, "_opoverload", None) or getattr(op, "default", op)
    return op if isinstance(op, OpOverload) else None


def operator_name(op: Any) -> str | None:
    """The name, such as "aten::mm", of an operator, its packet or its `custom_op` function."""
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        op = op._opoverload
    if isinstance(op, torch._ops.OpOverloadPacket):
        return str(op._qualified_op_name)
    return str(op._schema.name) if isinstance(op, OpOverload) else None


def call_kernel(op: Any, args: Any, kwargs: Any) -> Any:
    """Enters an op below the dispatch modes, so that they see the calls that it makes."""
    tensors = (x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x))
    key = torch._C.DispatchKey.CUDA if any(x.is_cuda for x in tensors) else torch._C.DispatchKey.CPU
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


no_torch_function = torch._C._disabled_torch_function_impl


# CUDA's allocator

PoolHandle = torch.cuda._POOL_HANDLE


@contextlib.contextmanager
def allocating_from(device: torch.device, pool: PoolHandle) -> Iterator[None]:
    """Routes this thread's allocations to a live graph's pool."""
    # The public MemPool aborts the process if it is collected before the graphs that use it.
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        stop_allocating_from(device, pool)
        release_pool(device, pool)


def stop_allocating_from(device: torch.device, pool: PoolHandle) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: PoolHandle) -> None:
    torch._C._cuda_releasePool(device.index, pool)


# Tracing


_RESOLVER: ContextVar[Any] = ContextVar("resolver", default=None)


class _ShapeEnv(symbolic_shapes.ShapeEnv):
    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        except symbolic_shapes.GuardOnDataDependentSymNode:
            resolver = _RESOLVER.get()
            with above_modes():  # In torch 2.11, `torch.func.grad` asks from below them.
                if resolver is None or (value := resolver.decide(sym_node.expr)) is None:
                    raise
            return value

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if (resolver := _RESOLVER.get()) is not None and orig_expr.free_symbols:
            resolver.require(orig_expr)
        return super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)


@contextlib.contextmanager
def resolving_symbols(resolver: Any) -> Iterator[None]:
    """`resolver.decide(expression)` may give the value of a sympy expression that depends on the
    data. `resolver.require(expression)` hears of each that torch assumes to be true."""
    token = _RESOLVER.set(resolver)
    try:
        yield
    finally:
        _RESOLVER.reset(token)


def running_check(frames: Iterable[FrameType]) -> tuple[Any, Any, Any] | None:
    """The condition, error class and message function of a `torch._check` on the stack."""
    found = next((x.f_locals for x in frames if x.f_code is torch._check_with.__code__), None)
    return found and (found["cond"], found["error_type"], found["message"])  # type: ignore[return-value]


def new_fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=_ShapeEnv(), static_shapes=True
    )


def is_traced(tensor: torch.Tensor) -> bool:
    return bool(fake_tensor.is_fake(tensor))


def may_be_symbolic(tensor: torch.Tensor) -> bool:
    return bool(tensor._has_symbolic_sizes_strides)


def is_plain_fake(x: Any, mode: Any) -> bool:
    """Whether this is a fake tensor of `mode` that sizes, strides, dtype and device describe."""
    if type(x) is not FakeTensor or x.fake_mode is not mode or x.constant is not None:
        return False
    with torch._C.DisableTorchFunction():
        flagged = x.is_conj() or x.is_neg() or x._is_zerotensor() or x.is_inference()
        return not (flagged or may_be_symbolic(x) or x.layout is not torch.strided)


def fake_like(value: Any, base: torch.Tensor | None) -> torch.Tensor:
    """A new fake tensor with the strides of `value`, in the memory of `base` if there is one."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        shape, strides, device = value.shape, value.stride(), value.fake_device
        meta = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        if base is not None:
            meta.set_(base.untyped_storage(), value.storage_offset(), shape, strides)
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device
        )
        torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(_new_fake_attributes(value.fake_mode, device))
        return fake


@functools.cache
def _new_fake_attributes(mode: Any, device: torch.device) -> dict[str, Any]:
    """What the constructor sets, which takes longer than all else about a traced op."""
    return dict(vars(FakeTensor(mode, torch.empty((), device="meta"), device)))


def without_function_modes() -> Any:
    """Reading a traced tensor's shape or dtype otherwise passes through each of them."""
    return torch._C.DisableTorchFunction()


def traced_node(tensor: torch.Tensor, tracer: Any) -> torch.fx.Node | None:
    """The node that `make_fx` has for a tensor, unless it also knows the tensor's value."""
    slot = proxy_tensor.get_proxy_slot(tensor, tracer, None)
    return slot.proxy.node if slot is not None and slot.constant is None else None


def node_of(tensor: torch.Tensor) -> Any:
    """The node that the running `make_fx` has for a tensor, or None."""
    mode: Any = proxy_tensor.get_proxy_mode()
    slot = mode and proxy_tensor.get_proxy_slot(outside_func_transforms(tensor), mode.tracer, None)
    return slot and slot.proxy.node


def type_of(x: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


def traced_constant(node: torch.fx.Node) -> Any:
    """The tensor behind a `get_attr` node of the running `make_fx`."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return operator.attrgetter(str(node.target))(mode.tracer.root)


def set_traced_node(tensor: torch.Tensor, tracer: Any, node: torch.fx.Node) -> None:
    slot = proxy_tensor._ProxyTensor(torch.fx.Proxy(node, tracer), None)
    proxy_tensor.set_proxy_slot(tensor, tracer, slot)


def without_code_generation() -> Any:
    """Makes `make_fx` write a graph's Python code only if something runs it."""
    return _lazy_graph_module._use_lazy_graph_module(True)


def functionalize(fn: Callable[..., Any]) -> Callable[..., Any]:
    # torch.func.functionalize misses the mutation that BatchNorm does not declare.
    return functional_tensor.dispatch_functionalize(fn, functional_tensor.FunctionalTensorMode())


def as_functional(value: Any) -> Any:
    """Inside `functionalize`, lets a function write to what it computes from outside tensors."""
    kind: Any = functional_tensor.FunctionalTensor
    is_plain = isinstance(value, torch.Tensor) and not isinstance(value, kind)
    return kind.to_functional(value) if is_plain else value


def from_functional(values: Sequence[Any]) -> list[Any]:
    """Inside `functionalize`, the tensors that the tracer knows, with all writes applied."""
    kind: Any = functional_tensor.FunctionalTensor
    return [x.from_functional() if isinstance(x, kind) else x for x in values]


def local_tensor(dtensor: Any) -> torch.Tensor:
    """What `to_local` gives under `no_grad`, without switching that mode for each leaf."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def with_local_tensor(dtensor: Any, local: torch.Tensor) -> Any:
    return type(dtensor)(local, dtensor._spec, requires_grad=False)


def active_modes() -> list[Any]:
    dispatching = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return [*torch.overrides._get_current_function_mode_stack(), *dispatching]


def autocast_state() -> tuple[Any, ...]:
    torch.autocast_increment_nesting()
    devices = ("cpu", "cuda")
    settings = (*map(_is_autocast_enabled, devices), *map(torch.get_autocast_dtype, devices))
    return torch.autocast_decrement_nesting(), *settings


def modes_as_they_are() -> Callable[[], Any]:
    """A way to enter the active modes and autocast again, from a backward pass."""
    functions = torch.overrides._get_current_function_mode_stack()
    dispatching = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    _, on_cpu, on_gpu, cpu_dtype, gpu_dtype = autocast_state()

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            present = set(map(id, active_modes()))
            for mode in (*functions, *dispatching):
                if id(mode) not in present:
                    stack.enter_context(mode)
            for device, is_on, dtype in (("cpu", on_cpu, cpu_dtype), ("cuda", on_gpu, gpu_dtype)):
                if is_on:
                    stack.enter_context(torch.autocast(device, dtype))
            yield

    return entered


def wrap_checkpointing(reentrant: Callable[..., Any], around_call: Callable[..., Any]) -> None:
    """Wraps both ways in which `torch.utils.checkpoint` runs a function, under any import.

    Each wrapper takes the original first. `around_call` is a generator that yields for the call.
    """
    from torch.utils import checkpoint

    module: Any = checkpoint
    function, name = module.CheckpointFunction, "_checkpoint_without_reentrant_generator"
    function.apply = functools.partial(reentrant, function.apply)
    name += "_impl" * hasattr(module, f"{name}_impl")  # From torch 2.14 on.
    setattr(module, name, functools.partial(around_call, getattr(module, name)))


@contextlib.contextmanager
def wrapping_cond(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Has `torch.cond` call `wrapper(original, ...)`, and so does a copy imported by name."""
    module: Any = importlib.import_module("torch._higher_order_ops.cond")
    function, op = torch.cond, module.cond_op
    torch.cond, module.cond_op = (functools.partial(wrapper, x) for x in (function, op))
    try:
        yield
    finally:
        torch.cond, module.cond_op = function, op


def modes_are_active() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled())


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """For work on real tensors, in the middle of a trace."""
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), without_modes():
        yield


def is_below_modes() -> bool:
    """Whether torch has switched dispatch modes off, as it does to read a list into a tensor."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python))


@contextlib.contextmanager
def above_modes() -> Iterator[None]:
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.PythonTLSSnapshot, False),
    ):
        yield


def is_constant(tensor: Any) -> bool:
    """Whether torch knows this fake tensor's value, and so computes real results from it."""
    return getattr(tensor, "constant", None) is not None


def below_func_transforms() -> Any:
    return torch._C._DisableFuncTorch()


def is_autocasting() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def version(tensor: torch.Tensor) -> tuple[int, int] | None:
    """It changes with each write that torch records. An inference tensor has no such record."""
    return None if tensor.is_inference() else (tensor._version, tensor.data_ptr())


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Those of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


@contextlib.contextmanager
def without_vendor_kernels() -> Iterator[None]:
    """Switches off cuDNN and oneDNN. The public `flags` would reset their other settings too."""
    cudnn, onednn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(onednn)


@contextlib.contextmanager
def ignoring_torch_compile() -> Iterator[None]:
    """Makes a function under `torch.compile` run as it was written."""
    from torch._dynamo import config

    with config.patch(error_on_nested_fx_trace=False), torch.compiler.set_stance("force_eager"):
        yield


def replaying_views() -> Any:
    """Makes autograd undo writes to a view with view ops, where it would use `as_strided`."""
    return torch.autograd.grad_mode._force_original_view_tracking(True)


def next_autograd_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_autograd_number() -> int | None:
    """The number of the autograd node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def func_transforms() -> list[str]:
    """The enclosing `torch.func` transforms, such as "Grad" and "Vmap"."""
    return [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]


def outside_func_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a dispatch mode sees it, without the wrappers of `torch.func.grad`."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether an enclosing `vmap` maps over the tensor."""
    return bool(torch._C._functorch.is_batchedtensor(outside_func_transforms(tensor)))


def core_decompositions() -> dict[Any, Any]:
    return dict(torch._decomp.core_aten_decompositions())


def decompositions(ops: Sequence[Any]) -> dict[Any, Any]:
    return dict(torch._decomp.get_decompositions(ops))
