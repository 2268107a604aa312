"""Bare hosts that each run an sshd, for cluster/ssh.sh to start Ray on."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

from hostkit import cluster
from kit import ROOT, wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
# A login starts from an empty environment, and would lose what `sealed` has set to keep Ray quiet.
KEPT = ("HOME", "RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL")


def listens(address, port):
    with socket.socket() as knock:
        return knock.connect_ex((address, port)) == 0


class Operator:
    """Someone outside the hosts, whose `ssh` knows them and has a key for them."""

    def __init__(self, hosts):
        self.hosts, self.token = hosts, hosts.folder / "made" / "token"
        self.environment = hosts.environment | {
            "PATH": f"{hosts.folder / 'bin'}:{os.environ['PATH']}",
            "VENV": sys.prefix,
            "RAY_AUTH_TOKEN_PATH": str(self.token),
            "RAY_OPTIONS": "--num-cpus=1 --object-store-memory=100000000",
        }

    def script(self, *words, **settings):
        command = [ROOT / "cluster" / "ssh.sh", *words]
        return subprocess.run(command, env=self.environment | settings, capture_output=True, text=True, timeout=200)

    @contextlib.contextmanager
    def tunnel(self, head):
        with subprocess.Popen([ROOT / "cluster" / "ssh.sh", "tunnel", head], env=self.environment) as line:
            try:
                wait_until(lambda: listens("127.0.0.1", 8265), 30)
                yield "http://127.0.0.1:8265"
            finally:
                line.terminate()

    def programs(self, host):
        """The names of the living processes there."""
        command = [ROOT / "tests" / "tools" / "hosts", "exec", str(host), "ps", "-e", "-o", "stat=,comm="]
        lines = subprocess.check_output(command, env=self.environment, text=True).splitlines()
        return {line.split(maxsplit=1)[1] for line in lines if not line.startswith("Z")}


@contextlib.contextmanager
def bare_hosts(count):
    with cluster(count - 1, RAY="true") as hosts:
        subprocess.run(["ip", "addr", "add", "10.77.0.1/24", "dev", "br0"], check=True)
        folder, key = hosts.folder, hosts.folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        variables = " ".join(f"{name}={os.environ[name]}" for name in KEPT)
        (folder / "sshd_config").write_text(
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nUsePAM yes\n"
            f"PasswordAuthentication no\nSetEnv {variables} RAY_TMPDIR={hosts.local} RAY_worker_niceness=0\n"
        )
        (folder / "known").write_text(f"* {(folder / 'key.pub').read_text()}")
        (folder / "ssh_config").write_text(
            "".join(f"Host host{host}\nHostName 10.77.0.{10 + host}\n" for host in range(count))
            + f"Host *\nIdentityFile {key}\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\nBatchMode yes\n"
        )
        (folder / "bin").mkdir()
        (folder / "bin" / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        (folder / "bin" / "ssh").chmod(0o755)
        for host in range(count):
            start = f"mount -t tmpfs none /run && mkdir -m 755 /run/sshd && {SSHD} -f {folder}/sshd_config"
            hosts.do("exec", host, "sh", "-c", start)
            wait_until(lambda host=host: listens(f"10.77.0.{10 + host}", 22), 30)
        yield Operator(hosts)
