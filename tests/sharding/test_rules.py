"""Every sharding rule and every reshard, against the unsplit op, on seeded shapes and layouts."""

import dataclasses
import functools
import itertools
import math
import random
import zlib

import pytest
import torch
from helpers import assert_trees_close, eager_jit, randn
from rule_cases import CASES
from torch.fx import Interpreter, map_arg

import fntrainer as ft
from fntrainer.compiler.spmd.splitter import Splitter
from fntrainer.ir import collectives, loops
from fntrainer.sharding.layout import REPLICATED, Partial, Split
from fntrainer.sharding.propagate import ShardingPlan
from fntrainer.sharding.reshard import Axis, reshard
from fntrainer.sharding.rules import RULES, operands_of, shapes_of, strategy_for
from fntrainer.transforms import microbatch, shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


@dataclasses.dataclass(frozen=True)
class OneRank(Axis):
    """Notes what it sends in `posted`. A second run, when all have, gets the real results."""

    rank: int
    posted: dict

    def index(self, device):
        return torch.tensor(self.rank)

    def all_gather(self, x):
        self.posted[self.rank] = x
        return torch.stack([self.posted.get(rank, x) for rank in range(self.size)])

    def all_reduce(self, x, reduction):
        return functools.reduce(COMBINE[reduction], self.all_gather(x))

    def reduce_scatter(self, x, reduction):
        return self.all_reduce(x, reduction)[self.rank]

    def all_to_all(self, x):
        return self.all_gather(x)[:, self.rank]


class EagerBuilder:
    """Lets the splitter run its ops at once, which is far quicker than tracing them."""

    def call(self, fn, *args, **kwargs):
        return fn(*args, **kwargs)

    inline = apply = call


def owned(length, split, ranks, rank):
    """For each element of a rank's part: its global index, and whether it is real or padding."""
    chunk = math.ceil(split.size / ranks)
    middle = torch.arange(rank * chunk, (rank + 1) * chunk)
    index = torch.arange(length).reshape(split.outer, split.size, -1)
    index = index[:, middle.clamp(max=split.size - 1)]
    return index.flatten(), (middle < split.size)[:, None].expand_as(index).flatten()


def parts_of(x, layout, ranks):
    if isinstance(layout, Split):
        indices = (owned(x.shape[layout.dim], layout, ranks, rank)[0] for rank in range(ranks))
        return [x.index_select(layout.dim, index) for index in indices]
    return [x] * ranks


def assert_parts_make(parts, layout, expected):
    if isinstance(layout, Partial):
        parts = [functools.reduce(COMBINE[layout.reduction], parts)]
    for rank, part in enumerate(parts):
        wanted = expected
        if isinstance(layout, Split):
            index, real = owned(expected.shape[layout.dim], layout, len(parts), rank)
            part = part.index_select(layout.dim, real.nonzero()[:, 0])
            wanted = expected.index_select(layout.dim, index[real])
        assert_trees_close(part, wanted, 1e-10)


def splits_of(shape, dim, ranks):
    length = shape[dim]
    pairs = itertools.product(range(1, length + 1), range(2, length + 1))
    return [
        Split(dim, outer, size)
        for outer, size in pairs
        if length % (outer * size) == 0 and (size == ranks or size % ranks)
    ]


def seeded(name):
    return random.Random(zlib.crc32(name.encode()))


@functools.cache
def case_input(name):
    return randn(*seeded(name).sample([4, 5, 6, 8], 4))


@functools.cache
def strategies(name):
    """For each op of a case and each dimension that it touches, an even and an uneven split."""
    module = eager_jit(CASES[name]).trace(case_input(name)).graph
    rng, found = seeded(name), {}
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        shapes = shapes_of(node)
        kind = (node.target, repr(map_arg((node.args, node.kwargs), lambda _: 0)), *shapes)
        for tensor, shape in enumerate(shapes):
            for dim in range(len(shape)):
                options = [(r, s) for r in (2, 3, 4) for s in splits_of(shape, dim, r)]
                for ranks, split in rng.sample(options, min(len(options), 4)):
                    if strategy := strategy_for(node, tensor, split, ranks):
                        dims = strategy.factor.dims if strategy.factor else (tensor, dim)
                        found[kind, dims, split.size == ranks] = node, strategy, ranks
    return module, list(found.values())


def run_on_rank(node, strategy, operands, axis):
    splitter = Splitter(node.graph, axis, ShardingPlan())
    splitter.builder, remaining = EagerBuilder(), iter(operands)
    splitter.need = lambda value, layout: next(remaining)  # One value may come in two layouts.
    splitter.run(node, strategy)
    return as_tuple(splitter.local[node])


def as_tuple(value):
    return tuple(value) if isinstance(value, tuple | list) else (value,)


@pytest.mark.parametrize("name", CASES)
def test_each_split_of_each_op_gives_the_whole_result(name):
    module, found = strategies(name)
    interpreter = Interpreter(module, garbage_collect_values=False)
    interpreter.run(case_input(name))
    assert found
    for node, strategy, ranks in found:
        wholes = map(interpreter.env.get, operands_of(node))
        operands = list(map(parts_of, wholes, strategy.operands, itertools.repeat(ranks)))
        results = [
            run_on_rank(node, strategy, [x[rank] for x in operands], OneRank("x", ranks, rank, {}))
            for rank in range(ranks)
        ]
        expected = as_tuple(interpreter.env[node])
        for index, (layout, wanted) in enumerate(zip(strategy.results, expected, strict=True)):
            try:
                if wanted is not None:
                    assert_parts_make([result[index] for result in results], layout, wanted)
            except AssertionError as error:
                error.add_note(f"{node.format_node()} on {ranks} ranks, by {strategy}")
                raise


def test_no_rule_lacks_a_case():
    used = {node.target for name in CASES for node, _, _ in strategies(name)[1]}
    # These appear only between the passes for two axes, which the next test runs.
    between_axes = {*collectives.COLLECTIVES, *collectives.CARRIES, collectives.PIN}
    # No traced graph has these. The tests of the passes that write them split them.
    written = ("fp8_mm", "keeps_promise", "probe", "split_attention")
    by_passes = {op for op in RULES if str(op).removeprefix("fntrainer.").startswith(written)}
    missing = set(RULES) - used - between_axes - by_passes - loops.MARKERS - loops.LAYER_MARKERS
    assert not missing, f"Add cases to rule_cases.py for {sorted(map(str, missing))}."


def random_spec(rng, axes, ndim):
    dims = [[] for _ in range(ndim)]
    for axis in rng.sample(axes, len(axes)):
        rng.choice(dims).append(axis)
    return ft.P(*dims)


# Their ops have local forms, which the pass for the second axis must split in turn.
LOCAL_FORMS = "halves pad embedding gather index_add index_rows put_rows packed_attention any mark"


@pytest.mark.parametrize("name", LOCAL_FORMS.split())
def test_a_case_matches_one_device_on_a_random_layout(name):
    rng, x = seeded(name), case_input(name)
    mesh = ft.Mesh(a=rng.choice([2, 3]), b=2).simulated()
    split = shard({"x": random_spec(rng, ["a", "b"], 4)})
    found = eager_jit(lambda x: CASES[name](x), split, mesh=mesh)(x)
    assert_trees_close(ft.device_get(found), CASES[name](x), 1e-9)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usual("0", "1")
def test_collectives_and_carries_of_one_axis_split_along_the_next(seed):
    def step(w, batch):
        hidden = ft.tag(ft.tag(batch @ w, "first").tanh(), "second")
        return hidden, hidden.amax(0), ft.tag(hidden.sum(1), "third").cos()

    rng, axes = random.Random(seed), ["a", "b", "c"]
    w, batch = randn(6, 5), randn(rng.choice([7, 8]), 4, 6)
    specs = {"w": random_spec(rng, axes, 2), "batch": random_spec(rng, axes, 3)}
    tags = {"first": 3, "second": 3, "third": 2}
    tags = {tag: random_spec(rng, axes, ndim) for tag, ndim in tags.items()}
    mesh = ft.Mesh(a=2, b=rng.choice([2, 3]), c=2).simulated()
    jitted = eager_jit(step, shard(specs, tags=tags), microbatch(1 + seed % 3), mesh=mesh)
    assert_trees_close(ft.device_get(jitted(w, batch)), step(w, batch))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.bool])
@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_every_reshard_keeps_the_value(ranks, dtype):
    rng = random.Random(ranks)
    shape = rng.sample([3, 4, 6, 7, 10, 12], 3)
    terms = [(randn(*shape, seed=rank) * 3).to(torch.int32).to(dtype) for rank in range(ranks)]
    splits = [s for dim in range(3) for s in splits_of(shape, dim, ranks)]
    layouts = [REPLICATED, *map(Partial, COMBINE), *rng.sample(splits, min(len(splits), 8))]
    for source, target in itertools.product(layouts, repeat=2):
        is_partial = isinstance(source, Partial)
        whole = functools.reduce(COMBINE[source.reduction], terms) if is_partial else terms[0]
        parts = terms if is_partial else parts_of(whole, source, ranks)
        posted = {}
        for _ in range(2):
            axes = (OneRank("x", ranks, rank, posted) for rank in range(ranks))
            found = [reshard(parts[axis.rank], source, target, axis) for axis in axes]
        assert_parts_make(found, target, whole)
        if isinstance(target, Split):  # Even padding holds values that the tensor has.
            assert_trees_close(found, parts_of(whole, target, ranks))
