import pytest
import torch
from helpers import eager_jit
from llama_case import case

import fntrainer as ft
from fntrainer import P
from fntrainer.models import llama
from fntrainer.transforms import fp8, microbatch, mixed_precision, overlap, pipeline, remat, shard

TP = {"params": llama.tensor_parallel("tp")}
SEQUENCE = shard(TP, tags={"*residual": P(None, "tp")})
WITH_FSDP = shard(TP | {"batch": P("dp")}, fsdp="dp", tags={"*residual": P("dp", "tp")})


@pytest.mark.parametrize(
    ("axes", "transforms"),
    [
        ({"dp": 2, "tp": 2}, [WITH_FSDP, microbatch(2), remat()]),
        ({"pp": 2, "tp": 2}, [shard(TP), pipeline("pp", 2, "zb_h1")]),
    ],
    ids=["sequence fsdp microbatch remat", "pipeline"],
)
def test_a_llama_step_matches_one_device(axes, transforms):
    mesh = ft.Mesh("cpu", **axes).simulated()
    lowered = case(2).lower(overlap(matmuls=True), *transforms, mesh=mesh)
    chunks = [x for x in lowered._stage(0).starts() if x.origin.moves_tokens]
    assert {x.origin.phase for x in chunks} == {"forward", "backward"}
    case(2).check(lowered.compile())


def mlp_step(params, batch):
    def loss(params):
        hidden = ft.tag(batch * params["gain"], "rows")
        hidden = ft.tag((hidden @ params["up"]).relu() @ params["down"], "rows")
        return (hidden @ params["head"]).sum()

    return ft.value_and_grad(loss)(params)


def mlp(*transforms, rows):
    """Its sums are of small whole numbers, and so exact in any order."""
    torch.manual_seed(0)
    shapes = {"gain": (16,), "up": (16, 32), "down": (32, 16), "head": (16, 2)}
    params = {name: torch.randint(-2, 3, shape).float() for name, shape in shapes.items()}
    layout = shard({"params.up": P(None, "tp"), "params.down": P("tp")}, tags={"rows": P("tp")})
    train = eager_jit(mlp_step, layout, *transforms, mesh=ft.Mesh("cpu", tp=2).simulated())
    return train, (params, torch.randint(-2, 3, (rows, 16)).float())


@pytest.mark.parametrize(("rows", "more"), [(11, []), (16, [fp8(min_size=16)])])
def test_results_and_bytes_are_exactly_the_same(rows, more):
    (plain, arguments), (split, _) = (mlp(*more, overlap(0, x), rows=rows) for x in (False, True))
    found, expected = (ft.device_get(train(*arguments)) for train in (split, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    before, after = (train.lower(*arguments).collectives() for train in (plain, split))
    assert len(after) > len(before)
    assert sum(x.bytes for x in after) == sum(x.bytes for x in before)


@pytest.mark.long
def test_it_halves_the_planned_exposed_traffic_of_a_70b_layer():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    config = llama.Config(vocab_size=256, num_hidden_layers=2, num_key_value_heads=8, **sizes)
    params = llama.init(ft.random.key(0).to("meta"), config)
    tokens = torch.empty(1, 8192, dtype=torch.long, device="meta")

    def exposed(matmuls):
        def step(params, batch):
            return ft.grad(llama.loss)(params, batch, config)

        transforms = mixed_precision(), SEQUENCE, overlap(matmuls=matmuls)
        train = ft.jit(step, *transforms, mesh=ft.Mesh("cuda", tp=8))
        lowered = train.lower(params, {"tokens": tokens, "labels": tokens})
        return lowered.overlap_analysis("H100").exposed

    assert exposed(True) < exposed(False) / 2


def test_it_says_when_there_is_nothing_to_split():
    train, arguments = mlp(overlap(matmuls=True), rows=2)
    with pytest.warns(ft.PerformanceWarning, match="splits nothing"):
        train.lower(*arguments)
    with pytest.raises(ft.Error, match="True or False"):
        overlap(matmuls=4)
