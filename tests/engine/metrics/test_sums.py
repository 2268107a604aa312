"""`distrain.Sum`: added up over rows and workers, with a total and a rate."""

import math

import pytest
from forks import finish
from habitkit import LENGTHS, Base, batch_at, project
from hypothesis import given
from hypothesis import strategies as st
from kit import assert_same_run, series

import distrain
from distrain.console import summary
from distrain.metrics.totals import Totals
from distrain.report import write_report
from distrain.trackers.client import LoggedValues

TOKENS = [1000 * int(batch_at(step)["n"].sum()) for step in range(7)]
SETTINGS = {"steps": 7, "log": {"every": 2}, "derived": {"each": "errors / tokens"}}


class Counting(Base):
    def loss(self, batch, ctx):
        errors = self.errors(batch)
        if self.how == "fails once" and ctx.step == 3 and FAILURES:
            raise FAILURES.pop()
        tokens = 0 if self.how == "mixed" and ctx.step else distrain.Sum(1000 * batch["n"])
        loss = distrain.Sum(errors) if self.how == "as loss" else errors.mean()
        return {"loss": loss, "tokens": tokens, "errors": distrain.Sum(errors.sum())}


FAILURES = []


def windows(run):
    return [line for line in run.records if line["phase"] == "train" and not line.get("summary")]


def assert_counted(run):
    assert series(run, "tokens") == [(min(start + 2, 7), sum(TOKENS[start : start + 2])) for start in (0, 2, 4, 6)]
    for line in run.records:
        if line["phase"] == "train":
            assert line["totals"]["tokens"] == sum(TOKENS[: line["step"]])
            assert line["time"]["tokens_per_second"] == line["metrics"]["tokens"] / line["time"]["seconds"]
        if line["phase"] == "valid" or line.get("summary"):
            assert line["metrics"]["tokens"] == 1000 * LENGTHS.sum()
    last = run.records[-1]["metrics"]
    assert last["each"] == pytest.approx(last["loss"] * len(LENGTHS) / last["tokens"])


def test_a_sum_is_the_same_after_a_failure_within_a_window_and_is_shown_everywhere(tmp_path, capsys):
    whole, broken = (project(tmp_path / name, Counting, "fails once", **SETTINGS) for name in "ab")
    assert_counted(run := whole.train())
    total = f"{sum(TOKENS):,}"
    assert f"{total} tokens at " in capsys.readouterr().out
    assert any(line.startswith(f"  total   {total} tokens, ") for line in summary.details(run))
    assert run.history["totals/tokens"].drop_null()[-1].as_py() == sum(TOKENS)
    tracked = LoggedValues(windows(run)[-1], 0).flat
    assert tracked["totals/tokens"] == sum(TOKENS) and tracked["time/tokens_per_second"] > 0
    write_report(run)
    page = (whole.dir / "report.html").read_text()
    assert f"<span>tokens</span><strong>{total}</strong>" in page and "tokens_per_second, last" in page

    FAILURES.append(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        broken.train()
    assert_same_run(broken.train(), run)


@pytest.mark.processes
def test_a_sum_is_the_same_on_workers_with_uneven_shares(tmp_path):
    assert_counted(finish(project(tmp_path, Counting, micro_batch_size=3, **SETTINGS), ranks=2))


@pytest.mark.parametrize(
    ("how", "message"),
    [("as loss", "a Sum is only for metrics"), ("mixed", "once as a distrain.Sum and once as a mean")],
)
def test_a_sum_in_the_wrong_place_is_refused(tmp_path, how, message):
    with pytest.raises(distrain.InputError, match=message):
        project(tmp_path, Counting, how).train()


@given(st.lists(st.lists(st.integers(-(2**45), 2**45), max_size=5), min_size=1, max_size=5))
def test_sums_are_exact_however_they_are_grouped_and_stored(shares):
    merged = Totals()
    for share in shares:
        own = Totals()
        own.add("n", [*share, math.nan], [1] * (len(share) + 1), is_sum=True)
        own.add("mean", [3], [2])
        merged.merge(own)
        merged = Totals.from_state_dict(merged.state_dict())
    assert merged.means() == {"n": sum(map(sum, shares)), "mean": 1.5}
    assert list(merged.only_sums().means()) == ["n"]
