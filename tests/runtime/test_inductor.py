"""The default backend. Each region takes seconds to compile, so these steps are few and small."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_trees_close, floats, randn

import fntrainer as ft
from fntrainer.runtime import backends
from fntrainer.runtime.backends import disk_cache, inductor, kernel_cache


def loss(params, x, key):
    with ft.random.seeded(key):
        for index, layer in enumerate(params):
            with ft.scope(f"layers.{index}"):
                x = x + F.dropout((x @ layer["up"]).relu(), 0.25) @ layer["down"]
    return x.square().mean()


def step(params, x, key, rate):
    value, (grads, x_grad) = ft.value_and_grad(loss, (0, 1))(params, x, key)
    new = ft.tree.map(lambda w, g: w - rate * g, params, grads)
    return new, {"loss": value, "again": value, "x": x, "x_grad": x_grad}


def layers(count):
    return [{"up": randn(4, 8, seed=i) / 4, "down": randn(8, 4, seed=i) / 4} for i in range(count)]


def addresses(tree):
    return [leaf.untyped_storage().data_ptr() for leaf in ft.tree.leaves(tree)]


@pytest.mark.compiled
def test_a_step_with_donation_and_dropout(monkeypatch):
    train, x = ft.jit(step, donate_argnums=0), randn(6, 4)
    params, expected, history = layers(2), layers(2), []
    homes = addresses(params)
    for seed, rate in [(0, 0.1), (1, 0.2), (0, 0.3)]:
        params, metrics = train(params, x, ft.random.key(seed), rate)
        expected, expected_metrics = step(expected, x, ft.random.key(seed), rate)
        history.append((metrics, expected_metrics))
    assert_trees_close(params, expected)
    assert_trees_close(*zip(*history, strict=True))
    assert addresses(params) == homes
    memory = addresses((params, x, [metrics for metrics, _ in history]))
    assert len(set(memory)) == len(memory)

    # A deeper model needs no new code.
    compiled = []
    monkeypatch.setattr(backends, "_compiled", dict(backends._compiled))
    monkeypatch.setattr(backends.jobs, "compile_graph", lambda *args: compiled.append(args))
    train.lower(layers(6), x, ft.random.key(0), 0.1).compile()
    assert compiled == []


@pytest.mark.compiled
def test_equal_results_get_memory_of_their_own():
    init = ft.jit(lambda w: (torch.zeros_like(w), torch.zeros_like(w), (w * 2).T, (w * 2).T))
    w = randn(2, 3)
    results = init(w), init(w)
    assert_trees_close(results[1], (w * 0, w * 0, w.T * 2, w.T * 2))
    assert len(set(addresses(results))) == 8


def run_python(script, *args, **environment):
    root = str(Path(__file__).parents[2])
    done = subprocess.run(
        [sys.executable, "-c", script, *args],
        env=os.environ | {"PYTHONPATH": root} | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


CUSTOM_BACKWARD = """
import json, sys, torch
from torch._dynamo.utils import counters
import fntrainer as ft

def gradient(factor):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * factor)

    counters.clear()
    found = ft.jit(ft.grad(lambda x: Scaled.apply(x).sum()))(torch.ones(())).item()
    cache = (counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("hit", "miss"))
    return found, *cache, "torch._inductor.lowering" in sys.modules

print(json.dumps([gradient(int(factor)) for factor in sys.argv[1:]]))
"""


@pytest.mark.compiled
def test_the_disk_cache_serves_the_next_process_and_is_never_stale(tmp_path):
    cache = {"FNTRAINER_CACHE": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")}
    assert run_python(CUSTOM_BACKWARD, "1", **cache) == [[1, 0, 1, True]]
    assert run_python(CUSTOM_BACKWARD, "1", "2", **cache) == [[1, 0, 0, False], [2, 0, 1, True]]


@pytest.mark.compiled
def test_a_custom_op_whose_results_change_shape_is_compiled_anew(monkeypatch):
    for shape in ((2, 3), (3, 2)):

        @torch.library.custom_op("tests::reshaped", mutates_args=())
        def reshaped(x: torch.Tensor) -> torch.Tensor:
            return x.reshape(shape).clone()  # noqa: B023

        reshaped.register_fake(lambda x, shape=shape: x.new_empty(shape))
        monkeypatch.setattr(backends, "_compiled", {})
        assert ft.jit(lambda x: reshaped(x) * 2)(randn(6)).shape == shape


@pytest.mark.compiled
def test_a_remembered_library_serves_only_the_same_setting(monkeypatch):
    def fn(table, rows):
        return table[rows] @ table

    def was_generated():
        monkeypatch.setattr(backends, "_compiled", {})
        generated.clear()
        jitted = ft.jit(fn)
        assert torch.equal(jitted(table, rows), fn(table, rows))
        with pytest.raises(IndexError, match="out of bounds"):
            jitted(table, rows + 1)
        return bool(generated)

    table, rows = torch.arange(256.0).view(16, 16), torch.arange(16).flip(0)
    generated, generate = [], inductor.generate
    monkeypatch.setattr(inductor, "generate", lambda *a: generated.append(a) or generate(*a))
    was_generated()
    assert not was_generated()
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "processor", uuid.uuid4().__str__)
        assert was_generated()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: b"[")
        assert was_generated()
    key = "any region"
    before = kernel_cache.name_of(key)
    with torch._inductor.config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        assert kernel_cache.name_of(key) != before
    with torch._inductor.config.patch(force_disable_caches=True):
        assert kernel_cache.name_of(key) is None


NO_COMPILER = """
import json, warnings, torch
import fntrainer as ft

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [ft.jit(fn)(torch.tensor(-3.0)).item() for fn in (torch.abs, torch.square)]
messages = [str(w.message) for w in caught if w.category is ft.PerformanceWarning]
print(json.dumps([results, messages]))
"""


def test_without_a_compiler_it_warns_once_and_runs(tmp_path):
    results, messages = run_python(NO_COMPILER, CXX=str(tmp_path / "no-compiler"))
    assert results == [3, 9]
    assert len(messages) == 1 and "No C++ compiler" in messages[0]


@pytest.fixture
def two_threads():
    """With several threads, an error thrown inside a kernel would abort the process."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.compiled
@pytest.mark.usefixtures("two_threads")
def test_a_bad_index_raises_as_it_does_eagerly():
    def fn(table, indices, power):
        tokens, rows, picks, labels = indices
        x = F.embedding(tokens, table) + table.index_select(0, rows) + table[picks]
        return F.cross_entropy(x, labels) * 2**power

    table, good = randn(10, 10), torch.arange(4 * 4096).view(4, -1) % 10
    good[2, 0], good[3, 0] = -10, -100
    jitted = ft.jit(fn)
    for row, bad in [(0, -1), (0, 10), (1, -1), (2, -11), (2, 10), (3, -1), (3, 10)]:
        indices = good.clone()
        indices[row, 4000] = bad
        for run in (fn, jitted):
            with pytest.raises(IndexError, match=r"out of (bounds|range)"):
                run(table, indices, 1)
    with pytest.raises(RuntimeError, match="negative power"):
        jitted(table, good, -1)
    assert_trees_close(jitted(table, good, 1), fn(table, good, 1))


@pytest.mark.compiled
def test_masks_are_stored_and_loaded_as_booleans_up_to_the_last():
    def fn(x, mask):
        return x > 0, torch.where(mask, x, -x)

    x = randn(3, 37, dtype=torch.float32)
    found, expected = ft.jit(fn)(x, x.flip(1) > 0), fn(x, x.flip(1) > 0)
    assert torch.equal(found[0].view(torch.uint8), expected[0].view(torch.uint8))
    assert torch.equal(found[1], expected[1])


@pytest.mark.compiled
def test_an_op_that_inductor_only_calls_compiles_where_ci_is_set(monkeypatch):
    from torch._inductor import config, lowering

    in_place = torch.ops.aten.addmm_.default
    monkeypatch.setenv("CI", "true")
    monkeypatch.delitem(lowering.lowerings, in_place, raising=False)
    # A chunked loss adds to the head's gradient in place.
    labels, given = torch.arange(2048), (floats(2**14, 8), floats(2048, 8))
    step = ft.grad(lambda w, x: F.cross_entropy(x @ w.T, labels))
    with config.patch(force_disable_caches=True):
        assert_trees_close(ft.jit(step)(*given), step(*given), 1e-5)
    assert in_place in lowering.fallbacks
