"""Workers and hubs are lost at chosen and at random places, and the run ends as an unbroken one under torchrun does."""

import json
import random
import re

import forks
import healkit
import pytest
from healkit import Case, Fault
from kit import cli, seen, succeeded

UPDATE = "StepRunner._update"
IN_STEP_5 = {"at": "StepRunner._backpropagate", "nth": 5}

# Each is a kind of project, its faults, and any overrides.
HEALED = {
    "worker 0 in a step": ("plain", [Fault(0, **IN_STEP_5)]),
    "two at once": ("plain", [Fault(0, **IN_STEP_5, victims=(0, 1))]),
    "after the all-reduce": ("plain", [Fault(0, UPDATE, 5)]),
    "the hub": ("plain", [Fault(1, **IN_STEP_5, victims=("hub",))]),
    "the hub and worker 0": ("plain", [Fault(0, "Validator.measure", 2, victims=(0, "hub"))]),
    "a frozen worker": ("plain", [Fault(1, **IN_STEP_5, fate="freeze")]),
    "a frozen hub": ("plain", [Fault(1, **IN_STEP_5, fate="freeze", victims=("hub",))]),
    "a stuck worker": ("plain", [Fault(2, **IN_STEP_5, fate="stick")], "cluster.hang_timeout=4s"),
    "with a spare": ("plain", [Fault(0, **IN_STEP_5)], "cluster.spares=1"),
    "the donor as it sends": ("plain", [Fault(2, **IN_STEP_5), Fault(0, "World._broadcast", 9, after=0)]),
    "in the last checkpoint": ("plain", [Fault(1, "Saver.save", 4)]),
    "between two turns": ("turns", [Fault(0, "StepRunner._compute_gradients", 8)]),
    "in a validation": ("scoring", [Fault(0, "Validator.measure", 3)]),
    "in a validation's callback": ("scoring", [Fault(0, "Callbacks.call_on_validation", 4)]),
    "in a snapshot": ("rollback", [Fault(0, "Rollback._take_snapshot")]),
    "twice after a snapshot": ("rollback", [Fault(0, UPDATE, 12), Fault(2, UPDATE, 5, after=0)]),
    "in a spike's probe": ("rollback", [Fault(1, "SpikeProbe.diagnose")]),
    "halfway through a rollback": ("rollback", [Fault(0, "_SentPiece.values", 5)]),
    "an aborted all-reduce": ("plain", [Fault(rank, "DdpReducer._read", 5, "garble") for rank in range(3)]),
    "with an early update": ("fused", [Fault(rank, "DdpReducer._on_device", 2, "garble") for rank in range(3)]),
    "going on with fewer": (
        "exact",
        [Fault(0, **IN_STEP_5, closes=True), Fault(0, UPDATE, 2, fate="make room", after=0)],
        "cluster.workers=[1, 3]",
    ),
}
RESTARTED = {
    "all at once": ("plain", [Fault(0, **IN_STEP_5, victims=(0, 1, 2))]),
    "the first step": ("plain", [Fault(1, "StepRunner._backpropagate")]),
    "a sharded run": ("sharded", [Fault(1, **IN_STEP_5)]),
}
OTHERS = {
    "the GIL is held": ("plain", [Fault(1, **IN_STEP_5, fate="hold the GIL")]),
    "no room": ("plain", [Fault(0, **IN_STEP_5, closes=True)], "cluster.wait=1s"),
    "too many failures": ("plain", [Fault(0, **IN_STEP_5)], "cluster.max_failures=0"),
    "a slow worker": ("uneven", []),
    "every snapshot's share": ("rollback", [Fault(0, UPDATE, 12, victims=(0, 2))]),
}
CASES = HEALED | RESTARTED | OTHERS


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    projects = {}

    def of_kind(kind):
        if kind not in projects:
            projects[kind] = healkit.project(tmp_path_factory.mktemp(kind), kind)
            forks.finish(projects[kind], ranks=3)
        return projects[kind]

    return of_kind


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    built = {
        name: Case(healkit.project(tmp_path_factory.mktemp("case"), kind), *faults, overrides=overrides)
        for name, (kind, faults, *overrides) in CASES.items()
    }
    healkit.drive(built.values(), tmp_path_factory.mktemp("driver"))
    return built


@pytest.mark.parametrize("name", HEALED)
def test_the_survivors_go_on_in_place(cases, unbroken, name):
    case, calm = cases[name], unbroken(HEALED[name][0])
    case.assert_equals(calm.open())
    assert not case.restarts and case.run.time_spent["healing"] > 0 and case.run.time_spent["redone"] == 0
    fatal = [each for each in case.faults if each.fate in ("kill", "freeze", "stick")]
    lost = sum(victim != "hub" for each in fatal for victim in each.victims or [each.rank])
    assert case.processes == 3 + lost + ("spare" in name)
    if HEALED[name][0] == "plain":
        repeated = [step for step, rows in seen(case.project).items() if rows != seen(calm)[step]]
        assert len(repeated) <= 1


@pytest.mark.parametrize("name", RESTARTED)
def test_with_no_whole_state_to_keep_the_run_goes_back_but_survivors_stay_up(cases, unbroken, name):
    case = cases[name]
    case.assert_equals(unbroken(RESTARTED[name][0]).open())
    assert len(case.restarts) == 1 and case.processes == 3 + max(len(case.faults[0].victims), 1)


def test_a_slow_worker_is_named_as_the_run_goes_and_afterwards(cases):
    case = cases["a slow worker"]
    shown = json.loads(succeeded(cli("show", case.project.dir, "--json")).stdout)
    assert shown["slow_worker"]["rank"] == 1 and shown["seconds"]["training"] > 0 == shown["seconds"]["healing"]
    assert re.search(r"worker 1 on \S+ takes [\d.]+ times as long", case.project.log)


def test_an_elastic_run_shrinks_and_grows_in_place(cases):
    assert [each["workers"] for each in cases["going on with fewer"].run.attempts] == [3, 2, 3]


def test_frozen_and_stuck_are_told_apart_and_a_stuck_workers_stack_is_shown(cases):
    assert re.search(r"worker 1 \(.*\) is frozen", cases["a frozen worker"].project.log)
    said = cases["a stuck worker"].project.log
    assert re.search(r"worker 2 \(.*\) is stuck here.*step.py\", line \d+ in _backpropagate", said, re.DOTALL), said


def test_a_long_call_that_holds_the_gil_raises_no_alarm(cases):
    case = cases["the GIL is held"]
    assert (len(case.run.attempts), case.processes, case.run.time_spent["healing"]) == (1, 3, 0)


@pytest.mark.parametrize("name", ["no room", "too many failures"])
def test_survivors_that_cannot_heal_save_first(cases, unbroken, name):
    case = cases[name]
    assert case.error and "the others are saving" in case.project.log, case.project.log
    assert case.project.open().latest.step == 4
    forks.finish(case.project, ranks=3)
    healkit.assert_same(case.project.open(), unbroken("plain").open())


def test_a_checkpoint_stands_in_for_a_snapshot_that_is_lost(cases):
    run = cases["every snapshot's share"].run
    assert (run.status, run.rollbacks) == ("finished", 1) and not cases["every snapshot's share"].restarts


@pytest.mark.parametrize("kind", ["plain", "turns", "scoring"])
def test_a_loss_at_any_call_changes_nothing(tmp_path, unbroken, kind):
    calm, generator = Case(healkit.project(tmp_path / "calm", kind)), random.Random(kind)
    healkit.drive([calm], tmp_path / "first")
    hit = []
    for number, others in enumerate([(), (), ("hub",), (2,)]):
        rank = generator.randrange(2)
        fault = Fault(rank, nth=generator.choice(calm.calls(rank)[:-1000]), victims=(rank, *others))
        hit.append(Case(healkit.project(tmp_path / str(number), kind), fault))
    healkit.drive(hit, tmp_path / "second")
    for case in (calm, *hit):
        case.assert_equals(unbroken(kind).open())
