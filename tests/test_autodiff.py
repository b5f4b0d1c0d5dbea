"""value_and_grad, alone and with torch.func, with and without jit."""

import pytest
import torch
from helpers import assert_trees_close, eager_jit, randn
from torch import func

import fntrainer as ft


@pytest.fixture(params=["plain", "jit"])
def run(request):
    return lambda fn, *args: (eager_jit(fn) if request.param == "jit" else fn)(*args)


def cubes(x):
    return x.pow(3).sum()


def test_value_aux_and_structure(run):
    def loss(params, scale):
        return cubes(params["w"]) * scale, {"twice": params["w"] * 2, "name": "aux"}

    x, count = randn(3), torch.tensor([4])
    params = {"w": x, "unused": [randn(2), None], "count": count}
    grads = {"w": 6 * x**2, "unused": [randn(2) * 0, None], "count": count * 0}
    aux = {"twice": x * 2, "name": "aux"}
    found = run(ft.value_and_grad(loss, has_aux=True), params, 2)
    assert_trees_close(found, ((2 * cubes(x), aux), grads))
    assert_trees_close(run(ft.grad(loss, has_aux=True), params, 2), (grads, aux))
    assert not any(
        getattr(leaf, "requires_grad", False) for leaf in ft.tree.leaves((found, params))
    )


@pytest.mark.parametrize("argnums", [1, -1, (0,), (1, 0)])
def test_argnums(run, argnums):
    a, b = randn(3), randn(3, seed=1)
    expected = ft.tree.map(lambda position: (b, a)[position], argnums)
    assert_trees_close(run(ft.grad(torch.dot, argnums), a, b), expected)


def test_one_tensor_in_two_leaves_has_two_gradients(run):
    x = randn(3)
    found = run(lambda x: ft.grad(lambda p: (p[0] * 2 + p[1] * 3 + x).sum())([x, x]), x)
    assert_trees_close(found, [x * 0 + 2, x * 0 + 3])


def test_a_constant_loss_has_zero_gradients(run):
    assert_trees_close(run(ft.grad(lambda x: torch.ones(())), randn(2)), randn(2) * 0)


def test_stop_gradient(run):
    loss = ft.grad(lambda x: (x * ft.stop_gradient({"x": x, "n": 1})["x"]).sum())
    assert_trees_close(run(loss, randn(3)), randn(3))


@pytest.mark.parametrize("inner", [ft.grad, func.grad])
@pytest.mark.parametrize("outer", [ft.grad, func.grad])
def test_gradients_nest(run, outer, inner):
    x = randn(3)
    assert_trees_close(run(outer(lambda x: inner(cubes)(x).square().sum()), x), 36 * x**3)
    # The inner derivative must not see the outer variable as its own.
    confusable = outer(lambda x: (x * inner(lambda y: (x * y).sum())(x)).sum())
    assert_trees_close(run(confusable, x), 2 * x)


def test_an_inner_value_and_aux_stay_differentiable(run):
    def outer(x):
        (value, aux), _ = ft.value_and_grad(lambda y: (cubes(x * y), x * 2), has_aux=True)(
            x * 0 + 1
        )
        return value + aux.sum()

    assert_trees_close(run(ft.grad(outer), randn(3)), 3 * randn(3) ** 2 + 2)


def test_with_vmap_and_jvp(run):
    x, v = randn(4, 3), randn(4, 3, seed=1)
    assert_trees_close(run(func.vmap(ft.grad(cubes)), x), 3 * x**2)
    assert_trees_close(run(ft.grad(lambda x: func.vmap(cubes)(x).sum()), x), 3 * x**2)
    assert_trees_close(run(lambda x, v: func.jvp(ft.grad(cubes), (x,), (v,))[1], x, v), 6 * x * v)
    along = ft.grad(lambda x, v: func.jvp(cubes, (x,), (v,))[1])
    assert_trees_close(run(along, x, v), 6 * x * v)
    assert_trees_close(run(func.hessian(cubes), x[0]), torch.diag(6 * x[0]))


def test_per_example_gradients_of_a_module(run):
    module, x = (
        torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.LayerNorm(2)).double(),
        randn(4, 3),
    )
    model = ft.from_module(module)
    by_us = ft.grad(lambda p, x: cubes(model.apply(p, x)))
    by_torch = func.grad(lambda p, x: cubes(func.functional_call(module, p, (x,))))
    expected = ft.tree.map(lambda *rows: torch.stack(rows), *(by_torch(model.params, r) for r in x))
    for gradient in (by_us, by_torch):
        assert_trees_close(run(func.vmap(gradient, (None, 0)), model.params, x), expected, 1e-10)


def test_autograd_itself_works_in_a_step(run):
    def step(x):
        x = x.detach().requires_grad_()
        cubes(x).backward()
        x.sum().backward()
        return x.grad

    assert_trees_close(run(step, randn(3)), 3 * randn(3) ** 2 + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ft.grad(cubes, has_aux=True)(randn(2)), r"must return \(value, aux\)"),
        (lambda: ft.grad(cubes)(x=randn(2)), "by position"),
        (lambda: ft.grad(cubes, (0, -1))(randn(2)), "twice"),
        (lambda: ft.grad(cubes)(torch.nn.Linear(2, 2)), "from_module"),
    ],
)
def test_bad_uses(call, message):
    with pytest.raises(ft.Error, match=message):
        call()
