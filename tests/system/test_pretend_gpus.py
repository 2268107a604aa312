"""The CUDA tests on pretend GPUs, so that the code which is only for GPUs is also tried where there is none."""

import os
import re
import subprocess
import sys

import pytest
import torch
from kit import ROOT, TESTS, succeeded

pytestmark = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="only a CPU build of torch can pretend")
FILES = [
    "checkpoint/test_frozen.py",
    "engine/test_cuda.py",
    "engine/test_habits.py",
    "engine/test_split_probe.py",
    "engine/optim/test_fused_step.py",
    "launch/test_exact_resume.py",
    "data/tables/test_table_columns.py",
]
# The first needs real memory. The others would mostly repeat the remaining tests.
LEFT_OUT = "auto_finds or two_gpus or gathered_shards"
SETUP = "import torch; gpu = torch.device('cuda', 0); x = torch.ones(2, device=gpu); aside = torch.cuda.Stream(gpu)"


def pretending(*words):
    paths = [str(TESTS / "pretend_gpus"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("marks", ["not ray", pytest.param("ray", marks=pytest.mark.ray)])
@pytest.mark.processes
def test_the_cuda_tests_pass_but_for_those_that_need_real_memory_or_kernels(tmp_path, marks):
    chosen = ["-m", f"cuda and {marks}", "-k", f"not ({LEFT_OUT})", *(TESTS / name for name in FILES)]
    done = succeeded(pretending("-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", *chosen))
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout


MISTAKES = {
    "x + torch.ones(2)": "mixes GPU and host",
    "x.numpy()": "numpy of a tensor on a GPU",
    "x.to('cpu', non_blocking=True).tolist()": "races with unfinished work",
    "with torch.cuda.stream(aside): x + 1": "races with unfinished work",
    "x.tolist()\nwith torch.cuda.stream(aside): x + 1\nx.zero_()": "races with unfinished work",
    "x.tolist()\nwith torch.cuda.stream(aside): y = x + 1\ndel x\ny + 1": "memory was freed",
    "torch.cuda.set_device(1)": "opens a second GPU",
}


@pytest.mark.processes
def test_pretend_gpus_refuse_what_real_ones_would_refuse_or_get_wrong():
    script = f"""
for mistake in {list(MISTAKES)}:
    try:
        exec({SETUP!r} + "\\n" + mistake, {{}})
        print("passed")
    except AssertionError as error:
        print(error)
    __import__("torch").cuda.synchronize()
"""
    lines = succeeded(pretending("-c", script)).stdout.splitlines()
    assert all(expected in line for expected, line in zip(MISTAKES.values(), lines, strict=True)), lines
