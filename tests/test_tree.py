"""ft.tree."""

import collections
import dataclasses
import operator

import pytest
import torch
from helpers import assert_jit_matches, assert_trees_close, eager_jit, randn

import fntrainer as ft
from fntrainer import tree

Pair = collections.namedtuple("Pair", "left right")


@tree.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: torch.Tensor
    repeats: int = dataclasses.field(default=1, metadata={"static": True})


def test_leaves_come_in_sorted_order_with_dotted_paths():
    value = {"b": [1, None, Pair(2, 3)], "a": Layer(4)}
    paths = ["a.weight", "b.0", "b.2.left", "b.2.right"]
    assert tree.leaves_with_path(value) == list(zip(paths, [4, 1, 2, 3], strict=True))
    assert tree.leaves(tree.map_with_path(lambda path, _: path, value)) == paths
    assert tree.unflatten(tree.structure(value), tree.leaves(value)) == value
    assert tree.reduce(operator.add, value, 10) == 20


def test_map_matches_by_key_and_takes_subtrees_from_later_trees():
    assert tree.map(operator.sub, {"a": 5, "b": 7}, {"b": 1, "a": 2}) == {"a": 3, "b": 6}
    assert tree.map(operator.mul, [2], [[1]]) == [[1, 1]]
    assert tree.map(len, {"a": [1, 2]}, is_leaf=lambda x: isinstance(x, list)) == {"a": 2}


@pytest.mark.parametrize(
    ("other", "message"),
    [({"a": [1]}, r"first has \['a.1'\]"), ({"a": (1, 2)}, "list"), (None, "first has")],
)
def test_a_mismatch_is_named(other, message):
    with pytest.raises(ft.Error, match=message):
        tree.map(operator.add, {"a": [1, 2]}, other)


def test_a_dataclass_passes_through_jit_and_grad_with_static_fields():
    step = eager_jit(ft.grad(lambda layer: layer.weight.repeat(layer.repeats).sum()))
    for repeats in (2, 3):
        assert_trees_close(
            step(Layer(torch.ones(2), repeats)), Layer(torch.ones(2) * repeats, repeats)
        )


def test_a_dataclass_that_checks_its_fields_sees_only_tensors():
    @tree.register_dataclass
    @dataclasses.dataclass
    class Checked:
        x: torch.Tensor

        def __post_init__(self):
            assert self.x.ndim == 1

    assert_jit_matches(lambda box: Checked(box.x * 2), Checked(randn(2)))


def test_register_node():
    class Box:
        def __init__(self, content):
            self.content = content

    tree.register_node(Box, lambda box: ([box.content], None, ["content"]), lambda _, c: Box(*c))
    assert tree.leaves_with_path([Box(1)]) == [("0.content", 1)]
    assert_jit_matches(lambda box: Box(box.content + 1), Box(randn(2)))


def test_bad_registrations():
    with pytest.raises(ft.Error, match="not a dataclass"):
        tree.register_dataclass(int)
    with pytest.raises(ft.Error, match="each field"):
        tree.register_dataclass(dataclasses.make_dataclass("Two", ["a", "b"]), ["a"], [])


def test_transformers_outputs_are_trees():
    from transformers.modeling_outputs import CausalLMOutput

    output = eager_jit(lambda x: CausalLMOutput(loss=x.sum(), logits=x))(randn(2))
    assert isinstance(output, CausalLMOutput) and output.loss == randn(2).sum()
    assert [path for path, _ in tree.leaves_with_path(output)] == ["loss", "logits"]
