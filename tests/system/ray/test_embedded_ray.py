"""The command as a new user runs it, on a Ray of its own."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from forks import finish
from kit import COMMAND, ROOT, assert_same_run, fragile, living, output, running, wait_until

import distrain

pytestmark = pytest.mark.ray


def family(process):
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def watch(process):
    """Until it ends: all the processes that it starts, and the addresses at either end of their sockets."""
    started, addresses = set(), set()
    while process.poll() is None:
        started |= set(family(process))
        pids = {each.pid for each in started} | {process.pid}
        sockets = [each for each in psutil.net_connections() if each.pid in pids]
        addresses |= {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
        time.sleep(1)
    return started, addresses


def test_the_example_trains_quietly_and_leaves_nothing_behind(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    (tmp_path / "where.py").write_text(
        "import os, distrain\nclass Where(distrain.Callback):\n"
        " def on_end(self, state): print('home is', os.environ['HOME'])"
    )
    # An outside connection fails at once under `sealed`, too quickly to be seen by polling.
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", "connects"] * bool(
        shutil.which("strace")
    )
    command = [*traced, *COMMAND, "train", ROOT / "examples/digits.yaml", "callbacks=[where.py:Where]"]
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, env=environment | {"HOME": str(home)}, stdout=log, stderr=log)
        started, addresses = watch(process)
    said = (tmp_path / "log").read_text()
    assert process.returncode == 0, said
    run = distrain.open(tmp_path / "runs/digits")
    assert run.best.value >= 0.97 and (run.step, run.skipped, run.attempts[0]["workers"]) == (350, 0, 2)
    assert f"[worker 1] home is {home}" in said and not os.listdir(home)
    own = ("waiting up to", "Training Digits", "epoch ", "[worker ", "runs/digits: finished", "  ")
    own += ("step 0: the result follows the split",)  # the example draws random numbers
    assert [line for line in said.splitlines() if not line.startswith(own)] == []
    assert (tmp_path / "runs/digits/ray.log").exists()
    if traced:
        addresses |= set(
            re.findall(r'inet_\w+\((?:AF_INET6, )?"(?:::ffff:)?([^"]+)"', (tmp_path / "connects").read_text())
        )
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
    assert len(started) > 5 and not living(started)


def test_a_run_outlives_its_workers_its_hub_and_its_driver(tmp_path):
    """More failures than max_failures, but with steps between them."""
    upsets = {1: "kill", 3: "freeze", 4: "stick", 6: "wait", 8: "stick", 9: "await halt"}
    cluster = {"workers": 2, "gpus": 0, "max_failures": 2, "hang_timeout": "20s"}
    calm = fragile(tmp_path / "a", {"norm": True})
    hit = fragile(tmp_path / "b", {"norm": True, "at": list(upsets), "fate": list(upsets.values())}, cluster=cluster)

    def reach(step, driver):
        wait_until(lambda: (hit.folder / f"met-{step}").exists() or driver.poll() is not None)
        assert driver.poll() is None, hit.log

    driver = hit.start()
    try:
        reach(6, driver)
        [hub] = running("HubActor", family(driver))
        hub.kill()
        (hit.folder / "go").touch()
        wait_until(lambda: "the hub died" in hit.log)
        reach(8, driver)
        victims = family(driver)
    finally:
        driver.kill()
        driver.wait()
    wait_until(lambda: not living(victims))
    for pattern in (
        r"worker \d \(process \d+ on .+\) died",
        r"worker \d .* is frozen",
        r"stuck \(in the task's loss\)",
    ):
        assert len(re.findall(pattern, hit.log)) == 1, hit.log
    assert re.search(r"is stuck here.*samples.py\", line \d+ in meet", hit.log, re.DOTALL), hit.log
    assert "restarting" not in hit.log and hit.open().status == "interrupted"

    driver = hit.start("cluster.hang_timeout=10min")
    try:
        reach(9, driver)
        os.killpg(driver.pid, signal.SIGTERM)
        assert driver.wait(120) == 143 and "finishing this step" in hit.log, hit.log
    finally:
        driver.kill()
    assert (hit.open().status, hit.open().latest.step) == ("interrupted", 10)
    assert_same_run(finish(calm, ranks=2), finish(hit, "cluster.workers=0", ranks=2))


def test_a_failed_device_or_collective_is_retried_but_an_exception_is_shown_once(tmp_path):
    project = fragile(tmp_path, {"at": [1, 2, 4], "fate": ["ecc", "nccl", "raise"]}, cluster={"workers": 2, "gpus": 0})
    done = project.run()
    assert done.returncode == 1 and output(done).count("KeyError: 'walrus'") == 1, output(done)
    assert "] about to look for a walrus" in done.stdout and "samples.py" in done.stderr and "gloo" not in output(done)
    run = project.open()
    assert (run.status, len(run.attempts)) == ("failed", 3) and 'raise KeyError("walrus")' in run.error
    worker, (device, collective) = r"worker \d \(process \d+ on \S+\)", (each["reason"] for each in run.attempts[1:])
    assert re.fullmatch(f"{worker} has lost its device: .*uncorrectable ECC error encountered", device)
    assert re.fullmatch(f"{worker} raised DistBackendError: NCCL error: unhandled system error", collective)
