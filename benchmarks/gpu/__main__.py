"""Tests and times distrain on one GPU, in under 8 minutes, with no Ray and no network. See README.md in this folder."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

# Each part's script, and the seconds that are kept for it. It may also use what the earlier ones have left.
PARTS = {
    "machine": ("machine.py", 35),
    "tests": ("cuda_tests.py", 110),
    "defaults": ("gpt2.py", 65),
    "compile": ("gpt2.py", 120),
    "exact": ("gpt2.py", 55),
    "optimisations": ("optimisations.py", 85),
}


class Report:
    """Markdown that is printed and written as it comes. A table with the heading of the one before continues it."""

    def __init__(self, file: Path) -> None:
        self._file, self._heading = file, [""]
        file.write_text("")

    def add(self, markdown: str) -> None:
        if not (lines := markdown.splitlines()):
            return
        text = "\n".join(lines[2:] if lines[:2] == self._heading else ["", *lines])
        self._heading = lines[:2]
        print(text, flush=True)
        with self._file.open("a") as file:
            print(text, file=file)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(list(PARTS)[1:])}; default all")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="the folder for report.md and the logs")
    parser.add_argument("--wheels", type=Path, help="a folder with the wheels of requirements.txt, to use for this run")
    parser.add_argument("--seconds", type=float, default=470, help="the time limit, of which each part has a share")
    parser.add_argument("--peak-tflops", type=float, default=0, help="the GPU's dense bf16 rate, if it is not known")
    parser.add_argument("--cpu", action="store_true", help="try the benchmark itself, with tiny models and no GPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part called {min(unknown)}; the parts are {', '.join(list(PARTS)[1:])}")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels: there is no wheel in {options.wheels}; {HERE / 'README.md'} says how to get them")
    return options


def install(wheels: Path, folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    how = ["--no-index", "--no-deps", "--no-compile", f"--target={folder}"]
    unbound = os.environ | {"PIP_CONFIG_FILE": os.devnull, "PIP_CONSTRAINT": ""}  # a GPU image may pin other versions
    if subprocess.run([*pip, *how, *wheels.glob("*.whl")], env=unbound).returncode:
        sys.exit(f"--wheels: those in {wheels} could not be installed; download them for Python {sys.version[:4]}")


def environment_of_parts(packages: Path, cpu: bool) -> dict[str, str]:
    paths = [ROOT, HERE.parent / "speed", packages]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    environment |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if cpu:
        paths.append(ROOT / "tests/pretend_gpus")
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1"}
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return environment | {"PYTHONPATH": os.pathsep.join([*map(str, paths), *inherited])}


@contextlib.contextmanager
def started(command: list[str], environment: dict[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Afterwards nothing is left of it or of its children, which might hold on to the GPU."""
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_part(command: list[str], environment: dict[str, str], log: Path, deadline: float) -> str:
    """Returns how it ended."""
    with started(command, environment, log) as process:
        try:
            return "Failed" if process.wait(deadline - time.time()) else "Done"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGUSR1)  # it logs where each of its threads is
            time.sleep(0.5)
            return "Out of time"


def main() -> int:
    options, began = parse_options(), time.time()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part under way is ended too
    names = [name for name in PARTS if name == "machine" or name in (options.parts or PARTS)]
    options.out.mkdir(parents=True, exist_ok=True)
    report, endings, summary = (
        Report(options.out / "report.md"),
        set(),
        ["| Part | Ending | Seconds |", "|---|---|---|"],
    )
    with tempfile.TemporaryDirectory(prefix="distrain-gpu-", ignore_cleanup_errors=True) as scratch:
        packages = Path(scratch, "site-packages")  # under another name, distrain would take them for the user's code
        if options.wheels:
            install(options.wheels, packages)
        environment = environment_of_parts(packages, options.cpu)
        shares = [PARTS[name][1] for name in names]
        for number, name in enumerate(names):
            start, log, table = time.time(), options.out / f"{name}.log", Path(scratch, f"{name}.md")
            deadline = began + options.seconds * sum(shares[: number + 1]) / sum(shares)
            script = str(HERE / "parts" / PARTS[name][0])
            given = [f"--table={table}", f"--deadline={deadline}", f"--peak-tflops={options.peak_tflops}"]
            table.touch()
            ending = run_part(
                [sys.executable, script, name, *given, *["--cpu"] * options.cpu], environment, log, deadline
            )
            if name == "machine" and ending == "Failed":
                sys.exit(log.read_text().rstrip())
            report.add(table.read_text())
            endings.add(ending)
            remark = "" if ending == "Done" else f": see {log.name}"
            summary.append(f"| {name} | {ending}{remark} | {time.time() - start:.0f} |")
    report.add("\n".join(summary))
    print(f"\nThis report and the logs are in {options.out}")
    return int(endings != {"Done"})


if __name__ == "__main__":
    sys.exit(main())
