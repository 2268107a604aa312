"""Hosts die, fall silent, get notice and come back, and the run ends as an unbroken one."""

import contextlib

import pytest
import torch
from hostkit import IMPATIENT, Paced, cluster
from kit import COMMAND, assert_same_run, seen, series, succeeded, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.hosts]


@pytest.fixture(scope="module")
def some_hosts():
    with cluster(2, **IMPATIENT) as hosts:
        yield hosts


@pytest.fixture
def hosts(some_hosts):
    for host in (1, 2):
        if not some_hosts.is_up(host):
            some_hosts.do("start", host)
    return some_hosts


class Driver:
    """`distrain train` on the head, which is the only host with the user's code."""

    def __init__(self, hosts, paced):
        self.paced, self.project = paced, paced.project
        config = hosts.local / self.project.config.relative_to(hosts.disk(0))
        self.process = hosts.start(0, [*COMMAND, "train", config], self.project.folder / "log")

    def alive(self):
        assert self.process.poll() is None, self.project.log
        return True

    def says(self, words, times=1):
        wait_until(lambda: self.project.log.count(words) >= times or not self.alive(), 120)

    def hold_after(self, step):
        return self.paced.hold_after(step, self.alive)

    def finish(self):
        self.paced.hurry()
        assert self.process.wait(180) == 0, self.project.log
        return self.project.open()


@contextlib.contextmanager
def driving(hosts, paced):
    driver = Driver(hosts, paced)
    try:
        yield driver
    finally:
        print(driver.project.log)
        paced.hurry()


def test_a_killed_host_is_replaced_and_the_run_ends_bit_for_bit(hosts, tmp_path):
    paced = Paced(hosts.disk(0) / "fixed", tmp_path / "notes", cluster={"workers": 2})
    with driving(hosts, paced) as driver:
        driver.hold_after(9)
        hosts.replace(1)
        paced.release()
        driver.says("going on from step")
        run = driver.finish()
    assert "on host1) died" in paced.project.log
    assert [attempt["workers"] for attempt in run.attempts] == [2, 2] and run.attempts[1]["step"] >= 10
    assert run.attempts[1]["in_place"]

    unbroken = Paced(tmp_path / "unbroken", tmp_path / "unbroken").hurry().project
    succeeded(unbroken.run(ranks=2))
    assert_same_run(run, unbroken.open())


def test_an_elastic_run_follows_hosts_that_die_return_fall_silent_and_drain(hosts, tmp_path):
    paced = Paced(hosts.disk(0) / "elastic", tmp_path / "notes", cluster={"workers": [1, 2]})
    with driving(hosts, paced) as driver:
        step = driver.hold_after(8)
        hosts.do("kill", 1)
        paced.release()
        driver.says("on host1) died")

        step = driver.hold_after(step + 2)
        hosts.do("start", 1)
        wait_until(lambda: len(list(paced.folder.glob("built-*"))) == 3)
        paced.release()
        driver.says("there is now room for 2 workers")
        driver.says("with 2 workers")

        step = driver.hold_after(paced.begun() + 2)
        hosts.do("cut", 2)
        paced.release()
        driver.says("with 1 worker", times=2)

        noticed = driver.hold_after(step + 2)
        hosts.drain(1)
        driver.says("host1 had notice to drain")
        before = seen(paced)
        paced.release()
        hosts.replace(2)
        run = driver.finish()
    hosts.do("kill", 1)

    assert [attempt["workers"] for attempt in run.attempts] == [2, 1, 2, 1, 1]
    assert "on host2)" in run.attempts[3]["reason"]
    assert ["in_place" in attempt for attempt in run.attempts] == [False, True, True, True, False]
    assert "(failure " not in paced.project.log, "nothing went back to a checkpoint"
    assert noticed < run.attempts[4]["step"], "the step that was under way is saved"

    unbroken = Paced(tmp_path / "unbroken", tmp_path / "unbroken").hurry()
    expected = unbroken.project.train()
    rows, expected_rows = seen(paced), seen(unbroken)
    expected_rows[0] = sorted(set(expected_rows[0]))  # the first step is probed too
    assert {step: sorted(set(ids)) for step, ids in rows.items()} == expected_rows
    assert all(rows[step] == expected_rows[step] for step in rows.keys() - before.keys()), "a drain repeats nothing"
    torch.testing.assert_close(run.weights("latest"), expected.weights("latest"), rtol=1e-4, atol=1e-5)
    for phase in ("train", "valid"):
        assert dict(series(run, phase=phase)) == pytest.approx(dict(series(expected, phase=phase)), rel=1e-4)
