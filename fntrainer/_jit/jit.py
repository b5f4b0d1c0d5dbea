"""`jit` and `eval_shape`."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fntrainer import _progress, _torch
from fntrainer._gc import gc_paused
from fntrainer._jit.arguments import Arguments, Binder
from fntrainer._jit.compiled import Compiled
from fntrainer._jit.lowered import Lowered
from fntrainer._jit.traced import Traced
from fntrainer.autodiff import DIFFERENTIATING
from fntrainer.compiler.manager import check_without
from fntrainer.errors import Error, PerformanceWarning, suggest
from fntrainer.ir.exclusive import exclusive
from fntrainer.ir.graph import outputs_of
from fntrainer.ir.naming import TRACING
from fntrainer.ir.transform import PHASES, Transform
from fntrainer.ir.values import is_symbolic, value_of
from fntrainer.runtime.backends import BACKENDS, expect_cpu_kernels
from fntrainer.runtime.distributed.placed import Abstract
from fntrainer.runtime.distributed.world import keeping_peers_waiting
from fntrainer.runtime.runners import select_device
from fntrainer.sharding.mesh import Mesh

# A short last batch or an evaluation shape is no cause for a warning.
_QUIET_COMPILES = 3


def jit(
    fn: Callable[..., Any],
    *transforms: Transform,
    mesh: Mesh | None = None,
    backend: str = "inductor",
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    out_like: Any = None,
    without: str | Sequence[str] = (),
) -> "Jitted":
    """Traces a pure function of pytrees into one graph, transforms it, and compiles it.

    The result returns what `fn` returns on one device, up to rounding. Tensors and Python ints and
    floats are traced; bools, strings and None are static. New shapes compile once more.

    Args:
        fn: The function. Its Python code runs once, so pass whatever changes as an argument.
        transforms: From `fntrainer.transforms` or `ft.transform`, in any order.
        mesh: The ranks to run on. By default, the device that the arguments are on.
        backend: "inductor" generates code; "eager" runs the same graphs op by op.
        donate_argnums: Arguments whose memory the results may take. Do not use them afterwards.
        donate_argnames: The same, by name.
        static_argnums: Hashable arguments that are part of the program. A new value compiles again.
        static_argnames: The same, by name.
        out_like: A tree like the result, whose placement the result takes. See `Lowered.inputs`.
        without: Optional built-in passes to leave out, such as "chunk_loss". See `Lowered.passes`.
    """
    if not callable(fn) or isinstance(fn, Transform | torch.nn.Module):
        raise Error(
            f"jit takes a function first, not a {type(fn).__name__}.",
            "For an nn.Module, jit a function that calls ft.from_module(module).apply.",
        )
    for given in transforms:
        if not isinstance(given, Transform):
            raise Error(
                f"{given!r} is not a transform.",
                "Call a built-in one, as in shard(...). Decorate your own with @ft.transform(...).",
                "Give a mesh by keyword: mesh=ft.Mesh(...)." if isinstance(given, Mesh) else None,
            )
    if backend not in BACKENDS:
        raise Error(f"There is no backend {backend!r}.", suggest(str(backend), BACKENDS))
    if mesh is not None and not isinstance(mesh, Mesh):
        raise Error(f"mesh must be an ft.Mesh, not a {type(mesh).__name__}.")
    binder = Binder(fn, (static_argnums, static_argnames), (donate_argnums, donate_argnames))
    ordered = sorted(transforms, key=lambda given: PHASES.index(given.phase))
    return Jitted(fn, ordered, mesh, backend, binder, out_like, check_without(without))


class Jitted:
    """What `jit` returns: call it, or look at its stages."""

    def __init__(
        self,
        fn: Callable[..., Any],
        transforms: Sequence[Transform],
        mesh: Mesh | None,
        backend: str,
        binder: Binder,
        out_like: Any,
        without: frozenset[str],
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._transforms, self._mesh = fn, transforms, mesh
        self._backend, self._binder, self._out_like = backend, binder, out_like
        self._without = without
        self._lowered: dict[Hashable, Lowered] = {}
        self._compiled: dict[Hashable, Compiled] = {}
        self._compiles: list[Lowered] = []
        self._latest: tuple[Hashable, Compiled | None] = (None, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Compiled code has no derivative, so an enclosing trace or gradient sees the function.
        if TRACING.get() or DIFFERENTIATING.get() or _torch.func_transforms():
            return self._fn(*args, **kwargs)
        arguments = self._binder.bind(args, kwargs)
        key, compiled = self._latest
        if compiled is None or arguments.key != key:  # Much cheaper than hashing the key.
            if arguments.key not in self._compiled:
                self._compiled[arguments.key] = self._compile(arguments)
            compiled = self._compiled[arguments.key]
        if compiled._traced._guards.changed(arguments.leaves) is not None:
            compiled = self._compiled[arguments.key] = self._compile(arguments)
        self._latest = arguments.key, compiled
        return compiled._run(arguments)

    def trace(self, *args: Any, **kwargs: Any) -> Traced:
        """The function as one graph, before any transform. Arguments may be abstract."""
        return self._trace(self._binder.bind(args, kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """The program after all transforms. Arguments may be abstract."""
        return self._lower(self._binder.bind(args, kwargs))

    def _trace(self, arguments: Arguments) -> Traced:
        select_device(self._mesh)
        with _progress.showing(f"Tracing {getattr(self._fn, '__name__', 'step')}"):
            return Traced(self._fn, arguments, self._binder.donated, self._mesh, self._out_like)

    def _lower_afresh(self, traced: Traced) -> Lowered:
        with _progress.showing(f"Lowering {traced._name}"), keeping_peers_waiting():
            options = self._transforms, self._mesh, self._backend, self._binder, self._without
            return Lowered(traced, *options)

    @exclusive()
    @gc_paused()
    def _lower(self, arguments: Arguments) -> Lowered:
        found = self._lowered.get(arguments.key)
        if found is None or found._traced._guards.changed(arguments.leaves) is not None:
            known = dict.fromkeys([*self._lowered.values(), *self._compiles])
            ordered = (x for x in known if arguments.has_order_of(x._traced._arguments))
            found = next((x for x in ordered if x._accepts(arguments)), None)
            self._lowered[arguments.key] = found or self._lower_afresh(self._trace(arguments))
        return self._lowered[arguments.key]

    @exclusive()
    def _compile(self, arguments: Arguments) -> Compiled:
        on_cpu = all(getattr(leaf, "is_cpu", True) for leaf in arguments.leaves)
        if self._mesh.device == "cpu" if self._mesh else on_cpu:
            expect_cpu_kernels(self._backend)
        lowered = self._lower(arguments)
        if lowered not in self._compiles:
            self._compiles.append(lowered)
            if len(self._compiles) > _QUIET_COMPILES:
                earlier = self._compiles[-2]._traced
                changes = earlier._differences(arguments)
                warnings.warn(
                    f"{getattr(self._fn, '__name__', 'The step')} has now compiled"
                    f" {len(self._compiles)} times, this time because {'; '.join(changes[:3])}."
                    " Pad batches to a few shapes, and pass what changes as a traced argument.",
                    PerformanceWarning,
                    stacklevel=3,
                )
        return lowered.compile()


def eval_shape(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of `fn(*args, **kwargs)` as tensors on the meta device, with nothing computed."""
    arguments = Binder(fn, (), ()).bind(args, kwargs, unknown_is_static=True)
    traced = Traced(fn, arguments)
    values = [value_of(node) for node in outputs_of(traced._graph)]
    if is_symbolic(values):
        raise Error("The result's shape depends on the data, so only running can tell it.")
    with _torch.without_modes():
        abstract = [Abstract.like(value, None) for value in values]
    return traced._result.rebuilt(abstract)
