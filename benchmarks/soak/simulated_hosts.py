"""A Ray cluster in network namespaces, with a head, a host for two workers, and a host for one."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

TOOL = Path(__file__).resolve().parents[2] / "tests/tools/hosts"
HEAD, DOOMED, SPARED = 0, 1, 2
CPUS = {HEAD: 0, DOOMED: 2, SPARED: 1}


class Hosts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self._environment = os.environ | {"HOSTS_DIR": str(folder), "PATH": path, "RAY_worker_niceness": "0"}

    def do(self, verb: str, host: int) -> None:
        environment = self._environment | {"NODE_CPUS": str(CPUS[host])}
        subprocess.run([str(TOOL), verb, str(host)], env=environment, check=True, start_new_session=True)

    def start_on_head(self, command: list[str], log: Path) -> subprocess.Popen[bytes]:
        with open(log, "w") as file:
            words = [str(TOOL), "exec", str(HEAD), *command]
            return subprocess.Popen(words, env=self._environment, stdout=file, stderr=file)

    def actors(self, host: int, kind: str) -> list[psutil.Process]:
        """Oldest first."""
        namespace, found = os.readlink(f"/proc/{(self._folder / f'{host}.pid').read_text().strip()}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace and kind in "".join(process.cmdline()):
                    found.append(process)
        return found


@contextlib.contextmanager
def running(folder: Path) -> Iterator[Hosts]:
    hosts = Hosts(folder)
    try:
        hosts.do("up", HEAD)
        hosts.do("start", DOOMED)
        hosts.do("start", SPARED)
        yield hosts
    finally:
        hosts.do("down", HEAD)
