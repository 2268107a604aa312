"""The supervisor does what the restart policy decides. Its worker groups and its cluster are stand-ins."""

from types import SimpleNamespace
from unittest import mock

import pytest

from distrain.config.sections.cluster import Cluster
from distrain.ray.workers import supervisor
from distrain.ray.workers.running_attempt import WorkersLost
from distrain.runs.outcome import Outcome
from distrain.storage import Location


@pytest.fixture
def supervise(monkeypatch, tmp_path):
    """Trains through attempts that each meet a fate. Returns the status, what was done to groups, and the reasons."""
    fates, done, reasons, draining = [], [], [], set()

    class Group:
        def __init__(self, demand, size):
            self.size, self.is_healthy, self.others, self.fate = size, True, [], None
            self.members = [SimpleNamespace(info=SimpleNamespace(host="host1", node="node1"), lost="")]
            self.pool = SimpleNamespace(nodes=["node1"])
            done.append("start")

        def assemble(self, halt):
            return True

        def can_restart(self):
            return self.fate != "host dies"

        def shutdown(self):
            done.append("shutdown")

    def running_attempt(group, attempt, policy, watcher, halt, *callbacks):
        def run():
            done.append(fate := fates.pop(0))
            group.fate = fate
            if fate in ("worker dies", "host dies"):
                raise WorkersLost(fate, since=1.0)
            draining.clear()
            if fate == "drain":
                draining.add("node1")
            return Outcome("interrupted" if halt() else "finished")

        return SimpleNamespace(run=run)

    def attempt(workers, max_workers, reason, lost_at):
        reasons.append(reason)
        return SimpleNamespace(checkpoint=None, evaluating=None)

    def train(*story):
        fates.extend(story)
        cluster = Cluster(workers=1, max_failures=2)
        demand = SimpleNamespace(max_workers=1, is_elastic=False, bundle={}, wait_for_resources=lambda *given: 1)
        run = SimpleNamespace(config=SimpleNamespace(cluster=cluster), folder=Location(str(tmp_path)), attempt=attempt)
        run.note_regrouping = None
        outcome = supervisor.Supervisor(cluster, demand).train(run, mock.MagicMock(), lambda: False)
        return outcome.status, done, reasons

    monkeypatch.setattr(supervisor, "WorkerGroup", Group)
    monkeypatch.setattr(supervisor, "RunningAttempt", running_attempt)
    monkeypatch.setattr(supervisor, "tracked", lambda watcher: watcher)
    monkeypatch.setattr(supervisor, "draining_nodes", lambda: draining)
    monkeypatch.setattr(supervisor, "CLUSTER_POLL_SECONDS", 0)
    return train


def test_a_run_outlives_a_worker_a_host_and_a_drain_and_leaves_its_last_group_warm(supervise):
    status, done, reasons = supervise("worker dies", "host dies", "drain", "finish")
    assert status == "finished"
    assert done == ["start", "worker dies", "host dies", "shutdown", "start", "drain", "shutdown", "start", "finish"]
    assert reasons == ["", "worker dies", "host dies", "host1 had notice to drain"]


def test_a_run_that_has_failed_too_often_leaves_no_workers(supervise):
    status, done, _ = supervise(*["worker dies"] * 3)
    assert (status, done) == ("failed", ["start", *["worker dies"] * 3, "shutdown"])
