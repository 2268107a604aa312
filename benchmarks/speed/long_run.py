"""Memory and time per step after 100,000 steps, beside the same after 10,000."""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path
from typing import Any

import psutil

import distrain

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
EARLY, LATE = 10_000, 100_000
memory: dict[int, float] = {}


class Gauge(distrain.Callback):
    def on_epoch_end(self, state: distrain.State) -> None:
        memory[EARLY if state.step <= EARLY else LATE] = psutil.Process().memory_info().rss / 1e6


if __name__ == "__main__":
    changes: dict[str, Any] = {"cluster": {"workers": 0, "gpus": 0}, "epochs": None, "steps": LATE}
    changes |= {"accumulate": 1, "batch_size": 4}
    changes |= {"task.width": 16, "optimizer": {"use": "torch.optim:SGD", "lr": 1e-3}, "callbacks": [Gauge]}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        lines = distrain.train(EXAMPLES / "digits.yaml", changes | {"dir": scratch}).records
    windows = [line for line in lines if line["phase"] == "train" and "summary" not in line]
    early, late = (
        statistics.median(line["time"]["seconds"] / 50e-6 for line in windows if end - 9000 < line["step"] <= end)
        for end in (EARLY, LATE)
    )
    print(f"a step takes {early:.0f} us, then {late:.0f} us: {late / early:.2f}")
    print(f"memory is {memory[EARLY]:.0f} MB, then {memory[LATE]:.0f} MB: {memory[LATE] / memory[EARLY]:.3f}")
