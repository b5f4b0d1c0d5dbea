"""Runs in processes of their own, which are killed, signalled and restarted."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from run_case import (
    QUICK,
    ROOT,
    assert_results_close,
    forked_ranks,
    results,
    saved_steps,
    scratch_folder,  # noqa: F401
    started,
    train,
    wait_for,
)

from fntrainer.runtime.distributed.launch import _serve_store

FSDP = "mesh.dp=2 parallel.state=fsdp"
OTHERS = [FSDP, "mesh.pp=2", "mesh.tp=2 mesh.cp=2 mesh.simulated=true", "mesh.dp=1"]


def newest():
    return max(saved_steps(), default=0)


def is_saving():
    drafts = Path("run/checkpoints").glob(".step-*.partial")
    return any(int(path.name[6:14]) > newest() for path in drafts)


def kill_at_random(draw, turn, keys):
    """Kills a run in a save, while it starts up, or at any time. Says if a save was cut short."""
    before, log = newest(), Path(f"output-{turn}.txt")
    with forked_ranks(keys, log) as ranks:

        def wait_until(condition):
            wait_for(condition, log, lambda: all(rank.is_alive() for rank in ranks))

        wait_until(lambda: log.stat().st_size if turn % 4 == 3 else newest() > before)
        time.sleep(draw.uniform(0, 0.05))
        if turn % 2 == 0:
            wait_until(is_saving)
            time.sleep(draw.uniform(0, 0.002))
        draw.choice(ranks).kill()  # Any other goes next, as a launcher would see to.
    return is_saving()


@pytest.mark.ranks
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("kills", "layout", "others"),
    [
        (2, "", None),
        pytest.param(20, "", None, marks=pytest.mark.long),
        pytest.param(20, FSDP, None, marks=pytest.mark.long),
        pytest.param(20, "", OTHERS, marks=pytest.mark.long),
    ],
    ids=["twice", "one device", "two ranks", "changing meshes"],
)
def test_a_run_killed_at_random_ends_as_an_unbroken_one(kills, layout, others):
    keys = [f"steps={30 + 12 * kills}", "eval.every=7", "checkpoint.every=2", "checkpoint.keep=2"]
    keys += ["optimizer.learning_rate=5e-4", *layout.split()]
    assert train(*keys, "out=unbroken") == 0
    draw = random.Random(0)
    in_saves = sum(
        kill_at_random(draw, turn, [*keys, *(draw.choice(others).split() if others else [])])
        for turn in range(kills)
    )
    print(f"{in_saves} of {kills} kills cut a save short, by step {newest()}")
    assert in_saves >= kills // 4
    assert train(*keys) == 0
    assert not Path("run/previous").exists()
    assert len(os.listdir("run/checkpoints")) == 2
    if others:
        assert_results_close("run", results("unbroken"))
    else:
        assert results() == results("unbroken")


@pytest.mark.ranks
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["int", "term"])
@pytest.mark.usual("term")
def test_a_signal_to_the_launcher_makes_its_ranks_save(number):
    keys = ["out=run", "steps=1e6", "checkpoint.every=1e6", *FSDP.split()]
    with started("fntrainer", "train", "tiny", *QUICK, *keys) as process:
        wait_for(
            lambda: "step 3/" in process.log.read_text(),
            process.log,
            lambda: process.poll() is None,
        )
        process.send_signal(number)
        assert process.wait(120) == 128 + number
    assert saved_steps() == [results()[-1]["step"]]
    assert f"Stopped by {number.name}" in process.log.read_text()
    assert "Traceback" not in process.log.read_text()


def agent(gate, port, nodes, keys):
    """One node's torchrun, with one rank. It sets out once the file `gate` exists."""
    options = [
        *[f"--nnodes={nodes}", "--nproc-per-node=1", "--max-restarts=5", "--local-addr=127.0.0.1"],
        *["--rdzv-id=test", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"],
        "--rdzv-conf=is_host=0,last_call_timeout=10",
    ]
    command = ["-m", "on_loopback", "rank", "train", "tiny", *QUICK, "out=run", *keys]
    env = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests/cases'}"}
    return started("on_loopback", "agent", gate, *options, *command, log=f"{gate}.txt", **env)


def rank_of(node):
    tasks = Path(f"/proc/{node.pid}/task").glob("*/children")
    (pid,) = (int(pid) for task in tasks for pid in task.read_text().split())
    return pid


@pytest.mark.ranks
@pytest.mark.timeout(1200)
def test_two_nodes_restart_after_one_rank_is_signalled_and_one_killed():
    keys = ["steps=100", "checkpoint.every=5", *FSDP.split()]
    assert train(*keys, "out=unbroken", "mesh.simulated=true") == 0
    Path("first").touch(), Path("second").touch()
    with (
        _serve_store() as port,
        agent("first", port, 2, keys) as first,
        agent("second", port, 2, keys) as second,
    ):
        for step, number in (10, signal.SIGTERM), (50, signal.SIGKILL):
            wait_for(lambda step=step: newest() >= step, first.log, lambda: first.poll() is None)
            os.kill(rank_of(second), number)
        assert (first.wait(600), second.wait(60)) == (0, 0), first.log.read_text()
    printed = first.log.read_text() + second.log.read_text()
    assert (printed.count("Stopped by SIGTERM"), printed.count("Resuming from")) == (1, 2)
    assert_results_close("run", results("unbroken"))


@pytest.mark.ranks
@pytest.mark.timeout(1200)
def test_an_elastic_run_takes_in_a_second_node(monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # As the manual says.
    keys = ["steps=400", "log_every=10", "optimizer.learning_rate=1e-4"]
    assert train(*keys, "out=unbroken") == 0
    keys += ["mesh.dp=${oc.env:WORLD_SIZE}", "parallel.state=fsdp"]
    Path("first").touch()
    with (
        _serve_store() as port,
        agent("first", port, "1:2", keys) as first,
        agent("second", port, "1:2", keys) as second,
    ):
        wait_for(
            lambda: "step 10/" in first.log.read_text(), first.log, lambda: first.poll() is None
        )
        Path("second").touch()
        assert (first.wait(900), second.wait(60)) == (0, 0), first.log.read_text()
    printed = first.log.read_text() + second.log.read_text()
    assert "Stopped by SIGTERM" in printed
    assert "Changed since then: mesh.dp." in printed
    assert_results_close("run", results("unbroken"))
