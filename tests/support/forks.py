"""Real processes that start at once, forked from a server which has imported torch."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from tiers import require_slow_tier

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "distrain.cli", "distrain.launch.training", "pytest"])


def _be_command(words, environment, log, before):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import torch

    from distrain.cli import main

    torch.set_num_threads(1)
    if before:
        before()
    sys.argv = ["distrain", *words]
    main()


@dataclass
class Launch:
    processes: list
    log: Path

    def wait(self):
        """Each rank's exit status. Like torchrun, it ends the others if they outlast one that failed."""
        while alive := [process for process in self.processes if process.is_alive()]:
            failed = any(process.exitcode for process in self.processes)
            if not multiprocessing.connection.wait([process.sentinel for process in alive], 10 if failed else None):
                for process in alive:
                    process.kill()
        return [process.exitcode for process in self.processes]

    @property
    def output(self):
        return self.log.read_text()


def launch(project, *overrides, ranks=0, before=None, words=None):
    """`distrain train` in one process, or in `ranks` with the environment that torchrun gives."""
    require_slow_tier()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    places = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] or [{}]
    log = project.folder / "log"
    log.write_text("")
    words = words or ["train", str(project.config), *overrides]
    processes = [CONTEXT.Process(target=_be_command, args=(words, os.environ | place, log, before)) for place in places]
    for process in processes:
        process.start()
    return Launch(processes, log)


def finish(project, *overrides, **how):
    started = launch(project, *overrides, **how)
    assert set(started.wait()) == {0}, started.output
    return project.open()
