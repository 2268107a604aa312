"""Time per micro-batch, distrain with its defaults beside a bare DDP loop that clips, in interleaved rounds.

torchrun --nproc-per-node 2 benchmarks/speed.py [CASE...]
tests/tools/sealed python benchmarks/speed.py --ray [CASE...]
torchrun --nproc-per-node 1 benchmarks/speed.py gpt2        # needs a GPU
"""

import argparse
import contextlib
import io
import os
import statistics
import tempfile
import time
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import distrain

WARM_UP = 50


class Mlp(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, batch):
        return F.cross_entropy(self.net(batch["x"]), batch["y"])

    def loss(self, batch, ctx):
        return self.forward(batch)


class Transformer(distrain.Task):
    def __init__(self, words: int, length: int, width: int, layers: int):
        super().__init__()
        self.word, self.place = nn.Embedding(words, width), nn.Parameter(torch.zeros(length - 1, width))
        shape = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, **shape) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length - 1), persistent=False)
        nn.init.normal_(self.word.weight, std=0.02)

    def forward(self, batch):
        hidden = self.word(batch["x"][:, :-1]) + self.place
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return F.cross_entropy(F.linear(self.norm(hidden), self.word.weight).flatten(0, 1), batch["x"][:, 1:].flatten())

    def loss(self, batch, ctx):
        return self.forward(batch)


class Case(NamedTuple):
    task: type
    shape: dict
    rows: int
    accumulate: int
    steps: int
    gpu: bool = False

    def data(self, workers: int) -> dict[str, torch.Tensor]:
        rows, generator = (
            (WARM_UP + self.steps) * self.rows * self.accumulate * workers,
            torch.Generator().manual_seed(0),
        )
        if self.shape:
            return {"x": torch.randint(self.shape["words"], (rows, self.shape["length"]), generator=generator)}
        return {"x": torch.randn(rows, 64, generator=generator), "y": torch.randint(10, (rows,), generator=generator)}


SMALL = {"words": 512, "length": 33, "width": 128, "layers": 2}
CASES = {
    "mlp-1": Case(Mlp, {}, 32, 1, 1000),
    "mlp-4": Case(Mlp, {}, 32, 4, 500),
    "transformer-1": Case(Transformer, SMALL, 8, 1, 100),
    "transformer-4": Case(Transformer, SMALL, 8, 4, 50),
    "gpt2": Case(Transformer, {"words": 50304, "length": 1025, "width": 768, "layers": 12}, 8, 1, 150, gpu=True),
}


def bare(case: Case) -> float:
    rank, workers, device = dist.get_rank(), dist.get_world_size(), "cuda" if case.gpu else "cpu"
    model = nn.parallel.DistributedDataParallel(case.task(**case.shape).to(device), gradient_as_bucket_view=True)
    optimizer, data = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=case.gpu or None), case.data(workers)
    shares = {name: column[rank::workers].contiguous().to(device).split(case.rows) for name, column in data.items()}
    batches = ({name: parts[n] for name, parts in shares.items()} for n in range(len(shares["x"])))
    for step in range(WARM_UP + case.steps + 1):
        if step in (WARM_UP, WARM_UP + case.steps):
            torch.cuda.synchronize() if case.gpu else None
            if step > WARM_UP:
                break
            began = time.perf_counter()
        optimizer.zero_grad()
        for part in range(case.accumulate):
            with model.no_sync() if part < case.accumulate - 1 else contextlib.nullcontext():
                with torch.autocast(device, torch.bfloat16) if case.gpu else contextlib.nullcontext():
                    loss = model(next(batches))
                (loss / case.accumulate if case.accumulate > 1 else loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return time.perf_counter() - began


def with_distrain(case: Case, folder: str, workers: int, on_ray: bool) -> float:
    """From the run's own history: all the time between the end of the warm-up and the end of the last step."""
    table = f"{folder}-{os.environ.get('RANK', 0)}.parquet"
    columns = {name: column.numpy() for name, column in case.data(workers).items()}
    columns["x"] = pa.FixedSizeListArray.from_arrays(columns["x"].ravel(), columns["x"].shape[1])
    pq.write_table(pa.table(columns), table)
    settings = {
        "task": {"use": case.task, **case.shape},
        "data": {"train": table},
        "dir": folder,
        "epochs": 1,
        "clip": 1,
    }
    settings |= {
        "batch_size": case.rows * workers,
        "accumulate": case.accumulate,
        "precision": "bf16" if case.gpu else "fp32",
    }
    settings |= {"optimizer": {"use": torch.optim.AdamW, "lr": 1e-4}}
    with contextlib.redirect_stdout(io.StringIO()):
        run = distrain.train(settings | {"cluster": {"workers": workers * on_ray, "gpus": int(case.gpu)}})
    assert run.skipped == 0
    return sum(line["time"]["seconds"] for line in run.records if line["step"] > WARM_UP and "summary" not in line)


def bare_on_ray(case: Case, folder: str) -> float:
    import ray.train.torch

    scaling, run = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
    return ray.train.torch.TorchTrainer(lambda: bare(case), scaling_config=scaling, run_config=run).fit().return_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[name for name, case in CASES.items() if not case.gpu])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ray", action="store_true")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        scratch = [stack.enter_context(tempfile.TemporaryDirectory())]
        if options.ray:
            from distrain.config.cluster import Cluster
            from distrain.ray.connection import connected
            from distrain.storage import Location

            stack.enter_context(connected(Cluster(workers=2), Location(scratch[0]) / "log"))
        else:
            dist.init_process_group("cpu:gloo,cuda:nccl" if "gpt2" in options.cases else "gloo")
            stack.callback(dist.destroy_process_group)
            dist.broadcast_object_list(scratch)
        for name in options.cases:
            case, pairs, workers = CASES[name], [], 2 if options.ray else dist.get_world_size()
            for number in range(options.rounds):
                peer = bare_on_ray(case, f"{scratch[0]}/bare") if options.ray else bare(case)
                pairs.append((peer, with_distrain(case, f"{scratch[0]}/{name}-{number}", workers, options.ray)))
            ratios, scale = [ours / peer for peer, ours in pairs], 1e6 / case.steps / case.accumulate
            base, added = (
                statistics.median(values) * scale for values in ([a for a, _ in pairs], [b - a for a, b in pairs])
            )
            if os.environ.get("RANK", "0") == "0":
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(
                    f"{name}: {statistics.median(ratios):.3f} ({spread}); bare {base:.0f} us, {added:+.0f} us",
                    flush=True,
                )


if __name__ == "__main__":
    main()
