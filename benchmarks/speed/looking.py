"""Seconds for `--help`, and for `show` on a run of a million steps, beside those for importing torch."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from rounds import beside, interleaved

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
STEPS = 1_000_000


def seconds(*words: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


def stretched(real: Path, every: int) -> Path:
    """A real run's copy, whose history repeats its lines: one every so many steps, and a validation every 1,000."""
    run = Path(shutil.copytree(real, f"{real}-{every}"))
    lines = [json.loads(line) for line in (real / "metrics.jsonl").read_text().splitlines()]
    train = [line for line in lines if line["phase"] == "train" and "summary" not in line]
    valid = [line for line in lines if line["phase"] == "valid"]
    with open(run / "metrics.jsonl", "w") as file:
        for step in range(every, STEPS + 1, every):
            for kind in [train, valid] if step % 1000 == 0 else [train]:
                print(json.dumps(kind[step // every % len(kind)] | {"step": step}), file=file)
    status = json.loads((run / "status.json").read_text())
    (run / "status.json").write_text(json.dumps(status | {"step": STEPS, "steps": STEPS, "updates": STEPS}))
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        real, command = Path(scratch, "run"), partial(seconds, "-m", "distrain")
        command("train", EXAMPLES / "digits.yaml", f"dir={real}", "cluster.workers=0", "log.every=1")
        entrants = {"import torch": partial(seconds, "-c", "import torch"), "--help": partial(command, "--help")}
        for every in (50, 1):
            run = stretched(real, every)
            size = (run / "metrics.jsonl").stat().st_size / 1e6
            entrants[f"show, log.every {every}, {size:.0f} MB"] = partial(command, "show", run)
        print(beside("looking", interleaved(entrants, rounds), "import torch"))


if __name__ == "__main__":
    main()
