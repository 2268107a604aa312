"""The tasks of distrain.hf with `shard` and `recompute`, on two workers, against one process with neither."""

from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from forks import finish
from hfkit import project
from kit import series

import distrain

SHORT, LORA = {"generate": {"max_new_tokens": 3}}, {"lora": {"r": 2}}
CAUSAL = {"use": "distrain.hf:CausalLM"} | SHORT
ROWS = [list(range(6 + row, 8 + row + row % 4 * 2)) for row in range(7)]
SOME_LEARNED = [[-100] * len(row) if number in (2, 3) else row for number, row in enumerate(ROWS)]
PACKED = {"pack": {"column": "input_ids", "length": 6}}
CASES = {  # the model, the task, the data section and the labels
    "tied": ("llama", CAUSAL, {}, SOME_LEARNED),  # one worker's share of the first step has nothing to learn
    "packed-lora": ("gpt2", CAUSAL | LORA, PACKED, ROWS),
    "bf16-lora": ("llama", CAUSAL | LORA | {"dtype": "bfloat16"}, {}, ROWS),  # each block holds two dtypes
    "seq2seq": ("t5", {"use": "distrain.hf:Seq2Seq"} | SHORT, {}, ROWS[::-1]),
    "classifier": ("bert", {"use": "distrain.hf:TextClassifier"} | LORA, {}, [0, 1, 1, 0, 1, 0, 0]),
}
SHARDED = ["shard=true", "recompute=true"]


def predictions(run):
    distrain.predict(run.dir, data=str(Path(run.dir).parent / "t.parquet"), out=f"{run.dir}.parquet", which="latest")
    return Path(f"{run.dir}.parquet")


def train_all(configs):
    dist.init_process_group("gloo")
    for config in configs:
        predictions(distrain.train(config, SHARDED))


@pytest.mark.processes
def test_sharded_and_recomputed_runs_end_as_plain_ones_do(tmp_path):
    jobs = [
        project(tmp_path / name, kind, task, data=data | {"shuffle": False}).table(input_ids=ROWS, labels=labels)
        for name, (kind, task, data, labels) in CASES.items()
    ]
    finish(jobs[0], *SHARDED, ranks=2, before=partial(train_all, [job.config for job in jobs[1:]]))
    for job in jobs:
        sharded, plain = job.open(), job.train(f"dir={job.folder}/plain", "micro_batch_size=2")
        torch.testing.assert_close(sharded.weights("latest"), plain.weights("latest"), rtol=1e-4, atol=1e-5)
        losses = [[loss for _, loss in series(run, phase="valid")] for run in (sharded, plain)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0][0] != losses[0][1]
        if job is not jobs[0]:
            found = [pq.read_table(file).column(-2) for file in (f"{sharded.dir}.parquet", predictions(plain))]
            assert found[0] == found[1] and len(found[0]) == len(ROWS)
