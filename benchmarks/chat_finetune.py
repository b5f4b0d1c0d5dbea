"""Fine-tuning on chats of mixed length: the recipe `chat`, against the transformers Trainer.

python benchmarks/chat_finetune.py CHATS [--chats N] [--modes full lora] [--settings flattened ...]

CHATS is any file that `data.path` takes. Every side trains on the same chats with the same labels,
for as many steps, in float32, with the same AdamW, clipping and schedule. Each has a process
of its own, of 4 to 10 GB, and they take their steps in turn. Speed is in tokens that have a loss,
after the steps that compile. Memory is the peak resident size, or on a GPU the peak that is
allocated. It needs accelerate and peft.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = {
    "grouped": "padded batches of chats of like length",
    "accumulated": "one chat at a time, with gradient accumulation",
    "flattened": "a batch's chats as one row, with no padding",
    "packed": "fntrainer's own rows",
    "compiled": "those rows, under torch.compile",
}
RATES = {"full": 5e-5, "lora": 5e-4}
LORA_RANK, UNTIMED_STEPS, IGNORED = 8, 2, -100
END_OF_TURN = "end of turn"


class Turns:
    """Times this process's steps, and lets the other sides take one each in between."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = time.perf_counter()

    def end_step(self) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        print(END_OF_TURN, flush=True)
        input()
        self._start = time.perf_counter()


def job_of(options: argparse.Namespace, mode: str, path: str, *keys: str):
    from fntrainer.recipes.config import files as config
    from fntrainer.recipes.run.job import Job

    shared = [
        f"model.pretrained={options.model}",
        f"data.path={path}",
        f"data.cache={options.work}",
    ]
    shared += [f"seq_len={options.seq_len}", f"batch_size={options.batch_size}"]
    shared += [f"epochs={options.epochs}", f"backend={options.backend}", "eval.tokens=1e9"]
    shared += ["optimizer.schedule=linear", "optimizer.warmup_steps=0", f"out={options.work}/run"]
    shared += [
        f"optimizer.learning_rate={RATES[mode]}",
        *[f"lora.rank={LORA_RANK}"] * (mode == "lora"),
    ]
    return Job(config.load("chat", [*shared, *keys]))


def own_job(options: argparse.Namespace, mode: str):
    held_out = f"data.validation_path={options.work}/validation.jsonl"
    return job_of(options, mode, f"{options.work}/training.jsonl", held_out)


def unpack(batch: dict) -> list[list[dict]]:
    """Each row's chats, with unshifted labels, as transformers takes them."""
    rows = []
    for tokens, labels, segments in zip(*batch.values(), strict=True):
        own = (segments == number for number in segments.unique())
        chats = [(tokens[at].tolist(), [IGNORED, *labels[at][:-1].tolist()]) for at in own]
        rows.append([{"input_ids": x, "labels": y} for x, y in chats if set(y) != {IGNORED}])
    return rows


def prepare(options: argparse.Namespace) -> dict:
    """Writes the tokenised chats that every side reads. One in five is for validation."""
    data = job_of(options, "full", options.path, f"data.validation_path={options.path}").data
    chats = [chat for batch in data.validation_batches(64) for row in unpack(batch) for chat in row]
    random.Random(0).shuffle(chats)
    chats = chats[: options.chats]
    parts = {"validation": chats[: len(chats) // 5], "training": chats[len(chats) // 5 :]}
    for name, part in parts.items():
        Path(options.work, f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in part))
    job = own_job(options, "full")
    steps = range(1, job.recipe.steps + 1)
    batches = (job.data.training_batch(0, step, options.batch_size) for step in steps)
    parts["rows"] = [row for batch in batches for row in unpack(batch)]
    Path(options.work, "chats.json").write_text(json.dumps(parts))
    lengths = sorted(len(chat["input_ids"]) for chat in chats)
    return {"lengths": lengths, "steps": len(steps)}


def run_fntrainer(options: argparse.Namespace, mode: str) -> dict:
    import torch

    from fntrainer.recipes.run.evaluate import Evaluator

    job, turns, counts = own_job(options, mode), Turns(), []
    state = job.initial_state()
    if mode == "lora":  # The Trainer's adapters start from the same draws.
        torch.save({path: x["a"] for path, x in state[0].items()}, f"{options.work}/adapters.pt")
    for step in range(1, job.recipe.steps + 1):
        *state, metrics = job.step(*state, batch := job.batch(step), *job.frozen)
        metrics["loss"].item()
        counts.append(int((batch["labels"] != IGNORED).sum()))
        turns.end_step()
    return figures(turns, counts) | {"loss": Evaluator(job).validation_loss(state[0])}


def run_trainer(options: argparse.Namespace, mode: str, setting: str) -> dict:
    import torch
    import transformers

    parts = json.loads(Path(options.work, "chats.json").read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False  # With a cache, position_ids do not keep chats apart.
    if mode == "lora":
        import peft

        adapters = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=".*_proj")
        model = peft.get_peft_model(model, adapters)
        for path, start in torch.load(f"{options.work}/adapters.pt").items():
            name = f".{path.removesuffix('.weight')}.lora_A.default.weight"
            (factor,) = (x for key, x in model.named_parameters() if key.endswith(name))
            factor.data.copy_(start)
    turns, counts = Turns(), [0]

    class Counting(transformers.Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            counts[-1] += int((inputs["labels"] != IGNORED).sum())
            return super().training_step(model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            turns.end_step()
            counts.append(0)

    data, collate, batching = batches_for(setting, parts, options)
    arguments = transformers.TrainingArguments(
        f"{options.work}/trainer",
        max_steps=len(parts["rows"]) // options.batch_size,
        learning_rate=RATES[mode],
        adam_beta2=0.95,
        optim="adamw_torch_fused",
        torch_compile=setting == "compiled",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **batching,
    )
    Counting(model, arguments, collate, data, callbacks=[Clock()]).train()
    found, total, count = figures(turns, counts[:-1]), 0.0, 0
    with torch.no_grad():
        for chat in parts["validation"]:
            inputs = {name: torch.tensor([x], device=model.device) for name, x in chat.items()}
            own = sum(label != IGNORED for label in chat["labels"])
            total, count = total + model.eval()(**inputs).loss.item() * own, count + own
    return found | {"loss": total / count}


def batches_for(setting: str, parts: dict, options: argparse.Namespace) -> tuple:
    """The Trainer's data set, its collator, and the arguments that make its batches."""
    import torch
    import transformers

    def padded(records: list[dict], length: int | None = None) -> dict:
        length = length or max(len(record["labels"]) for record in records)
        fills = {name: IGNORED if name == "labels" else 0 for name in records[0]}
        return {
            name: torch.tensor([x[name] + [fill] * (length - len(x[name])) for x in records])
            for name, fill in fills.items()
        }

    if setting in ("packed", "compiled"):
        flatten = transformers.DataCollatorWithFlattening(return_tensors="np")
        rows = [{name: x[0].tolist() for name, x in flatten(row).items()} for row in parts["rows"]]
        order = {"train_sampling_strategy": "sequential"}
        batching = order | {"per_device_train_batch_size": options.batch_size}
        return rows, lambda records: padded(records, options.seq_len), batching
    steps = len(parts["rows"]) // options.batch_size
    each = round(sum(map(len, parts["rows"])) / steps)  # Chats in a step.
    batching = {"per_device_train_batch_size": each}
    if setting == "accumulated":
        batching = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": each}
    if setting == "grouped":
        batching["train_sampling_strategy"] = "group_by_length"
    # Padding on the right needs no mask, which leaves attention its fastest kernel.
    collate = transformers.DataCollatorWithFlattening() if setting == "flattened" else padded
    return parts["training"], collate, batching


def figures(turns: Turns, counts: list[int]) -> dict:
    import torch

    # Unlike getrusage, this does not inherit the parent's peak.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    rate = sum(counts[UNTIMED_STEPS:]) / sum(turns.seconds[UNTIMED_STEPS:])
    return {"rate": rate, "peak": peak, "tokens": sum(counts)}


def in_turns(work: str, *tasks: list[str]) -> list[dict]:
    """Each task's result. Only one process runs at a time, so all meet the same machine."""
    command = [sys.executable, __file__, *sys.argv[1:], "--work", work, "--task"]
    processes: dict[int, subprocess.Popen] = {}
    results: dict[int, dict] = {}
    while waiting := [index for index in range(len(tasks)) if index not in results]:
        for index in waiting:
            if index in processes:
                print(file=processes[index].stdin, flush=True)
            else:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                processes[index] = subprocess.Popen([*command, *tasks[index]], text=True, **pipes)
            for line in processes[index].stdout:
                if line.strip() == END_OF_TURN:
                    break
            else:
                if processes[index].wait():
                    sys.exit(f"{' '.join(tasks[index])} failed.")
                results[index] = json.loads(line)
    return [results[index] for index in range(len(tasks))]


def compare(options: argparse.Namespace, work: str) -> None:
    (found,) = in_turns(work, ["prepare"])
    lengths, steps = found["lengths"], found["steps"]
    print(
        f"{len(lengths)} chats of {lengths[0]} to {lengths[-1]} tokens, with a median of "
        f"{lengths[len(lengths) // 2]}; {steps} steps of {options.batch_size} x {options.seq_len}"
    )
    if steps <= UNTIMED_STEPS:
        sys.exit("That leaves no step to time. Give more chats, or raise --epochs.")
    for mode in options.modes:
        names = ["fntrainer", *options.settings]
        sides = dict(zip(names, in_turns(work, *([mode, x] for x in names)), strict=True))
        print(f"\n{mode:14}{'trained tokens':>16}{'a second':>10}{'peak MiB':>10}{'val loss':>10}")
        for side, x in sides.items():
            row = f"{x['tokens']:16,}{x['rate']:10,.0f}{x['peak'] / 2**20:10,.0f}{x['loss']:10.4f}"
            print(f"  {side:12}{row}", flush=True)
        ours, best = sides.pop("fntrainer"), max(sides, key=lambda side: sides[side]["rate"])
        speed, memory = (ours[name] / sides[best][name] for name in ("rate", "peak"))
        print(
            f"  Against {best} ({SETTINGS[best]}): {speed:.2f}x the speed, {memory:.2f}x the memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", metavar="CHATS")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=100, help="the most to use")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--backend", choices=("inductor", "eager"), default="inductor")
    parser.add_argument("--modes", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--work", help=argparse.SUPPRESS)
    parser.add_argument("--task", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.task:
        with tempfile.TemporaryDirectory() as work:
            compare(options, work)
    elif options.task == ["prepare"]:
        print(json.dumps(prepare(options)))
    elif options.task[1] == "fntrainer":
        print(json.dumps(run_fntrainer(options, options.task[0])))
    else:
        print(json.dumps(run_trainer(options, *options.task)))


if __name__ == "__main__":
    main()
