import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import vectors

from distrain import InputError
from distrain.config.schedules import read_accumulate
from distrain.config.schema import Place
from distrain.schedule.plan import Plan, deal

VECTORS = vectors("accumulation")
plans = st.builds(
    Plan,
    rows=st.integers(8, 60),
    batch_size=st.integers(1, 8),
    accumulate=st.dictionaries(st.integers(0, 6), st.integers(1, 5)),
    drop_last=st.booleans(),
    epochs=st.integers(1, 7),
    steps=st.none() | st.integers(1, 90),
)


def schedule(pairs):
    return read_accumulate(dict(pairs), Place("accumulate"))


def test_factors_are_lightnings():
    for case in VECTORS["factors"]:
        plan = Plan(10, 1, schedule(case["schedule"]), epochs=12)
        assert [plan.factor(epoch) for epoch in range(12)] == case["factor_by_epoch"]


def test_steps_fall_after_the_same_batches_as_lightnings():
    for case in VECTORS["runs"]:
        plan = Plan(3 * case["batches_per_epoch"], 3, schedule(case["schedule"]), epochs=case["epochs"])
        steps = list(plan.steps_from(0))
        found = [[step.stop // 3 - 1 for step in steps if step.epoch == epoch] for epoch in range(case["epochs"])]
        assert (found, plan.length) == (case["steps_by_epoch"], case["optimizer_steps"])


@pytest.mark.parametrize("pairs", [*(case["schedule"] for case in VECTORS["invalid"]), [[0, True]], [[True, 2]]])
def test_an_invalid_schedule_is_refused(pairs):
    with pytest.raises(InputError, match=r"^accumulate: "):
        schedule(pairs)


@given(plans)
def test_steps_cover_each_epoch_once_and_never_span_two(plan):
    steps = list(plan.steps_from(0))
    places = [(step.epoch, place) for step in steps for place in range(step.start, step.stop)]
    rows = plan.rows // plan.batch_size * plan.batch_size if plan.drop_last else plan.rows
    everything = [(epoch, place) for epoch in range(plan.epochs) for place in range(rows)]
    assert places == (everything[: len(places)] if len(steps) == plan.steps else everything)
    assert [step.index for step in steps] == list(range(plan.length))


@given(plans, st.data())
def test_any_step_can_be_found_without_walking_to_it(plan, data):
    steps, index = list(plan.steps_from(0)), data.draw(st.integers(0, plan.length - 1))
    assert plan.step(index) == steps[index]
    assert list(plan.steps_from(index)) == steps[index:]


@given(plans, st.integers(1, 9), st.integers(1, 5))
def test_micro_batches_are_the_same_whoever_takes_them(plan, size, workers):
    step = plan.step(plan.length - 1)
    shares = [deal(step, size, rank, workers) for rank in range(workers)]
    alone = deal(step, size, 0, 1)
    assert sorted(piece for share in shares for piece in share) == alone
    assert [place for piece in alone for place in range(piece.start, piece.stop)] == list(range(step.start, step.stop))
    assert all(piece.part % workers == rank and piece.rows <= size for rank in range(workers) for piece in shares[rank])
