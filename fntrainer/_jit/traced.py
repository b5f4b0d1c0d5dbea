"""The first stage: a function and its arguments' types, as one graph."""

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from fntrainer import tree
from fntrainer._gc import gc_paused
from fntrainer._jit.arguments import Arguments, is_static_leaf, unknown_leaf
from fntrainer.display import counted, printable
from fntrainer.errors import Error
from fntrainer.ir.exclusive import exclusive
from fntrainer.ir.graph import as_module, inputs_of, outputs_of
from fntrainer.ir.signature import Signature
from fntrainer.ir.structure import label_layers, label_phases
from fntrainer.ir.unroll import unroll
from fntrainer.ir.values import abstract, is_symbolic, value_of
from fntrainer.runtime import host
from fntrainer.runtime.distributed.placed import placement_of
from fntrainer.sharding.mesh import Mesh
from fntrainer.tracing.draws import warning_of_draws
from fntrainer.tracing.exact_types import answering_type_tests
from fntrainer.tracing.guards import Guards, note_numbers
from fntrainer.tracing.trace import trace


class Traced:
    """A step as one graph: forward, backward and update."""

    @exclusive()
    @gc_paused()
    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        donated: Container[str] = (),
        mesh: Mesh | None = None,
        out_like: Any = None,
    ) -> None:
        self._name = str(getattr(fn, "__name__", "step"))
        self._traced_leaves = arguments.traced()
        leaves = [arguments.leaves[index] for index in self._traced_leaves]
        all_paths = arguments.paths()
        paths = tuple(all_paths[index] for index in self._traced_leaves)
        self._mesh, device = mesh, _compute_device(leaves, mesh)
        self._given = tuple(_abstract_input(leaf, device, mesh) for leaf in leaves)

        returned: list[_Result] = []

        def flat(*tensors: Tensor) -> list[Any]:
            note_numbers(tensors, self._traced_leaves, leaves)
            args, kwargs = arguments.rebuilt(tensors)
            with answering_type_tests(fn if any(numbers) else None):
                returned.append(_Result(fn(*args, **kwargs)))
            return returned[-1].take_computed()

        numbers = [not isinstance(leaf, Tensor) for leaf in leaves]
        gpu = device if mesh and device.type == "cuda" else None
        run = functools.partial(trace, flat, self._given, paths, numbers, gpu)
        self._guards = Guards()
        with warning_of_draws([fn, *arguments.leaves], run), self._guards.recording():
            self._graph: Graph = run()
        self._result = returned[0]
        values = tuple(map(value_of, inputs_of(self._graph)))
        # Only the types are kept: the arguments themselves may be most of the machine's memory.
        self._arguments = Arguments(
            arguments.names,
            arguments.positional,
            [None] * len(arguments.leaves),
            arguments.structure,
            arguments.types,
            arguments.key,
        )
        owners = [next(n for n in arguments.names if _is_under(path, n)) for path in paths]
        donated_leaves = frozenset(
            index
            for index, name in enumerate(owners)
            if (name in donated or name.partition(".")[0] in donated) and not numbers[index]
        )
        results = [value_of(node) for node in outputs_of(self._graph)]
        self._signature = Signature(
            paths,
            values,
            donated_leaves,
            {i: found for i, leaf in enumerate(leaves) if (found := placement_of(leaf))},
            self._result.placements(out_like),
            self._result.paths,
            _pair_outputs_with_inputs(
                paths, values, owners, donated_leaves, self._result.paths, results
            ),
        )
        label_phases(self._graph, self._signature)
        label_layers(self._graph)

    @functools.cached_property
    def graph(self) -> GraphModule:
        """The joint graph. It takes the traced leaves and returns the result's, in tree order.

        So that it can run, each scan is written out, and each cond computes both sides.
        """
        return as_module(unroll(self._graph))

    def __repr__(self) -> str:
        ops = sum(node.op == "call_function" for node in self._graph.nodes)
        inputs = counted(len(self._signature.paths), "input")
        return f"<Traced {printable(self._name)}: {inputs}, {counted(ops, 'op')}>"

    def _accepts(self, arguments: Arguments) -> bool:
        """Whether tracing with these arguments would give this graph again."""
        if arguments.without_places() != self._arguments.without_places():
            return False
        leaves = [arguments.leaves[index] for index in self._traced_leaves]
        device = _compute_device(leaves, self._mesh)
        values = (_abstract_input(leaf, device, self._mesh) for leaf in leaves)
        alike = all(a is b for a, b in zip(values, self._given, strict=True))
        return alike and self._guards.changed(arguments.leaves) is None

    def _differences(self, arguments: Arguments) -> list[str]:
        alike = arguments.key == self._arguments.key
        if alike and (line := self._guards.changed(arguments.leaves)) is not None:
            return [f"a value changed that its Python code reads ({line})"]
        return arguments.differences(self._arguments)


class _Result:
    """The structure of a step's result, and those of its leaves that need no computing."""

    def __init__(self, result: Any) -> None:
        self._leaves, self._structure = tree.flatten(result)
        paths = [f"result.{path}".rstrip(".") for path, _ in tree.leaves_with_path(result)]
        self._computed = []
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor) or is_symbolic(leaf):
                self._computed.append(index)
            elif not isinstance(leaf, int | float) and not is_static_leaf(leaf):
                raise unknown_leaf(paths[index], leaf)
        self.paths = tuple(paths[index] for index in self._computed)

    def take_computed(self) -> list[Any]:
        computed = [self._leaves[index] for index in self._computed]
        for index in self._computed:
            self._leaves[index] = None
        return computed

    def rebuilt(self, computed: Sequence[Any]) -> Any:
        if len(computed) == len(self._leaves):
            return self._structure.unflatten(computed)
        leaves = list(self._leaves)
        for index, value in zip(self._computed, computed, strict=True):
            leaves[index] = value
        return self._structure.unflatten(leaves)

    def placements(self, out_like: Any) -> dict[int, Any]:
        """Where `out_like` puts each computed leaf. None stands for any subtree left free."""
        found: dict[int, Any] = {}
        if out_like is None:
            return found
        numbered = {leaf: index for index, leaf in enumerate(self._computed)}

        def note(like: Any, leaf: Any) -> None:
            if isinstance(like, Tensor) and placement_of(like) and leaf in numbered:
                found[numbered[leaf]] = placement_of(like)

        try:
            tree.map(
                note,
                out_like,
                self._structure.unflatten(range(len(self._leaves))),
                is_leaf=_is_none,
            )
        except Error as error:
            raise Error("out_like does not match the function's result.", str(error)) from None
        return found


def _is_none(value: Any) -> bool:
    return value is None


def _is_under(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(prefix + ".")


def _compute_device(leaves: Sequence[Any], mesh: Mesh | None) -> torch.device:
    """Where traced numbers and abstract values go."""
    if mesh is not None:  # The graph is device-neutral, so a laptop can lower for GPUs.
        on_gpu = mesh.device == "cuda" and torch.cuda.is_available()
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    devices = (leaf.device for leaf in leaves if isinstance(leaf, Tensor))
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def _abstract_input(leaf: Any, device: torch.device, mesh: Mesh | None) -> Tensor:
    if not isinstance(leaf, Tensor):
        return abstract((), torch.float64 if isinstance(leaf, float) else torch.int64, device)
    own = host.compute_device(leaf)
    return abstract(leaf.shape, leaf.dtype, device if mesh or leaf.is_meta else own)


def _pair_outputs_with_inputs(
    paths: Sequence[str],
    values: Sequence[Tensor],
    owners: Sequence[str],
    donated: Container[int],
    result_paths: Sequence[str],
    results: Sequence[Any],
) -> dict[int, int]:
    """Pairs subtrees of the result with arguments, or parts of them, that have the same leaves."""
    unclaimed = list(_subtrees(result_paths, results, range(len(results))))
    found: dict[int, int] = {}
    taken: set[int] = set()
    by_shape: dict[Any, list[list[int]]] = {}
    for _, shape, members in sorted(unclaimed, key=lambda subtree: subtree[2][0]):
        by_shape.setdefault(shape, []).append(members)
    order = sorted(range(len(paths)), key=lambda index: index not in donated)
    subtrees = [
        subtree
        for _, members in itertools.groupby(order, key=owners.__getitem__)
        for subtree in _subtrees(paths, values, list(members))
    ]
    for depth, shape, members in sorted(subtrees, key=lambda subtree: subtree[0]):
        # A lone leaf that matches a part of an argument, as logits may match labels, is chance.
        if taken.intersection(members) or (
            depth and members[0] not in donated and len(members) < 2
        ):
            continue
        match = next((m for m in by_shape.get(shape, ()) if found.keys().isdisjoint(m)), None)
        if match is not None:
            found.update(zip(match, members, strict=True))
            taken.update(members)
    return found


def _subtrees(
    paths: Sequence[str], values: Sequence[Any], members: Sequence[int], depth: int = 0
) -> Iterator[tuple[int, Any, list[int]]]:
    """Each subtree's depth, its leaves' relative paths and types, and their indices."""
    groups: dict[str, list[int]] = {}
    for index in members:
        parts = paths[index].split(".")
        if depth < len(parts):
            groups.setdefault(parts[depth], []).append(index)
    for group in groups.values():
        group = sorted(group, key=paths.__getitem__)
        shape = tuple((tuple(paths[i].split(".")[depth + 1 :]), id(values[i])) for i in group)
        yield depth, shape, group
        yield from _subtrees(paths, values, group, depth + 1)
