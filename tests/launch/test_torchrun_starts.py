"""Workers that torchrun starts again, and a signal while they start. The test holds the store, as its agent would."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from forks import finish, launch
from kit import assert_same_run, fragile, wait_until

from distrain.launch import preflight

pytestmark = pytest.mark.processes


@pytest.fixture
def agent():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def under_agent(port, restarts=(0, 0)):
    count = restarts[int(os.environ["RANK"])]
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT=str(count))


def test_workers_start_again_on_the_old_store_whatever_their_agents_have_counted(tmp_path, agent):
    calm, hit = fragile(tmp_path / "a"), fragile(tmp_path / "b", {"at": [2, 5], "fate": "kill"})
    for restarts in ((0, 0), (0, 1)):  # only the agent whose worker has failed counts a restart
        assert -signal.SIGKILL in launch(hit, ranks=2, before=partial(under_agent, agent.port, restarts)).wait()
    assert_same_run(finish(calm, ranks=2), finish(hit, ranks=2, before=partial(under_agent, agent.port, (0, 1))))


def pause_while_starting(port, folder):
    def pause(*arguments):
        Path(folder, "paused").touch()
        time.sleep(600)

    under_agent(port)
    preflight.survey = pause


@pytest.mark.parametrize("ranks", [(1, 0), (0,)])
def test_a_signal_while_workers_start_ends_them_all_without_a_wait(tmp_path, agent, ranks):
    started = launch(fragile(tmp_path), ranks=2, before=partial(pause_while_starting, agent.port, tmp_path))
    try:
        wait_until((tmp_path / "paused").exists)
        for rank in ranks:
            started.processes[rank].terminate()
            started.processes[rank].join(25)
            assert started.processes[rank].exitcode == 143, started.output
        assert started.wait() == [143, 143], started.output
    finally:
        for process in started.processes:
            process.kill()
