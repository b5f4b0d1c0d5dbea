"""The `dpo` recipe."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from data_case import chat, write_records, write_tokenizer
from helpers import assert_trees_close
from run_case import QUICK, error_line, rows, scratch_folder, train  # noqa: F401

import fntrainer as ft
from fntrainer.models import hf, llama
from fntrainer.recipes.cli import main
from fntrainer.recipes.config import files as config
from fntrainer.recipes.run.evaluate import Evaluator
from fntrainer.recipes.run.job import Job

TRIPLES = [("What is", " it so?", " so"), ("Is it?", "yes", "It is not, no."), ("a", " b", " c")]
FORMS = {
    "text": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r},
    "chat": lambda p, c, r: {
        "prompt": chat(p),
        "chosen": chat(p, c)[1:],
        "rejected": chat(p, r)[1:],
    },
    "whole chats": lambda p, c, r: {"prompt": p, "chosen": chat(p, c), "rejected": chat(p, r)},
    "whole texts": lambda p, c, r: {"chosen": f"{p}: {c}", "rejected": f"{p}: {r}"},
}
BETA = 0.3


def keys(form="chat"):
    path = write_records("pairs.jsonl", [FORMS[form](*triple) for triple in TRIPLES])
    return [
        *[f"data.path={path}", f"data.validation_path={path}", f"dpo.beta={BETA}", "seq_len=96"],
        *[f"data.tokenizer={write_tokenizer()}", "eval.tokens=999"],
    ]


def policy_and_job(*overrides):
    """The policy has moved away from the reference."""
    job = Job(config.load("tiny", [*QUICK, *overrides]))
    draws = torch.Generator().manual_seed(0)
    params = job.initial_params()
    return ft.tree.map(lambda x: x + 0.3 * torch.randn(x.shape, generator=draws), params), job


@pytest.mark.parametrize(
    ("form", "lora"), [("text", "null"), ("chat", "2"), ("whole chats", "null")]
)
def test_the_loss_and_gradients_are_the_formulas(form, lora):
    params, job = policy_and_job(*keys(form), f"lora.rank={lora}")
    tokenizer = transformers.AutoTokenizer.from_pretrained("chat tokenizer")

    def log_probability(weights, prompt, answer):
        if form == "text":
            start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(f"{prompt}{answer}</s>")
        else:
            asked = tokenizer.apply_chat_template(chat(prompt), add_generation_prompt=True)
            start = len(asked["input_ids"])
            ids = tokenizer.apply_chat_template(chat(prompt, answer))["input_ids"]
        ids = torch.tensor(ids)
        logits = llama.apply(weights, ids[None, :-1], job.model)[0]
        return -F.cross_entropy(logits[start - 1 :], ids[start:], reduction="sum")

    def formula(params):
        policy, (reference,) = job.weights(params, *job.frozen, merged=True), job.frozen
        rewards = [
            BETA * (log_probability(policy, p, answer) - log_probability(reference, p, answer))
            for p, *answers in TRIPLES
            for answer in answers
        ]
        return -F.logsigmoid(torch.stack(rewards[::2]) - torch.stack(rewards[1::2])).mean()

    (batch,) = job.validation_batches()
    assert job.data.windows < len(TRIPLES)  # Some row holds two pairs.
    expected = ft.value_and_grad(formula)(params)
    found = ft.value_and_grad(lambda params: job.dpo_loss(params, batch, *job.frozen)[0])(params)
    assert_trees_close(found, expected, tol=1e-5)
    assert Evaluator(job).validation_loss(params) == pytest.approx(expected[0].item(), rel=1e-5)
    assert abs(expected[0] - math.log(2)) > 0.01


def test_a_run_learns_the_preferences_and_keeps_its_reference_when_it_resumes(capsys):
    overrides = [*keys(), "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    assert train(*overrides, "steps=3") == train(*overrides, "steps=4") == 0
    losses = [row["loss"] for row in rows()]
    assert losses[0] == pytest.approx(math.log(2))
    assert losses == sorted(losses, reverse=True) and len(losses) == 4
    assert main(["eval", "run/config.yaml"]) == 0
    assert f"val_loss {rows()[-1]['val_loss']:.6f}  per pair" in capsys.readouterr().out


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.dp=2 parallel.state=fsdp",
        pytest.param("mesh.dp=2 parallel.microbatches=2", marks=pytest.mark.long),
        pytest.param("mesh.pp=2 model.num_hidden_layers=2", marks=pytest.mark.long),
        pytest.param("mesh.tp=2 mesh.cp=2 lora.rank=2", marks=pytest.mark.long),
    ],
)
def test_the_step_on_a_mesh_is_one_devices(layout):
    params, job = policy_and_job(*keys(), "mesh.simulated=true", *layout.split())
    assert ft.verify(job.step, params, job.initial_state()[1], job.batch(1), *job.frozen)
    assert not job.lowered.fallbacks()


def test_data_without_pairs_is_refused(capsys):
    assert train("dpo.beta=0.1") == 1
    assert "is plain text, but dpo.beta needs preference pairs" in error_line(capsys)
    assert train("dpo.beta=0.1", f"data.path={write_records('a.jsonl', [{'text': 'a'}])}") == 1
    assert "each record needs 'chosen' and 'rejected'" in error_line(capsys)


@pytest.mark.long
@pytest.mark.parametrize(("form", "is_gpt2"), [*((form, False) for form in FORMS), ("chat", True)])
def test_the_loss_is_trls(form, is_gpt2):
    """GPT-2 has dropout, and positions that must start again for each side."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    if is_gpt2:
        torch.manual_seed(0)
        sizes = transformers.GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2)
        (model := transformers.GPT2LMHeadModel(sizes)).save_pretrained("reference")
        sizes = ["hidden_size=128", "intermediate_size=384", "num_hidden_layers=4"]  # The defaults.
        overrides = [f"model.{key}" for key in [*sizes, "pretrained=reference"]]
        params, job = policy_and_job(*keys(form), *overrides)
        assert not model.load_state_dict(dict(ft.tree.leaves_with_path(params)), False)[1]
        model.save_pretrained("policy")
    else:
        params, job = policy_and_job(*keys(form))
        hf.save("policy", job.model, params)
        hf.save("reference", job.model, *job.frozen)
    with open("pairs.jsonl") as file:
        pairs = datasets.Dataset.from_list([json.loads(line) for line in file])
    if form == "whole chats":  # TRL fails on a text prompt beside them.
        pairs = pairs.remove_columns("prompt")
    trainer = trl.DPOTrainer(
        *map(transformers.AutoModelForCausalLM.from_pretrained, ["policy", "reference"]),
        args=trl.DPOConfig("trl", beta=BETA, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=pairs,
        eval_dataset=pairs,
        processing_class=transformers.AutoTokenizer.from_pretrained("chat tokenizer"),
    )
    expected = trainer.evaluate()["eval_loss"]
    assert Evaluator(job).validation_loss(params) == pytest.approx(expected, rel=1e-5)
    assert abs(expected - math.log(2)) > 0.01
