"""Seconds from the command to the first step on two workers, beside a plain TorchTrainer script; and for `--help`.

tests/tools/sealed python benchmarks/start.py [--rounds 3]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
STAMP = """
import time, pathlib, distrain
class Stamp(distrain.Callback):
    def on_step(self, state, loss, applied):
        pathlib.Path("first").write_text(str(time.time()))
"""
PLAIN = """
import os, pathlib, time, ray.train.torch, torch
def loop(config):
    net = ray.train.torch.prepare_model(torch.nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(net.parameters())
    net(torch.randn(32, 64)).sum().backward()
    optimizer.step()
    pathlib.Path(config["folder"], "first").write_text(str(time.time()))
ray.init(num_cpus=2, include_dashboard=False)
options = {"scaling_config": ray.train.ScalingConfig(num_workers=2), "train_loop_config": {"folder": os.getcwd()}}
ray.train.torch.TorchTrainer(loop, run_config=ray.train.RunConfig(storage_path=os.getcwd()), **options).fit()
"""
OURS = ["-m", "distrain", "train", EXAMPLES / "digits.yaml", "steps=1", "callbacks=[stamp.py:Stamp]", "cluster.gpus=0"]


def seconds(*words: object) -> float:
    """Until the first step or, if it takes none, until it ends."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "stamp.py").write_text(STAMP)
        began, first = time.time(), Path(scratch, "first")
        subprocess.run([sys.executable, *map(str, words)], cwd=scratch, check=True, capture_output=True)
        return (float(first.read_text()) if first.exists() else time.time()) - began


def compare(name: str, ours: list, theirs: list, rounds: int) -> None:
    pairs = [(seconds(*ours), seconds(*theirs)) for _ in range(rounds)]
    ratios, (a, b) = [a / b for a, b in pairs], map(statistics.median, zip(*pairs, strict=True))
    print(f"{name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); {a:.1f} s and {b:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compare("--help over importing torch", ["-m", "distrain", "--help"], ["-c", "import torch"], rounds)
    compare("first step over a TorchTrainer's", OURS, ["-c", PLAIN], rounds)
