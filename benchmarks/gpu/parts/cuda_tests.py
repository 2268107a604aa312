"""Runs the tests that are marked `cuda` and need no Ray, several at a time."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest
from part import Part

TESTS = Path(__file__).resolve().parents[3] / "tests"
SECONDS_FOR_A_TEST = 90
MAX_PROCESSES = 8
ON_CPU = "nested_batches or values_of_its_moment"  # the test suite runs all the others on pretend GPUs


class Tally:
    """A pytest plugin that keeps the table up to date: the counts by file, and then each test that did not pass."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._outcomes: dict[str, str] = {}
        self._reasons: dict[str, str] = {}

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._outcomes = dict.fromkeys(ids, "unfinished") | self._outcomes
        self._write()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._note(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self._outcomes[report.nodeid] = report.outcome
        if isinstance(report.longrepr, tuple):
            self._reasons[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")
        elif report.failed:
            errors = [line[1:] for line in report.longreprtext.splitlines() if line.startswith("E ")]
            self._reasons[report.nodeid] = (errors or [report.longreprtext])[-1].strip()[:200]
            print(f"\n{report.nodeid}\n{report.longreprtext}")  # pytest would wait for an end that may not come
        self._write()

    def _write(self) -> None:
        counts = Counter(self._outcomes.values())
        rows = [[f"All {counts.total()}", ", ".join(f"{count} {name}" for name, count in counts.most_common())]]
        for test, outcome in self._outcomes.items():
            if outcome != "passed" or "test_two_" in test:
                reason = f": {self._reasons[test]}" if test in self._reasons else ""
                rows.append([f"`{test.rpartition('::')[2]}`", outcome + reason])
        self._part.write_table(["CUDA tests", "Outcome"], rows)


def main() -> int:
    part = Part.begin()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a host's own plugins may import half of what it has
    files = [str(file) for file in sorted(TESTS.rglob("test_*.py")) if "pytest.mark.cuda" in file.read_text()]
    processes = 1 if part.cpu else min(max(len(os.sched_getaffinity(0)) // 2, 1), MAX_PROCESSES)
    plugins = ["-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    how = [f"--numprocesses={processes}", "--dist=worksteal", f"--timeout={SECONDS_FOR_A_TEST}", "--durations=10"]
    chosen = ["-m", "cuda and not ray", "-k", ON_CPU if part.cpu else "", *files]
    output = ["--tb=short", "--no-summary", "-v", f"--basetemp={part.scratch / 'tests'}"]
    return pytest.main([*plugins, *how, *output, *chosen], [Tally(part)])


if __name__ == "__main__":
    sys.exit(main())
