"""What the first step's probe adds to the time from the command to the end of that step, on two workers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
ROUNDS = 3


def work(config: str, folder: str, began: float) -> None:
    import distrain
    from distrain.engine import loop

    probe, spent = loop.probe_first_step, []

    def timed(*arguments: Any) -> Any:
        before = time.time()
        found = probe(*arguments)
        spent.append(time.time() - before)
        return found

    class Clock(distrain.Callback):
        def on_step(self, state: distrain.State, loss: float, applied: bool) -> None:
            state.write("seconds", f"{spent[0]} {time.time() - began}")

    changes = {"dir": folder, "steps": 1, "cluster.workers": 0, "callbacks": [Clock], "micro_batch_size": None}
    with mock.patch.object(loop, "probe_first_step", timed):
        distrain.train(config, changes | {"data.valid": None, "validate": None})


def measure(example: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as top:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
        words = [__file__, str(EXAMPLES / f"{example}.yaml"), f"{top}/run", str(time.time())]
        subprocess.run([*torchrun, *words], check=True, capture_output=True)
        probe, start = map(float, Path(top, "run/outputs/seconds").read_text().split())
    return probe, start - probe


def main() -> None:
    print("| Example | The probe | The start without it | Ratio |\n|---|---|---|---|")
    for example in ("digits", "diffusion", "gan", "finetune"):
        probe, start = map(statistics.median, zip(*(measure(example) for _ in range(ROUNDS)), strict=True))
        print(f"| {example} | {probe:.2f} s | {start:.1f} s | {probe / start:.3f} |", flush=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(sys.argv[1], sys.argv[2], float(sys.argv[3]))
    else:
        main()
