"""Several workers decide alike. One launch of two workers trains every case."""

import math
import subprocess

import pytest
from kit import output, succeeded, torchrun
from spikekit import ADAM, alarms, assert_equal, gauge, held_updates, regression, rollbacks, until_crash, use, witnessed

SCRIPT = """
import gc, sys
import distrain
from distrain.engine.rollback.snapshots import Snapshots

class Holding(distrain.Callback):
    def on_end(self, state):
        trees = sum(len(each.steps) for each in gc.get_objects() if type(each) is Snapshots)
        open(f"{state.dir}.holds.{state.rank}", "w").write(str(trees))

distrain.train(sys.argv[1], {"callbacks": [{"use": Holding}]})
for config in sys.argv[2:]:
    try:
        distrain.train(config)
    except distrain.SpikeError:
        pass
"""
OFTEN = {"snapshot_every": 20}
HURT = [use("Hurt", at=[65]), use("Witness", at=[60, 67, 80])]


def wrecked(folder):
    return regression(folder, 16 * 80, callbacks=HURT, spike=OFTEN, micro_batch_size=8)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    top, two = tmp_path_factory.mktemp("workers"), {"batch_size": 2, "optimizer": ADAM}
    projects = {
        "memory": gauge(top / "memory", 160, spike=OFTEN, **two),
        "nan": gauge(top / "nan", 12, v={6: math.nan}, witness=[6], **two),
        "wrecked": wrecked(top / "wrecked"),
        "idle": gauge(top / "idle", 80, hurt=[65], witness=[80], spike=OFTEN),
        "stand-in": gauge(top / "stand-in", 160, hurt=[55], witness=[80], crash=[53], checkpoint={"every": 10}, **two),
        "last update": gauge(top / "last update", 140, hurt=[70], spike=OFTEN, **two),
        "hopeless": gauge(top / "hopeless", 400, hurt=[45, 65, 85], **two),
    }
    for rule in ("quantile", "running_mean"):
        spike = {"rule": rule, "action": "skip"}
        projects[rule] = gauge(top / rule, 84, v={82: 1000}, witness=[40, 41, 42], spike=spike, **two)
    until_crash(projects["stand-in"])
    (top / "script.py").write_text(SCRIPT)
    command = [*torchrun(2), top / "script.py", *(project.config for project in projects.values())]
    return projects | {"said": output(succeeded(subprocess.run(command, capture_output=True, text=True)))}


@pytest.mark.processes
def test_a_nan_on_one_worker_is_skipped_by_both(launched):
    project = launched["nan"]
    run, seen = project.open(), witnessed(project, 6)
    assert (run.status, run.updates, run.skipped, alarms(run)[0]["worker"]) == ("finished", 5, 1, 1)
    assert_equal(witnessed(project, 6, rank=1), seen)
    assert seen["weights"]["w"] == pytest.approx(-5 * ADAM["lr"])
    assert launched["said"].count("step 3: loss is not finite (worst loss on worker 1; rows 4, 5): skipped") == 1


@pytest.mark.parametrize("rule", ["quantile", "running_mean"])
@pytest.mark.processes
def test_a_spike_on_the_second_worker_leaves_adam_untouched_on_both(launched, rule):
    project = launched[rule]
    for rank in (0, 1):
        assert_equal(witnessed(project, 41, rank), witnessed(project, 40, rank))
        assert witnessed(project, 42, rank)["moments"][0]["step"] == 41
    assert [(event["step"], event["worker"]) for event in alarms(project.open())] == [(41, 1)]


@pytest.mark.processes
def test_both_workers_roll_back_to_the_same_state_as_one_worker_does(launched, tmp_path):
    project, alone = launched["wrecked"], wrecked(tmp_path).train()
    assert rollbacks(project.open()) == rollbacks(alone) == [(67, 60)]
    assert_equal(witnessed(project, 67, rank=1), witnessed(project, 60))
    assert_equal(witnessed(project, 80, rank=1), witnessed(project, 80))
    for name, weight in project.open().weights().items():
        assert weight.flatten().tolist() == pytest.approx(alone.weights()[name].flatten().tolist(), abs=1e-4)


@pytest.mark.processes
def test_a_worker_with_no_rows_takes_part_in_the_probe_and_the_rollback(launched):
    project = launched["idle"]
    assert rollbacks(project.open()) == [(67, 60)]
    assert held_updates(project.open()) == -witnessed(project, 80, rank=1)["weights"]["w"] == 60 + 13


@pytest.mark.processes
def test_a_checkpoint_of_one_worker_stands_in_for_the_snapshots_of_two(launched):
    project = launched["stand-in"]
    assert rollbacks(project.open()) == [(57, 50)]
    assert [witnessed(project, 80, rank)["moments"][0]["step"] for rank in (0, 1)] == [50 + 23] * 2


@pytest.mark.processes
def test_all_workers_take_back_damage_from_the_last_update(launched):
    run = launched["last update"].open()
    assert (run.status, rollbacks(run), run.weights()["harm"]) == ("finished", [(70, 60)], 0)


@pytest.mark.processes
def test_all_workers_stop_when_the_budget_is_spent(launched):
    run = launched["hopeless"].open()
    assert (run.status, run.reason, run.step) == ("failed", "diverged", 86)


@pytest.mark.processes
def test_every_worker_holds_a_part_of_the_two_snapshots(launched):
    assert [(launched["memory"].folder / f"out.holds.{rank}").read_text() for rank in (0, 1)] == ["2", "2"]
