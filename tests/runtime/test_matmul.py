"""The project's own matmul kernel, on any processor that can run it."""

import itertools
import re

import pytest
import torch
from helpers import assert_trees_close, floats

import fntrainer as ft
from fntrainer.compiler.lower import finish
from fntrainer.ops import _grouped
from fntrainer.runtime import backends
from fntrainer.runtime.backends import _inductor_api, kernel_cache, matmul

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)


def whole_numbers(*shape, seed=0):
    """Their products sum exactly, in any order."""
    return (floats(*shape, seed=seed) * 4).round()


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "part of a wider matrix": lambda x: torch.cat([x[:, :1], x, x], 1)[:, 1 : 1 + x.shape[1]],
    "every other element": lambda x: torch.stack([x, -x], 2)[..., 0],
    "one row, repeated": lambda x: x[:1].expand_as(x),
    "one column, repeated": lambda x: x[:, :1].expand_as(x),
}


def multiplied(left, right, threads):
    framed = torch.full((len(left) + 2, right.shape[1]), torch.nan)
    matmul._multiply(left, right, threads, out=framed[1:-1])
    assert framed[[0, -1]].isnan().all()
    return framed[1:-1]


# Last strips of each height; several bands, blocks and panels; rows or columns split.
@pytest.mark.parametrize(
    "sizes",
    [
        (8, 8, 16),
        (16, 16, 16),
        (17, 23, 48),
        (33, 137, 16),
        (33, 137, 32),
        (104, 264, 80),
        (55, 390, 784),
    ],
)
def test_every_layout_and_edge_is_exact(sizes):
    left, right = whole_numbers(*sizes[:2]), whole_numbers(*sizes[1:], seed=1)
    for first, second, threads in itertools.product(LAYOUTS, LAYOUTS, (1, 3)):
        a, b = LAYOUTS[first](left), LAYOUTS[second](right)
        assert torch.equal(multiplied(a, b, threads), a @ b), (first, second, threads)


def test_rounding_depends_on_neither_threads_nor_other_rows_and_is_small():
    left, right = floats(96, 1024), floats(1024, 64, seed=1)
    found = multiplied(left, right, 1)
    assert torch.equal(found, multiplied(left, right, 4))
    assert torch.equal(found[:16], multiplied(left[:16], right, 2))
    exact = left.double() @ right.double()
    assert (found - exact).norm() < 2 * (left @ right - exact).norm()


def test_a_value_that_is_not_finite_reaches_its_row_alone():
    left, right = whole_numbers(16, 16), whole_numbers(16, 32, seed=1)
    left[3, 5], left[9, 0] = torch.nan, torch.inf
    torch.testing.assert_close(multiplied(left, right, 1), left @ right, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("counts", [[3, 0, 5, 0], [0, 0, 0], [0, 300], [140, 1, 7, 130, 2]])
def test_groups_are_exact_and_padding_is_zero(counts, threads, monkeypatch):
    ends = torch.tensor(counts).cumsum(0).int()
    rows, others = whole_numbers(300, 21), whole_numbers(300, 32)
    matrices = whole_numbers(len(counts), 32, 21)
    expected = (
        _grouped.PRODUCT(rows, matrices, ends, True, 0),
        _grouped.OUTER(rows, others, ends, 0),
    )
    rows[ends[-1] :] = others[ends[-1] :] = torch.nan
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda _, *shape: torch.full(shape, torch.nan))
    for right in (matrices.mT, matrices.mT.contiguous()):
        assert torch.equal(matmul._product(rows, right, ends), expected[0])
    assert torch.equal(matmul._outer(rows, others, ends), expected[1])


@pytest.fixture
def sources(monkeypatch):
    """The code that Inductor generates, on a processor that prefers the kernel."""
    found, compile_ = [], _inductor_api.compile_module

    def recording(*args):
        compiled = compile_(*args)
        found.append(compiled[1])
        return compiled

    monkeypatch.setattr(finish, "has_slow_blas", lambda: True)
    monkeypatch.setattr(kernel_cache, "name_of", lambda key: None)
    monkeypatch.setattr(backends, "_compiled", {})
    monkeypatch.setattr(_inductor_api, "compile_module", recording)
    return found


@pytest.mark.compiled
def test_a_compiled_step_uses_it_for_every_matmul_that_suits(sources):
    def step(params, batch):
        def loss(params):
            return torch.nn.functional.linear(batch, *params).square().sum()

        return ft.value_and_grad(loss)(params)

    params, batch = (whole_numbers(32, 16), whole_numbers(32)), whole_numbers(32, 16, seed=1)
    assert_trees_close(ft.jit(step)(params, batch), step(params, batch))
    code = "".join(sources)
    assert "fntrainer_matmul_out(" in code and "mm_out(" not in code


@pytest.mark.compiled
def test_thin_factors_use_it_in_forward_and_backward(sources):
    step = ft.value_and_grad(lambda a, b, x: (x @ a.T @ b.T).square().sum(), argnums=(0, 1, 2))
    args = whole_numbers(8, 16) / 4, whole_numbers(32, 8) / 4, whole_numbers(48, 16, seed=1) / 4
    assert_trees_close(ft.jit(step)(*args), step(*args), 1e-5)
    assert "cpu_mm_out(" not in "".join(sources) and "fntrainer_matmul_out(" in "".join(sources)


@pytest.mark.compiled
def test_compiled_experts_use_it(sources):
    def step(params, x, chosen):
        weights = torch.ones(chosen.shape)
        return ft.value_and_grad(lambda p: ft.ops.experts(x, chosen, weights, *p).sum())(params)

    params = [floats(4, 16, 16, seed=seed) / 4 for seed in range(3)]
    args = params, floats(12, 16), torch.tensor([[0, 3], [3, -1], [1, 0]] * 4)
    assert_trees_close(ft.jit(step)(*args), step(*args), 1e-5)
    code = "".join(sources)
    assert "matmul_groups" in code and "matmul_outers" in code
    assert "fntrainer.grouped_" not in re.sub(r"#.*", "", code)


@pytest.mark.compiled
def test_the_python_wrapper_calls_it_too_and_other_matmuls_are_left_alone(sources):
    def fn(x, w):
        scaled = torch.addmm(x, x, w, beta=2, alpha=3)
        return (x @ w.T).cummax(0).values, scaled, x[:5] @ w, x.double() @ w.double()

    x, w = whole_numbers(16, 16), whole_numbers(16, 16, seed=1)
    assert_trees_close(ft.jit(fn)(x, w), fn(x, w))
    assert "".join(sources).count(f"extern_kernels.{matmul._SYMBOL}(") == 2
