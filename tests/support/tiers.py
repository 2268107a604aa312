"""Keeps the quick tier quick: a test that starts another Python, or Ray, must carry one of the slow tier's marks."""

import sys
from pathlib import Path

import pytest

SLOW_MARKS = ("slow", "processes", "ray", "hosts", "cuda")
SYSTEM = Path(__file__).resolve().parent.parent / "system"
_quick_test_under_way = []


def is_slow(item):
    has_mark = any(map(item.get_closest_marker, SLOW_MARKS))
    return has_mark or "moto_server" in item.fixturenames or item.path.is_relative_to(SYSTEM)


def watch(item):
    """`item` is the test that begins now, with its fixtures, or None."""
    _quick_test_under_way[:] = [item] if item and not is_slow(item) else []


def require_slow_tier():
    if _quick_test_under_way:
        pytest.fail("this test starts a process; mark it with pytest.mark.processes")


def _audit(event, arguments):
    if event == "subprocess.Popen" and "python" in str(arguments[:2]):  # in a shell's line, or in a Ray daemon's path
        require_slow_tier()


sys.addaudithook(_audit)
