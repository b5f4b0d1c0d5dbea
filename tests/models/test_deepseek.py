import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from deepseek_case import SIZES, case
from helpers import assert_trees_close, eager_jit
from llama_case import ragged_batch

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.ir.globs import Globs
from fntrainer.models import deepseek_v3
from fntrainer.models.deepseek_v3 import RopeScaling, _attention, _experts
from fntrainer.transforms import microbatch, pipeline, shard

BIAS = "e_score_correction_bias"


def make_config(**changes):
    return deepseek_v3.Config(**SIZES | {"num_hidden_layers": 3} | changes)


def make_params(config):
    """Norm weights and biases differ from one another, so that a swapped or lost one shows."""
    generator = torch.Generator().manual_seed(0)
    return ft.tree.map(
        lambda x: x + (0.1 * torch.randn(x.shape, generator=generator)).to(x.dtype),
        deepseek_v3.init(ft.random.key(0), config),
    )


def as_transformers(tree):
    """By the names of transformers' modules, which join each expert's gate and up."""
    named = {
        path if path.startswith("lm_head") else f"model.{path}": leaf
        for path, leaf in ft.tree.leaves_with_path(tree)
    }
    for stem in {name.rsplit(".", 2)[0] for name in named if ".experts." in name}:
        gate, up, down = (named.pop(f"{stem}.{x}_proj.weight") for x in ("gate", "up", "down"))
        named |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return named


def hf_model(config, params):
    fields = dataclasses.asdict(config) | {"num_key_value_heads": config.num_attention_heads}
    scaling = fields.pop("rope_scaling")
    rope = {"rope_type": "yarn" if scaling else "default", "rope_theta": fields.pop("rope_theta")}
    hf_config = transformers.DeepseekV3Config(
        **fields, rope_parameters=rope | (scaling or {}), experts_implementation="eager"
    )
    model = transformers.DeepseekV3ForCausalLM(hf_config)
    model.load_state_dict(as_transformers(params), strict=not config.tie_word_embeddings)
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 1e-2},
        {"rope_scaling": RopeScaling(factor=4.0, mscale_all_dim=0), "rope_interleave": False},
        {"q_lora_rank": None, "rope_scaling": None, "tie_word_embeddings": True},
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "n_shared_experts": 2},
    ],
    ids=["yarn", "halves", "plain", "ungrouped"],
)
def test_logits_and_gradients_equal_transformers(changes):
    config = make_config(dtype=torch.float32, aux_loss_alpha=0, **changes)
    params, batch = make_params(config), ragged_batch(0, 3, 20, 67)
    del batch["segment_ids"]
    model = hf_model(config, params)
    logits = model(batch["tokens"]).logits
    expected = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    expected.backward()

    assert_trees_close(deepseek_v3.apply(params, batch["tokens"], config), logits, 1e-4)
    loss, grads = ft.value_and_grad(deepseek_v3.loss)(params, batch, config)
    assert_trees_close(loss, expected, 1e-5)
    theirs = {name: weight.grad for name, weight in model.named_parameters()}
    theirs |= {name: torch.zeros(8) for name, _ in model.named_buffers() if BIAS in name}
    assert_trees_close(as_transformers(grads), theirs, 1e-5)


def test_packed_documents_equal_separate_ones():
    config = make_config()
    params, tokens = make_params(config), ragged_batch(0, 1, 20, 67)["tokens"]
    lengths = [7, 1, 12]
    segment_ids = torch.repeat_interleave(torch.tensor(lengths))[None]
    alone = [deepseek_v3.apply(params, part, config) for part in tokens.split(lengths, 1)]
    packed = deepseek_v3.apply(params, tokens, config, segment_ids)
    assert_trees_close(packed, torch.cat(alone, 1), 1e-11)


@pytest.fixture
def routings(monkeypatch):
    """What each router chooses, in order."""
    seen, route = [], _experts._route
    monkeypatch.setattr(_experts, "_route", lambda *args: seen.append(route(*args)) or seen[-1])
    return seen


def test_the_balance_loss_and_counts_are_the_papers_over_labelled_tokens(routings):
    config, batch = make_config(), ragged_batch(0, 4, 12, 67)
    params, labelled = make_params(config), batch["labels"] != -100
    loss, counts = deepseek_v3.loss_with_counts(params, batch, config)

    balance = 0
    for (scores, chosen), count in zip(routings, counts, strict=True):
        assert torch.equal(count, chosen[labelled].flatten().bincount(minlength=8))
        assert count.sum() == 3 * labelled.sum()
        for row in (0, 2, 3):  # Row 1 is padding alone.
            length = int(labelled[row].sum())
            f = chosen[row, :length].flatten().bincount(minlength=8).double() * 8 / (3 * length)
            p = F.normalize(scores[row, :length], p=1, dim=-1).mean(0)
            balance += (f * p).sum() * length / labelled.sum()
    plain = deepseek_v3.loss(params, batch, dataclasses.replace(config, aux_loss_alpha=0))
    assert len(counts) == 2
    assert_trees_close(loss, plain + 0.1 * balance)


def test_softmax_scores_sum_to_one(routings):
    config = make_config(scoring_func="softmax")
    deepseek_v3.apply(make_params(config), torch.arange(5)[None], config)
    assert_trees_close(routings[0].scores.sum(-1), torch.ones(1, 5, dtype=torch.float64))


def test_padding_changes_nothing():
    config, batch = make_config(), ragged_batch(0, 3, 12, 67)
    differentiated = ft.value_and_grad(deepseek_v3.loss_with_counts, has_aux=True)
    params, fills = make_params(config), {"tokens": 5, "labels": -100, "segment_ids": 9}
    padded = {name: F.pad(x, (0, 4, 0, 2), value=fills[name]) for name, x in batch.items()}
    assert_trees_close(
        differentiated(params, padded, config), differentiated(params, batch, config), 1e-11
    )
    nothing = differentiated(params, ft.tree.map(lambda x: x[1:2], batch), config)
    assert not any(leaf.any() for leaf in ft.tree.leaves(nothing))


def biases(params):
    return torch.stack([x for path, x in ft.tree.leaves_with_path(params) if BIAS in path])


def test_the_bias_moves_against_the_load_and_nothing_else_moves():
    params = deepseek_v3.init(ft.random.key(0), make_config(dtype=torch.bfloat16))
    counts = [torch.tensor([9, 0, 2, 2, 1, 2, 0, 0]), torch.full((8,), 3)]
    updated = deepseek_v3.update_bias(params, counts, 0.5)
    expected = torch.tensor([[-0.5, 0.5, 0, 0, 0.5, 0, 0.5, 0.5], [0] * 8])
    assert_trees_close(biases(updated), expected)
    assert not biases(params).any()
    for (path, new), old in zip(
        ft.tree.leaves_with_path(updated), ft.tree.leaves(params), strict=True
    ):
        assert new is old or BIAS in path
    with pytest.raises(ft.Error, match="one per expert layer"):
        deepseek_v3.update_bias(params, counts[:1])


def test_the_bias_update_alone_evens_the_load():
    config = make_config(num_hidden_layers=2)
    params, tokens = make_params(config), torch.arange(64).reshape(4, 16)
    spreads = []
    for _ in range(25):
        _, counts = deepseek_v3.loss_with_counts(
            params, {"tokens": tokens, "labels": tokens}, config
        )
        params = deepseek_v3.update_bias(params, counts, 0.01)
        spreads.append(counts[0].double().std())
    assert spreads[-1] < spreads[0] / 3


@pytest.mark.parametrize(
    "optimizer", [optim.adamw(0.1, weight_decay=0.5), optim.muon(0.1, adam_weight_decay=0.5)]
)
def test_no_optimizer_moves_the_bias(optimizer):
    config = make_config(num_hidden_layers=2)
    params = make_params(config)
    grads = ft.grad(deepseek_v3.loss)(params, ragged_batch(0, 3, 12, 67), config)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    assert biases(params).all() and not biases(updates).any()
    assert updates["norm"]["weight"].all()


def test_bfloat16_parameters_give_bfloat16_logits_and_a_float32_loss():
    config, batch = make_config(dtype=torch.bfloat16), ragged_batch(0, 3, 12, 67)
    params = deepseek_v3.init(ft.random.key(0), config)
    assert deepseek_v3.apply(params, batch["tokens"], config).dtype == torch.bfloat16
    assert deepseek_v3.loss(params, batch, config).dtype == torch.float32


def test_yarns_tables_tell_positions_apart_in_bfloat16():
    narrow, wide = (
        torch.cat(_attention.rotary_tables(make_config(), torch.arange(512), dtype), -1)
        for dtype in (torch.bfloat16, torch.float64)
    )
    assert not torch.equal(narrow[256], narrow[257])
    assert (narrow - wide).abs().max() < 0.01


@pytest.mark.long
def test_dp_and_tp_equal_one_device_and_no_op_falls_back():
    specs = {"params": deepseek_v3.tensor_parallel("tp"), "batch": P("dp")}
    lowered = case().assert_matches(shard(specs), mesh=ft.Mesh("cpu", dp=2, tp=2).simulated())
    assert not lowered.fallbacks()


def test_the_balance_loss_alone_reaches_every_router_through_a_pipeline():
    config = make_config(num_hidden_layers=2, first_k_dense_replace=0)
    params, batch = make_params(config), ragged_batch(0, 8, 12, 67)
    params["lm_head"]["weight"].zero_()  # No gradient passes it.

    def step(params, batch):
        return ft.grad(deepseek_v3.loss_with_counts, has_aux=True)(params, batch, config)

    mesh = ft.Mesh("cpu", pp=2, dp=2).simulated()
    train = eager_jit(step, shard({"batch": P("dp")}), pipeline("pp", 2), mesh=mesh)
    found = ft.device_get(train(params, batch))
    assert_trees_close(found, step(params, batch), 1e-11)
    assert all(layer["mlp"]["gate"]["weight"].all() for layer in found[0]["layers"])


def test_a_batch_wide_balance_loss_is_exact_under_microbatch(monkeypatch):
    def batch_wide(routing, load, counted):
        return (load.sum(0) * routing.scores.mean((0, 1))).sum()

    monkeypatch.setattr(_experts, "imbalance", batch_wide)
    config = make_config(num_hidden_layers=1, first_k_dense_replace=0)

    def step(params, batch):
        return ft.grad(deepseek_v3.loss)(params, batch, config)

    args = make_params(config), ragged_batch(0, 4, 12, 67)
    assert_trees_close(eager_jit(step, microbatch(2))(*args), step(*args), 1e-11)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"q_lora_rank": None, "tie_word_embeddings": True},
        {"first_k_dense_replace": 0, "n_shared_experts": 0},
    ],
)
def test_merged_specs_split_experts_over_both_axes_and_every_glob_matches(changes):
    params = deepseek_v3.init(ft.random.key(0), make_config(num_hidden_layers=2, **changes))
    leaves = dict(ft.tree.leaves_with_path(params))
    tp, ep = deepseek_v3.tensor_parallel("tp"), deepseek_v3.expert_parallel("ep")
    in_place = deepseek_v3.expert_parallel("ep")
    in_place |= tp
    expected = {}
    for path, leaf in leaves.items():
        if leaf.ndim > 1 and "_a_proj" not in path and ".gate." not in path:
            dims = (None, "tp") if "o_proj" in path or "down_proj" in path else ("tp", None)
            expected[path] = P(*["ep"] * (leaf.ndim == 3), *dims)
    for specs in (tp | ep, ep | tp, {} | tp | {} | ep, in_place):
        assert Globs(specs).select(leaves, "test", "leaf") == expected
    assert set((ep | dict.fromkeys(ep, P())).values()) == {P()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 9}, "exceeds n_routed_experts=8"),
        ({"num_experts_per_tok": 5}, "exceeds the 4 experts in topk_group=2 groups"),
        ({"n_group": 3}, "does not divide n_routed_experts"),
        ({"topk_group": 5}, "exceeds n_group"),
        ({"n_group": 8, "topk_group": 4}, "one expert in each group"),
        ({"q_lora_rank": 0}, "q_lora_rank must be a positive integer"),
        ({"n_shared_experts": -1}, "n_shared_experts must be a nonnegative integer"),
        ({"aux_loss_alpha": float("nan")}, "aux_loss_alpha must be a nonnegative number"),
        ({"qk_rope_head_dim": 7}, "must be even"),
        ({"scoring_func": "tanh"}, "'sigmoid' or 'softmax'"),
        ({"norm_topk_prob": "no"}, "must be a bool"),
        ({"rope_scaling": {"factor": 8.0}}, "deepseek_v3.RopeScaling"),
        ({"dtype": torch.int8}, "floating-point torch.dtype"),
    ],
)
def test_a_bad_config_is_refused(changes, message):
    with pytest.raises(ft.Error, match=message):
        make_config(**changes)


def test_params_of_another_config_are_refused():
    params, tokens = make_params(make_config()), torch.arange(5)[None]
    others = {"first_k_dense_replace": 2, "n_routed_experts": 16, "n_shared_experts": 0}
    for name, value in (others | {"q_lora_rank": None}).items():
        with pytest.raises(ft.Error, match=f"does not fit config.{name}"):
            deepseek_v3.apply(params, tokens, make_config(**{name: value}))
