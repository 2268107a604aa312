"""cluster/ssh.sh, through a real sshd on each host."""

import pytest
from hostkit import HEAD
from kit import cli, output, succeeded, wait_until
from sshkit import SSHD, bare_hosts, listens

pytestmark = [pytest.mark.ray, pytest.mark.hosts, pytest.mark.skipif(not SSHD, reason="needs openssh-server")]


def test_it_starts_a_closed_cluster_that_takes_a_job_and_leaves_nothing_behind(monkeypatch):
    with bare_hosts(2) as operator:
        before = [operator.programs(host) for host in (0, 1)]
        lost = operator.script("up", "host0", VENV="nowhere")
        assert lost.returncode == 1 and "host0: there is no virtual environment nowhere" in lost.stderr

        succeeded(operator.script("up", "host0", "host1"))
        assert "raylet" in operator.programs(1) and not listens(HEAD, 8265)
        assert succeeded(operator.script("up", "host0", "host1")).stdout.count("running already") == 2

        with operator.tunnel("host0") as url:
            assert "needs an auth token" in cli("submit", "/no/run", "--address", url).stderr
            monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(operator.token))
            job = cli("submit", "/no/run", "--address", url, timeout=200)
            assert job.returncode == 2 and "/no/run" in job.stdout and "Submitted" in job.stderr, output(job)

        succeeded(operator.script("down", "host0", "host1"))
        wait_until(lambda: [operator.programs(host) for host in (0, 1)] == before, 30)
