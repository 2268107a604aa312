"""A LoRA fine-tune on chat data beside transformers.Trainer: the same model, rows and first adapter, on two workers.

python benchmarks/lora.py [--model NAME] [--steps N] [--batch-size N] [--rounds N]
"""

import argparse
import json
import os
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import distrain
from distrain import hf

WORKERS, CHECKPOINTS, RATE, HELD_OUT = 2, 3, 1e-3, 16
LORA: dict[str, Any] = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
MEASURES = (
    "Final loss",
    "Seconds a step, median",
    "Seconds a step, mean with the checkpoints",
    "Peak MB a worker",
    "MB for each checkpoint after the first",
)
step_ends: list[float] = []


class Stopwatch(distrain.Callback):
    def on_step(self, state: distrain.State, loss: float, applied: bool) -> None:
        step_ends.append(time.perf_counter())


class TrainersStopwatch(transformers.TrainerCallback):
    def on_step_end(self, *arguments: Any, **others: Any) -> None:
        step_ends.append(time.perf_counter())


def tokenized(file: Path, model: str) -> list[dict[str, torch.Tensor]]:
    columns = hf.chat({"messages": [json.loads(line)["messages"] for line in file.read_text().splitlines()]}, model)
    return [dict(zip(columns, map(torch.tensor, row), strict=True)) for row in zip(*columns.values(), strict=True)]


def padded(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens = [row["input_ids"] for row in rows]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True),
        "labels": pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=-100),
    }


def with_adapter(model: str, adapter: Path) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


def with_distrain(options: argparse.Namespace, scratch: Path, out: Path) -> None:
    chat = {"use": "distrain.hf:chat", "model": options.model}
    config = {
        "task": {"use": "distrain.hf:CausalLM", "model": scratch / "first"},
        "data": {"train": scratch / "train.jsonl", "map": chat, "shuffle": False},
        "optimizer": {"use": "torch.optim:AdamW", "lr": RATE, "weight_decay": 0},
        "checkpoint": {"every": options.steps // CHECKPOINTS, "keep": options.steps},
        "callbacks": [Stopwatch],
        "cluster": {"gpus": 0},
    }
    distrain.train(config | {"dir": out, "steps": options.steps, "batch_size": options.batch_size, "clip": 1.0})


def with_trainer(options: argparse.Namespace, scratch: Path, out: Path) -> None:
    arguments = transformers.TrainingArguments(
        output_dir=str(out),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size // WORKERS,
        train_sampling_strategy="sequential",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        save_steps=options.steps // CHECKPOINTS,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        report_to=[],
    )
    model, rows = with_adapter(options.model, scratch / "first"), tokenized(scratch / "train.jsonl", options.model)
    transformers.Trainer(model, arguments, padded, rows, callbacks=[TrainersStopwatch()]).train()


def work(options: argparse.Namespace) -> None:
    out = Path(options.out)
    {"distrain": with_distrain, "Trainer": with_trainer}[options.worker](options, out.parent, out)
    seconds = [end - start for start, end in pairwise(step_ends)]
    found = {"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
    Path(f"{out}.{os.environ['RANK']}.json").write_text(json.dumps(found))


def prepare(options: argparse.Namespace, scratch: Path) -> None:
    conversations = runpy.run_path(str(Path(__file__).parent.parent / "examples/finetune.py"))["conversations"]
    for seed, (name, rows) in enumerate({"train": options.steps * options.batch_size, "valid": HELD_OUT}.items()):
        (scratch / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in conversations(rows, seed)))
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    peft.get_peft_model(base, peft.LoraConfig(**LORA)).save_pretrained(str(scratch / "first"))


def measure(who: str, options: argparse.Namespace, out: Path) -> list[float]:
    """In the order of MEASURES. The loss is that of the saved adapter on held-out rows, by transformers alone."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = [f"--nproc-per-node={WORKERS}", __file__, *sys.argv[1:], f"--worker={who}", f"--out={out}"]
    done = subprocess.run(
        [*torchrun, *words], capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    workers = [json.loads(Path(f"{out}.{rank}.json").read_text()) for rank in range(WORKERS)]

    if who == "distrain":
        run: Any = distrain.open(out)
        run.export(f"{(adapter := out.with_suffix('.adapter'))}/", "latest")
        folders = [Path(checkpoint.path) for checkpoint in run.checkpoints]
    else:
        folders = sorted(out.glob("checkpoint-*"), key=lambda folder: int(folder.name.partition("-")[2]))
        adapter = folders[-1]
    # All that was written after the first checkpoint, wherever in the run's folder it went.
    first_ended = max(file.stat().st_mtime for file in folders[0].rglob("*"))
    later = sum(each.st_size for each in map(Path.stat, out.rglob("*")) if each.st_mtime > first_ended)

    with torch.no_grad():
        batch = padded(tokenized(out.parent / "valid.jsonl", options.model))
        loss = with_adapter(options.model, adapter).eval()(**batch).loss.item()
    seconds, peak = workers[0]["seconds"], max(worker["peak"] for worker in workers)
    return [loss, statistics.median(seconds), statistics.mean(seconds), peak / 1e6, later / (len(folders) - 1) / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=9, help=f"at least {CHECKPOINTS}")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--out", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)

    transformers.logging.disable_progress_bar()
    found: dict[str, list[list[float]]] = {"Trainer": [], "distrain": []}
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options, Path(scratch))
        for number in range(options.rounds):
            for who in list(found)[:: -1 if number % 2 else 1]:
                found[who].append(measure(who, options, Path(scratch, f"{who}-{number}")))
    print("| Measure | Trainer | distrain | Ratio |\n|---|---|---|---|")
    for index, name in enumerate(MEASURES):
        peer, own = (statistics.median(each[index] for each in rounds) for rounds in found.values())
        print(f"| {name} | {peer:.4g} | {own:.4g} | {own / peer:.3f} |")


if __name__ == "__main__":
    main()
