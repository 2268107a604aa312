"""A few of the soak's faults, on real Ray."""

import subprocess
import sys

import pytest
from kit import ROOT, succeeded

pytestmark = [pytest.mark.ray, pytest.mark.hosts]


def test_a_short_soak_ends_as_an_unbroken_run():
    command = [sys.executable, ROOT / "benchmarks/soak/run.py", "--only", "kill", "double kill", "hub kill"]
    said = succeeded(subprocess.run(command, capture_output=True, text=True)).stdout
    assert "3 of 3" in said and "the same weights: yes" in said and "restarts from a checkpoint: 0" in said
