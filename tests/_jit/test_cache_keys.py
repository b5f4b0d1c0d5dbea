"""No cache serves a program or a kernel that was made for something else."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from helpers import eager_jit

import fntrainer as ft
from fntrainer.runtime import backends
from fntrainer.runtime.backends import kernel_cache


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: Any


class Named(NamedTuple):
    k: Any


class ByHand:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k

    def __eq__(self, other):
        return self.k == other.k

    def __hash__(self):
        return hash(self.k)


@ft.tree.register_dataclass
@dataclasses.dataclass
class WithMeta:
    k: Any = dataclasses.field(metadata={"static": True})


@pytest.mark.filterwarnings("ignore::fntrainer.PerformanceWarning")
@pytest.mark.parametrize(
    "wrap, unwrap, static",
    [
        (lambda k: k, lambda x: x, 1),
        (Frozen, lambda x: x.k, 1),
        (ByHand, lambda x: x.k, 1),
        (lambda k: Named(Frozen((k,))), lambda x: x.k.k[0], 1),
        (lambda k: frozenset([k]), min, 1),
        (WithMeta, lambda x: x.k, ()),
        (lambda k: {k: None}, min, ()),
    ],
)
def test_equal_static_values_of_other_types_compile_again(wrap, unwrap, static):
    train, x = (
        eager_jit(lambda x, given: x * unwrap(given), static_argnums=static),
        torch.tensor([3]),
    )
    assert [train(x, wrap(k)).dtype for k in (2, 2.0, 2)] == [
        torch.int64,
        torch.float32,
        torch.int64,
    ]
    assert [bool(train(x, wrap(k)).signbit()) for k in (0.0, -0.0)] == [False, True]
    with pytest.raises(ft.Error, match="other arguments"):
        train.lower(x, wrap(2)).compile()(x, wrap(2.0))


def times(constant):
    def edit(module):
        module.register_buffer("factor", constant)
        output = module.graph.output_node()
        with module.graph.inserting_before(output):
            operands = output.args[0][0], module.graph.get_attr("factor")
            output.args = ((module.graph.call_function(torch.mul, operands),),)
        return module

    return ft.transform("schedule")(lambda program: program.map_graphs(edit))


@pytest.mark.compiled
@pytest.mark.smoke
def test_a_transforms_constant_is_never_stale(monkeypatch):
    def run(constant):
        return ft.jit(lambda x: x + 1, times(constant))(torch.ones(1)).item()

    assert [run(torch.tensor([c])) for c in (2.0, 5.0)] == [4, 10]
    monkeypatch.setattr(backends, "_compiled", {})  # Only the disk remembers, as in a new process.
    assert run(torch.tensor([7.0])) == 14


@pytest.mark.cuda(standin=True)
def test_each_gpu_has_its_own_kernel(monkeypatch):
    devices = []

    def compile_graph(region, reuses):
        devices.extend(region.devices)
        return backends.compile_region(region, reuses, "eager")

    monkeypatch.setattr(backends.jobs, "compile_graph", compile_graph)
    monkeypatch.setattr(backends, "_compiled", {})
    train = ft.jit(torch.sin)
    assert [train(torch.ones(3, device=f"cuda:{n}")).device.index for n in (0, 1)] == [0, 1]
    assert [device.index for device in devices] == [0, 1]


def test_source_that_changes_under_a_process_is_not_trusted(tmp_path, monkeypatch):
    package = tmp_path / "fntrainer"
    package.mkdir()
    for name in ("__init__.py", "_gc.py", "_source.py"):
        shutil.copy(Path(ft.__file__).with_name(name), package)

    def digest(edit=""):
        script = f"import fntrainer; {edit}print(fntrainer._source.digest())"
        run = [sys.executable, "-B", "-c", script]
        return subprocess.check_output(run, cwd=tmp_path, text=True, timeout=60).strip()

    before = digest()
    assert digest() == before
    assert digest("open('fntrainer/later.py', 'w').write('x = 1'); ") == "None"
    assert digest() not in (before, "None")
    monkeypatch.setattr(kernel_cache._source, "digest", lambda: None)
    assert kernel_cache.name_of("any key") is None
