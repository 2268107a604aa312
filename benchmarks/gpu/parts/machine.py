"""Says what the benchmark runs on, or why it cannot run."""

import importlib.util
import os
import platform
import sys

from part import Part

NEEDED = "torch numpy cloudpickle jinja2 psutil pyarrow pydantic yaml rich safetensors typer"
NEEDED_BY_TESTS = "hypothesis pytest pytest_timeout xdist"


def main() -> None:
    part = Part.begin()
    if missing := [name for name in f"{NEEDED} {NEEDED_BY_TESTS}".split() if not importlib.util.find_spec(name)]:
        sys.exit(
            f"{', '.join(missing)} cannot be imported. Install torch, NumPy and benchmarks/gpu/requirements.txt, or "
            "give the wheels of that file with --wheels"
        )
    import torch

    if part.cpu:
        device = "No GPU, and tiny models, so the times mean nothing"
    elif torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    else:
        sys.exit(f"torch {torch.__version__} finds no GPU; --cpu tries the benchmark itself without one")
    cores = len(os.sched_getaffinity(0))
    part.write(f"{device}; {cores} cores, torch {torch.__version__}, Python {platform.python_version()}.")


if __name__ == "__main__":
    main()
