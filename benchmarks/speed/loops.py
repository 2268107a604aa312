"""One case under each trainer. Each loop uses AdamW, clips to 1, and returns the seconds that its timed steps took."""

import contextlib
import io
import logging
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from cases import Batch, Block, Case
from torch import nn

import distrain


class Stopwatch:
    def __init__(self, case: Case) -> None:
        self._case, self._steps = case, 0
        self._times: list[float] = []

    def count_step(self) -> None:
        self._steps += 1
        if self._steps in (self._case.warm_up, self._case.warm_up + self._case.steps):
            if self._case.device == "cuda":
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    @property
    def seconds(self) -> float:
        began, ended = self._times
        return ended - began


def _adamw(model: nn.Module, case: Case) -> torch.optim.Optimizer:
    """Fused where distrain's is."""
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=case.device == "cuda" or None)


def bare(case: Case) -> float:
    model = nn.parallel.DistributedDataParallel(case.build(), gradient_as_bucket_view=True)
    optimizer, watch, plain = _adamw(model, case), Stopwatch(case), contextlib.nullcontext()
    for number, batch in enumerate(case.batches(dist.get_rank(), dist.get_world_size()), 1):
        with model.no_sync() if number % case.accumulate else plain:
            with torch.autocast("cuda", torch.bfloat16) if case.device == "cuda" else plain:
                loss = model(batch)
            (loss / case.accumulate if case.accumulate > 1 else loss).backward()
        if number % case.accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            watch.count_step()
    return watch.seconds


def bare_fsdp(case: Case) -> float:
    """FSDP2 by block, as its tutorial has it."""
    from torch.distributed.fsdp import fully_shard

    model = case.build()
    for module in [*(each for each in model.modules() if isinstance(each, Block)), model]:
        fully_shard(module)
    optimizer, watch = _adamw(model, case), Stopwatch(case)
    for number, batch in enumerate(case.batches(dist.get_rank(), dist.get_world_size()), 1):
        (model(batch) / case.accumulate).backward()
        if number % case.accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            watch.count_step()
    return watch.seconds


def with_lightning(case: Case) -> float:
    """With what distrain has by default: spike detection, and a loss that is the mean over all workers."""
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = case.build()

        def training_step(self, batch: Batch) -> torch.Tensor:
            loss = self.model(batch)
            self.log("loss", loss, sync_dist=True, batch_size=case.rows)
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Batch, index: int) -> None:
            if (index + 1) % case.accumulate == 0:
                watch.count_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _adamw(self, case)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    watch, batches = Stopwatch(case), case.batches(dist.get_rank(), dist.get_world_size())
    with warnings.catch_warnings(action="ignore"):
        pl.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size(),
            strategy=pl.strategies.DDPStrategy(gradient_as_bucket_view=True),
            max_epochs=1,
            accumulate_grad_batches=case.accumulate,
            gradient_clip_val=1.0,
            callbacks=[pl.callbacks.SpikeDetection()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(), iter(batches))
    return watch.seconds


def with_accelerate(case: Case) -> float:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    views = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=case.accumulate, kwargs_handlers=[views])
    model, watch = case.build(), Stopwatch(case)
    model, optimizer = accelerator.prepare(model, _adamw(model, case))
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    for batch in case.batches(dist.get_rank(), dist.get_world_size()):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            watch.count_step()
    return watch.seconds


def with_distrain(
    case: Case,
    folder: str,
    workers: int,
    train: Callable[..., distrain.Run] = distrain.train,
    more: dict[str, Any] | None = None,
) -> float:
    """With its defaults and any `more`, on a shuffled table. Its history has all the time between log points."""
    table = f"{folder}-{os.environ.get('RANK', 0)}.parquet"
    columns = {name: column.numpy() for name, column in case.table(workers).items()}
    columns["x"] = pa.FixedSizeListArray.from_arrays(columns["x"].ravel(), columns["x"].shape[1])
    pq.write_table(pa.table(columns), table)
    settings = {
        "task": {"use": case.model, **case.shape},
        "data": {"train": table},
        "dir": folder,
        "epochs": 1,
        "batch_size": case.rows * workers,
        "accumulate": case.accumulate,
        "optimizer": {"use": torch.optim.AdamW, "lr": 1e-4},
        "clip": 1,
        "precision": "bf16" if case.device == "cuda" else "fp32",
        "cluster": {"gpus": int(case.device == "cuda")},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        run = train(settings | (more or {}))
    assert run.updates == case.warm_up + case.steps
    timed = (line for line in run.records if line["step"] > case.warm_up and "summary" not in line)
    return sum(line["time"]["seconds"] for line in timed)
