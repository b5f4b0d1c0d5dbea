"""The manual's examples run, each page as one script."""

import re
from pathlib import Path

import llama_case
import pytest
import torch

import fntrainer as ft
from fntrainer.models import llama

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def a_readers_own_step(monkeypatch):
    """What two pages leave to the reader. Their code runs here on the eager backend."""
    for name in ("mine::project", "mine::running_sum"):
        torch.library.custom_op(name, torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    monkeypatch.setitem(ft.jit.__kwdefaults__, "backend", "eager")
    case = llama_case.case(1)
    names = dict(zip(("params", "opt_state", "batch"), case.args(), strict=True))
    own = {"step": case.step, "config": case.config, "opt": case.optimizer}
    return names | own | {"ft": ft, "tp": llama.tensor_parallel("tp")}


PRINTED = {
    "auto-shard": "fsdp={",
    "cudagraph": "True",
    "debugging": "running_sum",
    "extending": "all_reduce(_to_copy",
    "launching": "[21, 21]",
    "pipelines": "bubble",
    "planning": "Estimates for step on 16 x A100",
}
COMPUTED = {
    "optimizers": lambda names: names["eval_params"]["w"],
    "sharding": lambda names: names["metrics"]["loss"],
}


MARKS = {"launching": pytest.mark.ranks, "tour": pytest.mark.compiled}


@pytest.mark.parametrize(
    "page", [pytest.param(x, id=x.stem, marks=MARKS.get(x.stem, ())) for x in PAGES if blocks_of(x)]
)
def test_examples_run(page, capsys, monkeypatch):
    torch.manual_seed(0)
    names = a_readers_own_step(monkeypatch) if page.stem in ("cudagraph", "sharding") else {}
    # `from_local` needs real ranks, on which test_distributed.py calls it in the same way.
    blocks = [block for block in blocks_of(page) if "ft.from_local(" not in block]
    exec(compile("\n".join(blocks), page, "exec"), names)
    if page.stem == "architecture":  # The page shows this very output.
        shown = re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL)
        assert capsys.readouterr().out == "".join(shown)
    elif page.stem in PRINTED:
        assert PRINTED[page.stem] in capsys.readouterr().out
    else:
        assert COMPUTED.get(page.stem, lambda names: names["loss"])(names).isfinite().all()


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {name}#{anchor}"
