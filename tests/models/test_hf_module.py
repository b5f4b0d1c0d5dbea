"""`hf.load_module`, `hf.specs` and what is saved from them, against transformers and PEFT."""

import json
import os
import shutil
import warnings

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, batch_for, build
from helpers import assert_trees_close, eager_jit, randn
from safetensors.torch import load_file, save_file

import fntrainer as ft
from fntrainer import P
from fntrainer.models import deepseek_v3, hf, llama, lora
from fntrainer.models.hf import _tensors
from fntrainer.runtime.distributed.placed import Abstract
from fntrainer.sharding.placement import Placement
from fntrainer.transforms import shard

SLICE = ["gpt2", "mixtral", "gpt_oss", "resnet", "llava"]


def sliced(names, quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.long) for x in names]


def saved(folder, name, **changes):
    (model := build(name, **changes)).save_pretrained(folder)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(forward, name, *params):
    with torch.no_grad():
        return forward(*params, **batch_for(name)).get(
            "logits" if "labels" in batch_for(name) else "logits_per_text"
        )


@pytest.mark.parametrize("name", sliced(ARCHITECTURES, SLICE))
def test_a_model_loads_as_in_transformers_and_saves_the_files_that_it_came_from(name, tmp_path):
    theirs = type(saved(tmp_path / "in", name)).from_pretrained(tmp_path / "in")
    model, params = hf.load_module(tmp_path / "in")
    assert_trees_close(params, {k: x.detach() for k, x in theirs.named_parameters()}, 0)
    assert_trees_close(model.buffers, dict(theirs.named_buffers()), 0)
    assert_trees_close(logits(model.apply, name, params), logits(theirs, name), 1e-5)

    hf.save(tmp_path / "out", model, ft.tree.map(lambda x: 2 * x, params))
    before, after = (load_file(tmp_path / x / "model.safetensors") for x in ("in", "out"))
    assert set(before) <= set(after)
    again = type(theirs).from_pretrained(tmp_path / "out")
    assert_trees_close({k: x.detach() / 2 for k, x in again.named_parameters()}, params, 0)
    assert_trees_close(dict(again.named_buffers()), model.buffers, 0)


@pytest.mark.parametrize("spec", [P("dp"), P(None, "dp")])
def test_ranks_read_only_their_parts_of_stacked_and_joined_tensors(spec, tmp_path, monkeypatch):
    saved(tmp_path, "mixtral")
    expected = hf.load_module(tmp_path)[1]
    read, counts = _tensors._read, []

    def counting(header, slices):
        counts.append((part := read(header, slices)).numel())
        return part

    monkeypatch.setattr(_tensors, "_read", counting)
    model, shapes = hf.load_module(tmp_path, abstract=True)
    assert not counts and all(x.is_meta for x in (*shapes.values(), *model.module.parameters()))
    mesh = ft.Mesh("cpu", dp=5).simulated()
    like = {
        name: Abstract.like(x, Placement(mesh, spec if x.ndim > 1 else P("dp")))
        for name, x in shapes.items()
    }
    assert_trees_close(ft.device_get(hf.load_module(tmp_path, like=like)[1]), expected, 0)
    assert sum(counts) == sum(x.numel() for x in expected.values())


def test_the_stored_dtype_is_kept_and_tables_and_router_biases_stay_wide(tmp_path):
    saved(tmp_path, "glm4_moe").to(torch.bfloat16).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model, params = hf.load_module(tmp_path)
    assert params["lm_head.weight"].dtype == torch.bfloat16
    assert_trees_close(params, {k: x.detach() for k, x in theirs.named_parameters()}, 0)
    assert {x.dtype for x in model.buffers.values()} == {torch.float32}
    assert_trees_close(model.buffers, dict(theirs.named_buffers()), 0)


@pytest.mark.filterwarnings("error::fntrainer.PerformanceWarning")
@pytest.mark.parametrize("name", sliced(["mixtral", "gpt_oss", "qwen2_moe"], ["mixtral"]))
def test_the_models_own_plans_split_heads_and_exchange_tokens(name, tmp_path):
    if name == "gpt_oss":  # No fused kernel takes its sinks. Any other fallback is still an error.
        warnings.filterwarnings("ignore", r".*\n *attention: the model computes it in plain.*$")
    theirs = saved(tmp_path, name, num_key_value_heads=2)
    theirs.set_experts_implementation("eager")
    model, shapes = hf.load_module(tmp_path, abstract=True)
    tp = None if name == "gpt_oss" else "tp"
    specs, batch = hf.specs(model, tp=tp, ep="ep"), batch_for(name)
    assert specs["model.layers.*.mlp.experts.down_proj"] == P("ep")
    assert not tp or specs["model.layers.*.self_attn.o_proj.weight"] == P(None, "tp")

    def step(params, batch):
        return ft.value_and_grad(lambda params: model.apply(params, **batch).loss)(params)

    mesh = ft.Mesh("cpu", ep=2, tp=2 if tp else 1).simulated()
    train = eager_jit(step, shard({"params": specs, "batch": P("ep")}), mesh=mesh)
    lowered = train.lower(shapes, batch)
    assert any(c.kind == "all_to_all" and "experts" in c.scope for c in lowered.collectives())
    loss, grads = train(hf.load_module(tmp_path, like=lowered.inputs[0])[1], batch)
    (expected := theirs(**batch).loss).backward()
    assert_trees_close(loss, expected.detach(), 1e-5)
    assert_trees_close(
        ft.device_get(grads), {k: x.grad for k, x in theirs.named_parameters()}, 1e-5
    )


def test_a_model_with_no_plan_gets_a_guess_and_a_warning():
    with pytest.warns(ft.PerformanceWarning, match="has no tp_plan"):
        specs = hf.specs(model := build("gpt2"), tp="tp")
    assert specs["transformer.h.*.mlp.c_fc.weight"] == P(None, "tp")
    assert specs["transformer.h.*.mlp.c_fc.bias"] == specs["transformer.h.*.mlp.c_proj.weight"]
    assert "transformer.h.*.mlp.c_proj.bias" not in specs
    with pytest.raises(ft.Error, match="has no experts"):
        hf.specs(model, ep="ep")


def test_what_would_run_code_or_give_another_model_is_refused(tmp_path):
    saved(good := tmp_path / "good", "qwen3")
    tensors = load_file(good / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    remote = {"auto_map": {"AutoConfig": "mine.Config"}}
    for index, (fields, stored, message) in enumerate(
        [
            (remote | {"model_type": "mine"}, tensors, "needs remote code, which is never run"),
            (remote | {"architectures": ["MineForCausalLM"]}, tensors, "has no class 'Mine"),
            ({}, None, "Pickled weights"),
            ({"quantization_config": {"quant_method": "gptq"}}, tensors, "only FP8 blocks"),
            ({"num_hidden_layers": 10**9}, tensors, "is over 10,000"),
            ({"hidden_size": "wide"}, tensors, "transformers cannot build"),
            ({"intermediate_size": 8}, tensors, r"as \[16, 24\], but its config.json makes it"),
            ({"tie_word_embeddings": False}, tensors, "has no lm_head.weight"),
            ({}, tensors | {"lm_head.weight": table + 1}, "stores two different ones"),
        ]
    ):
        folder = shutil.copytree(good, tmp_path / str(index))
        (folder / "mine.py").write_text("raise SystemExit")
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
        if stored:
            save_file(stored, folder / "model.safetensors")
        edit_json(folder / "config.json", **fields)
        with pytest.raises(ft.Error, match=message):
            hf.load_module(folder)
    model, params = hf.load_module(good)
    del params["model.norm.weight"]
    with pytest.raises(ft.Error, match=r"lack model\.norm\.weight"):
        logits(model.apply, "qwen3", params)


def test_tensors_that_the_model_does_not_use_are_named_and_saved_again(tmp_path):
    saved(tmp_path, "qwen3")
    tensors = ft.tree.map(torch.clone, load_file(tmp_path / "model.safetensors"))
    tensors |= {"mtp.weight": randn(3), "lm_head.weight": tensors["model.embed_tokens.weight"] + 0}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"no place for 1 .* mtp\.weight"):
        model, params = hf.load_module(tmp_path)
    hf.save(tmp_path / "out", model, ft.tree.map(torch.neg, params))
    expected = ft.tree.map(torch.neg, tensors) | {"mtp.weight": tensors["mtp.weight"]}
    assert_trees_close(load_file(tmp_path / "out/model.safetensors"), expected, 0)


def trained_adapters(params, targets):
    adapters = lora.init(ft.random.key(0), params, 2, targets)
    return {
        path: {"a": x["a"], "b": randn(*x["b"].shape, seed=seed, dtype=torch.float32) / 4}
        for seed, (path, x) in enumerate(adapters.items())
    }


def run_by_peft(base, adapter, name):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base, experts_implementation="eager")
    return logits(peft.PeftModel.from_pretrained(model, adapter), name)


TARGETS = {
    "gpt2": ["*.c_attn", "*.c_proj", "*.wte"],
    "mixtral": ["*_proj", "*.gate"],
    "gpt_oss": ["*_proj"],
    "falcon": ["*.query_key_value", "*.dense"],
    "mamba": ["*.in_proj", "*.x_proj"],
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", sliced(TARGETS, ["gpt2", "mixtral"]))
def test_peft_gives_an_adapters_logits(name, tmp_path):
    plain = logits(saved(tmp_path / "base", name), name)
    model, params = hf.load_module(tmp_path / "base")
    adapters = trained_adapters(params, TARGETS[name])
    expected = logits(model.apply, name, lora.merge(params, adapters, 3.0))
    assert (expected - plain).abs().max() > 0.05
    assert_trees_close(
        logits(model.apply, name, lora.attach(params, adapters, 3.0)), expected, 1e-5
    )
    hf.save(tmp_path / "out", model, params)
    hf.save_adapter(tmp_path / "out", model, adapters, 3.0)
    assert not {"config.json", "model.safetensors"} & set(os.listdir(tmp_path / "out"))
    assert_trees_close(run_by_peft(tmp_path / "base", tmp_path / "out", name), expected, 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("targets", ["*_proj*", "*.experts.up_proj"])
def test_peft_takes_the_adapters_of_the_projects_own_deepseek(targets, tmp_path):
    saved(tmp_path / "base", "deepseek_v3")
    config, params = hf.load(tmp_path / "base")
    adapters, batch = trained_adapters(params, targets), batch_for("deepseek_v3")
    hf.save_adapter(tmp_path / "out", tmp_path / "base", adapters, 3.0)
    expected = deepseek_v3.apply(lora.merge(params, adapters, 3.0), batch["input_ids"], config)
    found, real = (
        run_by_peft(tmp_path / "base", tmp_path / "out", "deepseek_v3"),
        batch["labels"] > 0,
    )
    assert_trees_close(found[real], expected[real], 1e-4)


@pytest.mark.parametrize("name", sliced(["gpt2", "qwen3", "falcon"], ["gpt2"]))
def test_attached_adapters_form_no_merged_matrix(name, tmp_path):
    saved(tmp_path, name)
    model, params = hf.load_module(tmp_path)
    adapters, tokens = trained_adapters(params, "*.mlp.*"), batch_for(name)["input_ids"][:1, :3]

    def flops(adapt):
        def loss(adapters, params):
            return model.apply(adapt(params, adapters), tokens).logits.square().sum()

        return eager_jit(ft.grad(loss)).lower(adapters, params).cost_analysis()["flops"]

    # With 3 tokens and rank 2: a merge and its gradients, against products with the factors.
    merged = sum(2 * params[path].numel() * (3 + 3 * 2) for path in adapters)
    factored = sum(2 * 3 * 3 * (x["a"].numel() + x["b"].numel()) for x in adapters.values())
    assert flops(lora.merge) - flops(lora.attach) >= merged - factored > 0


@pytest.mark.filterwarnings("error")
def test_a_plain_module_keeps_a_small_change_to_a_bfloat16_base():
    layers = torch.nn.Embedding(2, 2), torch.nn.Linear(2, 2, bias=False)
    model = ft.from_module(torch.nn.Sequential(*layers).bfloat16())
    table, matrix = torch.tensor([[1.0, -1], [1, -1]]), torch.ones(2, 2)
    params = {"0.weight": table.bfloat16(), "1.weight": matrix.bfloat16()}
    adapters = {"1.weight": {"a": torch.tensor([[2**-12, 0]]), "b": torch.ones(2, 1)}}
    found = model.apply(lora.attach(params, adapters), torch.tensor([0]))
    assert found.tolist() == [[2**-12] * 2]


def test_the_padding_row_takes_no_gradient_and_a_model_that_is_not_causal_is_refused(tmp_path):
    theirs = saved(tmp_path, "llama", attention_bias=False, pad_token_id=5)
    config, params = hf.load(tmp_path)
    text = torch.tensor([[5, 3, 5, 7]])
    grads = ft.grad(llama.loss)(params, {"tokens": text[:, :-1], "labels": text[:, 1:]}, config)
    theirs(text, labels=text).loss.backward()
    assert_trees_close(grads["embed_tokens"]["weight"], theirs.model.embed_tokens.weight.grad, 1e-5)

    edit_json(tmp_path / "config.json", is_causal=False)
    with pytest.raises(ft.Error, match="is_causal=False is not supported"):
        hf.load(tmp_path)
    model, params = hf.load_module(tmp_path)
    expected = logits(type(theirs).from_pretrained(tmp_path), "llama")
    assert_trees_close(logits(model.apply, "llama", params), expected, 1e-5)
    assert (expected - logits(theirs, "llama")).abs().max() > 0.01
