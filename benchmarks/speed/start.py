"""Seconds from the command to the first step on two workers, beside a plain TorchTrainer script."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rounds import beside, interleaved

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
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
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "stamp.py").write_text(STAMP)
        began = time.time()
        subprocess.run([sys.executable, *map(str, words)], cwd=scratch, check=True, capture_output=True)
        return float(Path(scratch, "first").read_text()) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    entrants = {"distrain": lambda: seconds(*OURS), "TorchTrainer": lambda: seconds("-c", PLAIN)}
    print(beside("the first step", interleaved(entrants, parser.parse_args().rounds), "TorchTrainer"))


if __name__ == "__main__":
    main()
