"""Recipes on any causal language model of transformers, and what `export` writes."""

import json
import os
import shutil
import types
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from architectures import CAUSAL, build
from helpers import assert_trees_close
from run_case import QUICK, error_line, results, rows, scratch_folder  # noqa: F401

import fntrainer as ft
from fntrainer.models.hf import _causal
from fntrainer.models.hf._folder import Folder
from fntrainer.recipes.cli import main
from fntrainer.recipes.config import files as config
from fntrainer.recipes.run.job import Job
from fntrainer.recipes.run.sampling import sample

KEYS = [key for key in QUICK if not key.startswith("model.")]
KEYS += ["model.pretrained=base", "out=run", "steps=2", "optimizer.learning_rate=1e-2"]
WORDS = [
    "<pad>",
    "<s>",
    "</s>",
    "<end>",
    "<unk>",
    "Line",
    ":",
    "the",
    "fox",
    "jumps",
    ".",
]
TEMPLATE = "{% for m in messages %}{{ m.role }} : {{ m.content }} <end> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant : {% endif %}"
OWN_LLAMA = {"attention_bias": False, "num_hidden_layers": 1}


def save_tokenizer(folder, template=TEMPLATE, **special):
    vocabulary = {word: index for index, word in enumerate([*WORDS, *map(str, range(30))])}
    rules = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    rules.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    rules.add_special_tokens(WORDS[:4])
    special = special or {"eos_token": "<end>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=rules, **special)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def save_base(name, folder="base", dtype=torch.float32, **changes):
    (model := build(name, **changes)).to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return model


def run(command, *keys):
    return main([command, "finetune", *KEYS, *keys])


def job_of(*keys):
    return Job(config.load("finetune", [*KEYS, *keys]))


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def validation_loss(model, job):
    with torch.no_grad():
        pairs = [(model(x["tokens"]).logits, x["labels"]) for x in job.validation_batches()]
    logits, labels = (torch.cat(each).flatten(0, 1) for each in zip(*pairs, strict=True))
    return torch.nn.functional.cross_entropy(logits, labels).item()


def read(path):
    return json.loads(Path(path).read_text())


def sliced(names, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.long) for x in names]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", sliced(CAUSAL, "gpt2"))
def test_lora_on_a_bfloat16_base_exports_the_model_and_the_adapter_that_it_validated(name):
    import peft

    save_base(name, dtype=torch.bfloat16)
    keys = ["lora.rank=2", "lora.alpha=8", "optimizer.learning_rate=0.1"]
    assert run("train", *keys, "sample.tokens=2") == 0
    job, trained = job_of(*keys), rows()[-1]["val_loss"]
    assert max(ft.tree.leaves(job.frozen), key=torch.numel).dtype == torch.bfloat16
    assert abs(validation_loss(loaded("base"), job) - trained) > 1e-3
    assert run("export") == 0
    assert validation_loss(loaded("run/export"), job) == pytest.approx(trained, abs=1e-5)
    assert run("export", "export.adapter=true") == 0
    adapted = peft.PeftModel.from_pretrained(loaded("base"), "run/export")
    assert validation_loss(adapted, job) == pytest.approx(trained, abs=1e-5)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::fntrainer.PerformanceWarning")
@pytest.mark.parametrize(
    "name, layout",
    [
        ("glm4_moe", "mesh.ep=2 parallel.state=fsdp"),
        ("mixtral", "mesh.ep=2 mesh.dp=2 parallel.state=zero1 parallel.dispatch=ragged"),
        ("qwen3", "mesh.tp=2 mesh.pp=2 parallel.sequence=true remat.policy=full"),
        ("gpt2", "mesh.tp=2 mesh.dp=2 parallel.state=fsdp lora.rank=2"),
        ("mistral", "mesh.cp=2"),
        ("mamba", "mesh.dp=2 parallel.state=fsdp parallel.microbatches=2"),
    ],
)
def test_a_model_trains_samples_and_exports_on_a_mesh_as_on_one_device(name, layout, capsys):
    model = save_base(name)
    keys = ["sample.tokens=3", *(key for key in layout.split() if key.startswith("lora"))]
    assert run("train", *keys, "out=alone") == 0
    ending = capsys.readouterr().out.partition("Sample:")[2]
    assert run("train", *keys, *layout.split(), "mesh.simulated=true") == 0
    assert capsys.readouterr().out.partition("Sample:")[2] == ending
    for found, wanted in zip(results(), results("alone"), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)
    job = job_of()
    if not job.model.trains_differently:
        first = job.batch(1)
        expected = model(first["tokens"], labels=first["labels"], shift_labels=first["labels"]).loss
        assert rows()[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert run("export") == 0
    assert validation_loss(loaded("run/export"), job) == pytest.approx(
        rows()[-1]["val_loss"], abs=1e-5
    )


@pytest.mark.long
def test_verify_and_plan_take_such_a_model_and_plan_reads_no_weights(capsys):
    save_base("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[0])
    assert run("verify", "mesh.ep=2") == 0
    os.remove("base/model.safetensors")
    assert run("plan", "mesh.dp=2", "parallel.state=fsdp", "lora.rank=2") == 0
    assert run("plan", "devices=2") == 0
    assert "tokens/s" in capsys.readouterr().out


@pytest.mark.parametrize("name", sliced(CAUSAL, "qwen3", "lfm2"))
def test_packed_documents_are_apart_exactly_where_that_is_claimed(name):
    save_base(name)
    model = _causal.Config(Folder("base"))
    model.model.read_buffers()
    params, tokens = model.model.read_params(), torch.arange(3, 11)[None]
    packed = _causal.apply(params, tokens, model, torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1]]))
    alone = _causal.apply(params, tokens[:, 3:], model)
    assert torch.allclose(packed[:, 3:], alone, atol=1e-5) == model.separates_documents


def test_a_model_that_cannot_keep_chats_apart_gets_one_in_each_row(capsys):
    save_base("mamba")
    turns = [{"role": "user", "content": "fox"}, {"role": "assistant", "content": "jumps"}]
    Path("chats.jsonl").write_text(20 * (json.dumps({"messages": turns}) + "\n"))
    batch = job_of("data.path=chats.jsonl", "seq_len=32").batch(1)
    assert (batch["tokens"] == WORDS.index("fox")).sum(1).tolist() == [1] * 4
    capsys.readouterr()
    assert run("train", "dpo.beta=0.1") == 1
    assert "cannot keep a pair's two sides apart" in error_line(capsys)


@pytest.mark.parametrize("name", sliced(["gpt2", "mamba", "gemma2", "jamba"], "gpt2"))
def test_sampling_gives_what_the_whole_window_gives_also_after_it_fills_up(name):
    model = save_base(name, eos_token_id=None, initializer_range=0.5, tie_word_embeddings=False)
    save_tokenizer("base", pad_token="<pad>")
    job = job_of("seq_len=8", "sample.prompt=the fox", "sample.tokens=12", "sample.temperature=0")
    text, start = job.tokenizer.encode("the fox"), 0
    for _ in range(12):
        start = start if len(text) - start <= 8 else len(text) - 4
        logits = model(torch.tensor([text[start:]])).logits[0, -1, : job.tokenizer.vocab_size]
        text.append(int(logits.argmax()))
    assert len(set(text[2:])) > 2
    assert "the fox" + sample(job, job.initial_params()) == job.tokenizer.decode(text)


@pytest.mark.parametrize(
    "name, changes, key, message",
    [
        ("qwen3", {"is_causal": False}, "seed=0", "attends to later tokens"),
        ("llama", OWN_LLAMA | {"is_causal": False}, "seed=0", "attends to later tokens"),
        ("bert", {}, "seed=0", "attends to later tokens"),
        ("t5", {}, "seed=0", "not a causal language model"),
        ("gpt2", {}, "seq_len=33", "has positions for 32 tokens"),
        ("gpt2", {}, "mesh.ep=2", "has no experts"),
        ("gpt2", {}, "model.revision=v1", "has no revision"),
    ],
)
def test_what_cannot_be_trained_is_refused(name, changes, key, message, capsys):
    save_base(name, **changes)
    capsys.readouterr()
    assert run("train", key) == 1
    assert message in error_line(capsys)


@pytest.mark.parametrize("name, changes", [("llama", OWN_LLAMA), ("qwen3", {})])
def test_an_export_stops_where_training_did_and_keeps_nothing_stale(name, changes):
    save_base(name, max_position_embeddings=8192, **changes)
    save_tokenizer("base", {"default": TEMPLATE, "tool_use": "tools"})
    Path("base/tokenizer.model").write_bytes(b"pieces")
    assert run("export") == 0
    assert set(os.listdir("run/export")) == set(os.listdir("base"))
    assert transformers.AutoTokenizer.from_pretrained("run/export").chat_template["tool_use"]
    assert loaded("run/export").generation_config.eos_token_id == [2, 3]

    save_tokenizer("mine", None, eos_token="<unk>")
    assert run("export", "data.tokenizer=mine") == 0
    model_files = {"config.json", "generation_config.json", "model.safetensors"}
    assert set(os.listdir("run/export")) == model_files | set(os.listdir("mine"))
    exported = loaded("run/export")
    assert exported.generation_config.eos_token_id == exported.config.eos_token_id == 4
    assert (exported.config.max_position_embeddings, exported.config.bos_token_id) == (8192, 1)


@pytest.mark.long
def test_a_run_refuses_a_base_whose_files_have_changed(capsys):
    save_base("llama", **OWN_LLAMA)
    assert run("train", "lora.rank=2", "steps=1") == 0
    shutil.copytree("base", "copy")
    shutil.rmtree("base")
    os.rename("copy", "base")
    assert run("eval") == 0
    save_base("llama", seed=1, **OWN_LLAMA)
    for command in ("train", "export"):
        capsys.readouterr()
        assert run(command, "lora.rank=2") == 1
        assert "the checksum of model.pretrained was" in (line := error_line(capsys))
    assert "Put the weights that it was trained on back in 'base'" in line


def test_lora_targets_may_be_spelled_as_in_peft():
    save_base("llama", **OWN_LLAMA)

    def adapted(targets):
        return list(job_of("lora.rank=2", f"lora.targets={targets}").arguments[0])

    assert adapted("[q_proj,self_attn.v_proj]") == adapted("[*.q_proj,*.v_proj]")
    with pytest.raises(ft.Error, match=r"(?s)lora\.targets: 'all-linear'.*names: .*q_proj"):
        adapted("all-linear")


@pytest.mark.parametrize(
    "entries, message",
    [
        (["adapter_config.json"], "only an adapter"),
        (["config.yaml", "checkpoints/a"], "`fntrainer export base/config.yaml`"),
    ],
)
def test_a_run_or_an_adapter_is_told_from_a_model(entries, message, capsys):
    for name in entries:
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).touch()
    assert run("train") == 1
    assert message in error_line(capsys)


def test_a_released_run_keeps_its_float32_base():
    save_base("llama", dtype=torch.bfloat16, **OWN_LLAMA)
    old, new = (job_of("lora.rank=2", f"data.version={x}").frozen for x in (1, 2))
    assert {x.dtype for x in ft.tree.leaves(new)} == {torch.bfloat16}
    assert_trees_close(old, ft.tree.map(torch.Tensor.float, new), 0)


@pytest.fixture
def hub(monkeypatch):
    """Its commits are the folders in remote/, and it has one repository."""
    state = types.SimpleNamespace(main="first", is_online=True, status=None)

    def download(name, revision, allow_patterns, tqdm_class):
        if state.status:
            error = OSError(f"{state.status} Client Error.")
            error.response = types.SimpleNamespace(status_code=state.status)
            raise error
        commit = state.main if revision in (None, "main") else revision
        snapshot = Path("cache", commit).resolve()
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (x for pattern in allow_patterns for x in Path("remote", commit).glob(pattern)):
            if not (snapshot / file.name).exists():
                if not state.is_online:
                    raise OSError("The hub could not be reached.")
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return state


def test_a_run_stays_on_its_commit_and_exports_offline(hub, capsys):
    for seed, commit in enumerate(("first", "second")):
        save_base("llama", f"remote/{commit}", seed=seed, **OWN_LLAMA)
    keys = ["model.pretrained=some/model", "lora.rank=2", "steps=1"]
    assert job_of(keys[0]).initial_params()
    shutil.rmtree("cache")
    assert run("train", *keys) == 0
    assert config.load("run/config.yaml").model.revision == "first"
    hub.main, hub.is_online = "second", False
    assert job_of(*keys).base.commit == "first"
    assert run("export", *keys, "export.adapter=true") == 0
    assert read("run/export/adapter_config.json")["revision"] == "first"
    assert run("export", *keys) == 0
    assert Path("run/export/generation_config.json").exists()
    assert not Path("run/export/adapter_config.json").exists()

    for change, messages in [
        ({}, ["did not give it (config.json)"]),
        ({"is_online": True}, ["model.revision was first and is now second"]),
        ({"status": 401}, ["gated or private", "hf auth login"]),
    ]:
        vars(hub).update(change)
        capsys.readouterr()
        assert run("eval", *keys, "model.revision=main") == 1
        line = error_line(capsys)
        assert all(message in line for message in messages)
