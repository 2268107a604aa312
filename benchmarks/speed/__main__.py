"""distrain's speed beside its peers.

    pip install -e ".[bench]"
    sudo tests/tools/sealed .venv/bin/python benchmarks/speed [PART [OPTION...]]

Without a part it runs them all. For a GPU, see benchmarks/gpu.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node"]
PARTS: dict[str, Sequence[str | Path]] = {
    "torchrun": [*TORCHRUN, "2", HERE / "under_torchrun.py"],
    "layouts": [*TORCHRUN, "2", HERE / "layouts.py"],
    "memory": [HERE / "memory.py"],
    "ray": [HERE / "on_ray.py"],
    "start": [HERE / "start.py"],
    "probe": [HERE / "probe.py"],
    "looking": [HERE / "looking.py"],
    "long": [HERE / "long_run.py"],
    "hub": [HERE / "hub.py"],
}


def main(words: list[str]) -> int:
    if words and words[0] not in PARTS:
        print(f"{__doc__}\nThe parts are {', '.join(PARTS)}.")
        return 2
    paths = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])  # for Ray's workers
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    failed = False
    for part in words[:1] or PARTS:
        failed |= subprocess.run([sys.executable, *PARTS[part], *words[1:]], env=environment).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
