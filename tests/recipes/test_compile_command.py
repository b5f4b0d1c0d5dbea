"""`fntrainer compile`, and then `train` on real ranks from a copy of the cache."""

import shutil
from pathlib import Path

import pytest
import torch
from run_case import QUICK, assert_results_close, error_line, results, scratch_folder, train  # noqa: F401

import fntrainer as ft
from fntrainer._jit import history, program_cache
from fntrainer.recipes.cli import main
from fntrainer.runtime import backends
from fntrainer.runtime.backends import cpp, inductor, matmul


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FNTRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    monkeypatch.setattr(backends, "_compiled", {})
    matmul._code.cache_clear()  # An earlier test may have built it into another folder.
    monkeypatch.setattr(history, "cacheable", program_cache.cacheable)
    monkeypatch.setattr(program_cache, "LEAST_SECONDS", -1)
    monkeypatch.setattr(program_cache, "LEAST_RATIO", -1)


def work_of_training(overrides, recipe="tiny"):
    """Trains, and lists each program that had to be lowered and each kernel that was built."""
    work = []
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (program_cache.Entry, "make"), (inductor, "generate"), (cpp, "_compile"):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *x, n=name, fn=original: work.append(n) or fn(*x))
        assert main(["train", recipe, *overrides]) == 0
    return work


@pytest.mark.compiled
@pytest.mark.ranks
def test_ranks_compile_nothing_from_a_copied_folder(monkeypatch, capsys):
    common = ["steps=2", "sample.tokens=3", "model.num_hidden_layers=2"]
    overrides = [*QUICK, "out=run", *common, "mesh.pp=2", "backend=inductor"]
    assert main(["compile", "tiny", *overrides]) == 0
    assert f"for ranks of {torch.get_num_threads()} thread" in capsys.readouterr().out
    assert not Path("run").exists()

    here = str(Path.cwd()).encode()
    assert not any(here in x.read_bytes() for x in Path("cache/compiled").glob("*/*"))
    shutil.move("cache", "another path")
    monkeypatch.setenv("FNTRAINER_CACHE", "another path")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("another machine").absolute()))
    assert ft.launch(work_of_training, 2, overrides) == [[], []]

    assert train(*common, "sample.tokens=0", "out=plain") == 0
    assert_results_close("run", results("plain"))


@pytest.mark.parametrize("layout", [["precision=bf16"], ["mesh.dp=2", "mesh.simulated=true"]])
@pytest.mark.usual("layout0")
def test_it_serves_a_run_in_one_process_too(layout):
    overrides = [*QUICK, "out=run", "steps=1", "lora.rank=2", *layout]
    assert main(["compile", "tiny", *overrides]) == 0
    assert work_of_training(overrides) == []


def test_it_says_when_it_cannot_keep_its_work(monkeypatch, capsys):
    monkeypatch.setenv("FNTRAINER_CACHE", "my text.txt")
    assert main(["compile", "tiny", *QUICK]) == 1
    assert "Cannot write the cache" in error_line(capsys)


@pytest.mark.long
def test_it_serves_a_model_of_transformers():
    from test_pretrained import KEYS, save_base

    save_base("qwen3", num_hidden_layers=4)
    keys = [*KEYS, "lora.rank=2", "mesh.dp=2", "mesh.simulated=true", "parallel.state=fsdp"]
    assert main(["compile", "finetune", *keys]) == 0
    assert work_of_training(keys, recipe="finetune") == []
