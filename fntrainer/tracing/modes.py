"""What watches the user's code while `make_fx` records it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fntrainer import _torch, tree
from fntrainer.autodiff import DIFFERENTIATING
from fntrainer.graph import kinds
from fntrainer.graph.info import Origin, Phase, user_line
from fntrainer.ops._attention import sdpa_as_primitive
from fntrainer.random._seeded import refuse_checkpointing
from fntrainer.sharding.errors import Error
from fntrainer.tracing.naming import SCOPE

aten = torch.ops.aten


def label_new_nodes(graph: Graph, origin: Origin) -> None:
    for node in reversed(graph.nodes):
        if "origin" in node.meta:
            return
        node.meta["origin"] = origin


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Any]:
    if op is aten.native_batch_norm.default:  # It does not declare that it writes its statistics.
        return [statistic for statistic in args[3:5] if args[5] and statistic is not None]
    if not kinds.is_mutating(op):
        return []
    given = kinds.named_arguments(op, args, kwargs)
    declared = _torch.schema(op).arguments
    return tree.leaves([given[a.name] for a in declared if a.alias_info and a.alias_info.is_write])


class Recorder(_torch.DispatchMode):
    """Labels each node with its origin, and refuses what a pure step may not do."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], paths: Sequence[str]) -> None:
        super().__init__()
        self._graph = graph
        self._owners = {_torch.storage_id(x): path for x, path in zip(inputs, paths, strict=True)}
        self._kept_alive: list[Tensor] = []
        self._forward_ops: dict[int, Origin] = {}
        self._position = 0
        self._after_backward = False
        self._autograd_number = _torch.next_autograd_number()
        label_new_nodes(graph, Origin())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if _torch.is_composite(func):  # Under inference_mode, dropout and its callers arrive whole.
            with self:
                return func.decompose(*args, **kwargs)
        self._refuse_effects(func, args, kwargs)
        origin = self._origin()
        result = func(*args, **kwargs)
        label_new_nodes(self._graph, origin)
        is_literal = func is aten.lift_fresh.default
        if func.is_view and not is_literal and not _torch.is_traced(args[0]):
            for view in tree.leaves(result):
                self._owners[_torch.storage_id(view)] = "a tensor from outside the step"
                self._kept_alive.append(view)
        return result

    def _origin(self) -> Origin:
        running = _torch.running_autograd_number()
        if running is not None:
            self._after_backward = True
            forward = self._forward_ops.get(running, Origin(position=self._position))
            origin = forward._replace(phase="backward")
        else:
            self._position += 1
            origin = Origin(SCOPE.get(), self._phase(), user_line(), self._position)
        # Autograd numbers an op's backward just before the op runs.
        number = _torch.next_autograd_number()
        for made in range(self._autograd_number, number):
            self._forward_ops[made] = origin
        if number > self._autograd_number and running is None:
            refuse_checkpointing()
        self._autograd_number = number
        return origin

    def _phase(self) -> Phase:
        differentiating = DIFFERENTIATING.get() or _torch.func_transforms()
        return "update" if self._after_backward and not differentiating else "forward"

    def _refuse_effects(self, func: Any, args: Any, kwargs: Any) -> None:
        if kinds.draws(func, args, kwargs):
            raise Error(
                f"{func.overloadpacket.__name__} draws from torch's global generator.",
                user_line(),
                "A step is a pure function, so its random numbers must come from an argument.",
                "Pass the step a key, and put this code under `with ft.random.seeded(key):`.",
                "If the draw is a module's dropout and you do not want it, use training=False.",
            )
        for tensor in written_tensors(func, args, kwargs):
            if not _torch.is_traced(tensor):
                raise mutation_error("a tensor from outside the step", user_line())
            if _torch.storage_id(tensor) in self._owners:
                raise mutation_error(self._owners[_torch.storage_id(tensor)], user_line())


def mutation_error(what: str, line: str) -> Error:
    return Error(
        f"The step mutates its input: it writes in place to {what}.",
        line,
        "Compute a new tensor and return it; donate_argnums then reuses the memory.",
        "For a module's buffers, use from_module(...).apply_mutable.",
    )


class Interceptor(TorchFunctionMode):
    """Keeps attention whole, and lets traced Python numbers promote as Python numbers do."""

    def __init__(self, numbers: Sequence[Tensor]) -> None:
        super().__init__()
        self._any_numbers = bool(numbers)
        self._numbers = WeakIdKeyDictionary()
        for number in numbers:
            self._numbers[number] = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            # With dropout, CPU attention is decomposed before a dispatch mode could see it.
            result = sdpa_as_primitive(*args, **kwargs)
            if result is not None:
                return result
        if func is Tensor.numpy or func is Tensor.__array__:
            raise Error(
                "The step converts a tensor to NumPy, which a trace cannot follow.",
                user_line(),
                "Use torch ops here, or return the tensor and convert it outside the step.",
            )
        if self._any_numbers:
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            if any(x in self._numbers for x in tensors):
                return self._call_with_numbers(func, args, kwargs, tensors)
        return func(*args, **kwargs)

    def _call_with_numbers(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        others = [x for x in tensors if x not in self._numbers]
        if others:
            # Numbers arrive as 64-bit tensors, which would widen 0-d and integer operands.
            like = next((x for x in others if x.dtype != torch.bool), others[0])
            if name not in ("getitem", "setitem"):
                args = [self._narrowed(x, like) for x in args]
                kwargs = {key: self._narrowed(x, like) for key, x in kwargs.items()}
            return func(*args, **kwargs)
        if name in ("tensor", "as_tensor") and args[0].is_floating_point():
            return args[0].to(kwargs.get("dtype") or torch.get_default_dtype()).clone()
        if name not in _NUMBER_OPERATORS:
            return func(*args, **kwargs)
        operands = list(args)
        divides = name in ("div", "rdiv", "truediv", "rtruediv")
        if divides or any(isinstance(x, float) for x in args):
            operands = [x.double() if isinstance(x, Tensor) else x for x in args]
        if func.__name__ == name + "_":  # On a number, `x += 1` makes a new one.
            func = getattr(Tensor, name)
        result = func(*operands, **kwargs)
        self._numbers[result] = True
        return result

    def _narrowed(self, x: Any, like: Tensor) -> Any:
        if not isinstance(x, Tensor) or x not in self._numbers or x.dtype == torch.bool:
            return x
        dtype = torch.result_type(like, 1.0 if x.is_floating_point() else 1)
        return x if torch.result_type(like, x) == dtype else x.to(dtype)


_NUMBER_OPERATORS = {
    *("add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "pow", "rpow"),
    *("floordiv", "rfloordiv", "floor_divide", "remainder", "mod", "rmod", "neg", "abs"),
}
