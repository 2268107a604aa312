"""Metrics that a callback's `on_validation` returns."""

import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from forks import finish, launch
from habitkit import ROWS, Base, X, Y, plain_loop, project
from kit import SGD, assert_same_run, series

import distrain
from distrain.engine.metrics import returned
from distrain.engine.metrics.returned import Returned

PLATEAU = {"patience": 0, "threshold": 0.3}


def use(kind, **arguments):
    return {"use": f"{__name__}:{kind.__name__}", **arguments}


class Returning(distrain.Callback):
    """`what` is Python, in which `state` and `metrics` are known."""

    def __init__(self, what: str):
        self.what = what

    def on_validation(self, state, metrics):
        return eval(self.what)


class Keeping(Base):
    """Validation leaves its number of rows in a buffer, for a callback to read."""

    def build(self):
        self.register_buffer("validated", torch.zeros(()))

    def loss(self, batch, ctx):
        self.validated += 0 if self.training else len(batch["y"])
        return super().loss(batch, ctx)


class Misses(distrain.Callback):
    """Each worker counts in its share. A file in the project's folder makes one of them raise, or be killed."""

    def __init__(self, limit: float = 0.5):
        self.limit, self.calls = limit, torch.zeros(())

    def on_validation(self, state, metrics):
        self.calls += 1
        misses = rows = noise = 0
        for batch in state.valid_batches():
            misses, rows = misses + (state.task.errors(batch) > self.limit).sum(), rows + len(batch["y"])
            noise += torch.randint(1000, ()).item()
        if state.step == 4 and (kill := Path(state.dir).parent / f"kill-{state.rank}").exists():
            kill.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if state.step == 3 and (Path(state.dir).parent / f"raise-{state.rank}").exists():
            raise KeyError("walrus")
        counted = {"missed": distrain.Mean(misses, rows), "noise": distrain.Sum(noise), "calls": self.calls}
        return counted | {"rows": distrain.Sum(state.task.validated)}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Worst(distrain.Callback):
    """Worker 0 alone goes through all the rows."""

    def on_validation(self, state, metrics):
        state.write(f"{state.step}.txt", "")
        if state.rank == 0:
            return {"worst": max(state.task.errors(batch).max() for batch in state.valid_batches(whole=True))}
        return None


class Bystander(distrain.Callback):
    def on_validation(self, state, metrics):
        assert state.optimizers["optimizer"] and metrics["loss"] > 0


def counting(folder, **config):
    settings = {
        "callbacks": [use(Bystander), use(Worst), use(Misses)],
        "derived": {"hit": "1 - missed"},
        "validate": {"metric": "hit", "mode": "max", "every": 2},
        "lr_scheduler": {"use": "torch.optim.lr_scheduler:ReduceLROnPlateau", "every": "validation"} | PLATEAU,
        "micro_batch_size": 4,
    }
    return project(folder, Keeping, **settings | config)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("alone")).train()


def validations(run):
    return [line["metrics"] for line in run.records if line["phase"] == "valid"]


def test_they_are_logged_derived_from_and_steer_the_rate_as_in_a_plain_loop(alone):
    task, steps, expected = Base(), iter(range(1, 7)), []
    optimizer = torch.optim.SGD(task.parameters(), lr=SGD["lr"], momentum=SGD["momentum"])
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", **PLATEAU)

    def validate():
        if (step := next(steps)) in (2, 3, 4, 6):
            errors = task.errors({"x": X, "y": Y})
            expected.append((step, (errors <= 0.5).sum().item() / ROWS, errors.max().item()))
            plateau.step(expected[-1][1])

    plain_loop(task, optimizer, after=validate)
    assert optimizer.param_groups[0]["lr"] < SGD["lr"] / 50
    found = [
        (step, hit, worst)
        for (step, hit), (_, worst) in zip(*(series(alone, name, "valid") for name in ("hit", "worst")), strict=True)
    ]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert alone.best.step == max(expected, key=lambda each: each[1])[0]
    assert alone.records[-1]["counts"]["missed"] == validations(alone)[-1]["rows"] == ROWS


def test_one_ranks_checkpoints_and_ends_the_run_and_later_callbacks_see_it(tmp_path):
    callbacks = [
        use(Returning, what="{**metrics, 'wer': [0, 5, 2, 3, 4, 1][state.step], 'other/wer': 7, 'later': None}"),
        use(Returning, what="{'twice': 2 * metrics['own/wer'] + metrics['other/wer']}"),
    ]
    data = {"train": "t.parquet", "valid": {"own": "t.parquet", "other": "t.parquet"}}
    rule = {"metric": "wer", "every": 1, "patience": 1}
    run = project(tmp_path, Base, data=data, callbacks=callbacks, validate=rule).train()
    assert (run.status, run.step, run.best.step, run.best.value) == ("stopped_early", 4, 2, 2)
    own, other = validations(run)[-2:]
    assert (own, other) == ({"loss": own["loss"], "wer": 4, "twice": 15}, {"loss": own["loss"], "wer": 7})


def test_a_callback_sees_the_rate_that_the_tasks_own_metric_has_set(tmp_path):
    plateau = {
        "use": "torch.optim.lr_scheduler:ReduceLROnPlateau",
        "patience": 0,
        "threshold": 1,
        "every": "validation",
    }
    rate = use(Returning, what="{'rate': state.optimizers['optimizer'].param_groups[0]['lr']}")
    run = project(tmp_path, Base, callbacks=[rate], lr_scheduler=plateau).train()
    assert [each["rate"] for each in validations(run)] == pytest.approx([SGD["lr"] / 10, SGD["lr"] / 100])


def test_eval_calls_the_callbacks_that_gave_metrics_on_the_data_that_it_is_given(alone, tmp_path):
    last, outputs = validations(alone)[-1], os.listdir(f"{alone.dir}/outputs")
    assert distrain.evaluate(alone.dir, which="latest") == last | {"calls": 5}
    errors = alone.task().errors({"x": X[:5], "y": Y[:5]})
    table = counting(tmp_path).table("five.parquet", x=X[:5].tolist(), y=Y[:5].tolist()).folder / "five.parquet"
    found = distrain.evaluate(alone.dir, ["callbacks.2.limit=0.1"], data=table)
    assert (found["missed"], found["worst"]) == pytest.approx(((errors > 0.1).sum().item() / 5, errors.max().item()))
    assert distrain.evaluate(alone.dir, ["callbacks=[]"], which="latest") == {"loss": last["loss"]}
    new = [use(Returning, what="{'step': state.step}")]
    assert distrain.evaluate(alone.dir, {"callbacks": new}, which="latest") == {"loss": last["loss"], "step": 6}
    assert os.listdir(f"{alone.dir}/outputs") == outputs


def test_an_error_in_the_callback_changes_nothing_once_it_is_mended(alone, tmp_path):
    hit = counting(tmp_path)
    (marker := tmp_path / "raise-0").touch()
    for _ in range(2):
        with pytest.raises(KeyError, match="walrus"):
            hit.train()
    assert hit.open().latest.step == 3
    marker.unlink()
    (hit.dir / "outputs/3.txt").unlink()
    assert_same_run(alone, hit.train())
    assert not (hit.dir / "outputs/3.txt").exists()  # the callback before it was not called again


def test_a_run_whose_metric_was_not_returned_goes_on_once_it_is(tmp_path, monkeypatch):
    callbacks = [use(Misses), use(Returning, what="{os.environ['NAME']: metrics['missed']}")]
    calm, hit = (project(tmp_path / name, Keeping, callbacks=callbacks, validate={"metric": "wer"}) for name in "ab")
    monkeypatch.setenv("NAME", "WER")
    with pytest.raises(distrain.InputError, match=r"(?s)reports no wer in validation.*at every validation"):
        hit.train()
    monkeypatch.setenv("NAME", "wer")
    assert validations(calm.train()) == validations(hit.train())


@pytest.mark.processes
def test_three_sharded_workers_give_the_same_through_an_error_on_one_and_a_kill(alone, tmp_path):
    calm, hit = (counting(tmp_path / name, shard=["inner", "outer"]) for name in ("calm", "hit"))
    calm = finish(calm, ranks=3)
    assert validations(calm) == [pytest.approx(each, rel=1e-5) for each in validations(alone)]
    (marker := hit.folder / "raise-2").touch()
    assert launch(hit, ranks=3).wait() == [1, 1, 1] and "walrus" in hit.open().error
    marker.unlink()
    (hit.folder / "kill-1").touch()
    assert -signal.SIGKILL in launch(hit, ranks=3).wait()
    assert_same_run(calm, finish(hit, ranks=3))


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("0.2", "returned a float; return None, or metrics"),
        ("{'loss': 1.0}", "returned loss, and the validation has a metric of that name"),
        ("{'twice': 1.0}", "returned twice, and the validation has a metric of that name"),
        ("{'wer': torch.ones(2)}", r"Returning.on_validation returned a Tensor of shape \[2\] for 'wer'"),
        ("{'text': 'hello'}", "returned a str for 'text'.*state.write"),
        ("{3: 1.0}", "a name must be text"),
        ("next(state.valid_batches('test'))", "no validation set called test"),
    ],
)
def test_what_is_no_new_metric_is_refused_and_costs_no_training(tmp_path, what, message):
    job = project(tmp_path, Base, callbacks=[use(Returning, what=what)], derived={"twice": "2 * wer"})
    with pytest.raises(distrain.InputError, match=message):
        job.train()
    assert job.open().latest.step == 3


def of_workers(*results, readers=()):
    parts = [Returned(shares_read={None} if rank in readers else set()) for rank in range(len(results))]
    for part, result in zip(parts, results, strict=True):
        part.take(result, {}, "Decode.on_validation")
    return returned.merged(parts, "Decode.on_validation").means()


def test_means_are_added_up_and_a_plain_value_comes_from_any_workers_that_agree():
    assert of_workers({"a": distrain.Mean(1, 2)}, {"a": distrain.Mean(math.nan, 0)}, {"a": distrain.Mean(2, 10)}) == {
        "a": 0.25
    }
    assert of_workers(None, {"a": np.float32(3), "b": 1}, {"a": 3.00001}) == {"a": 3, "b": 1}
    assert math.isnan(of_workers({"a": math.nan}, {"a": math.nan})["a"])
    with pytest.raises(distrain.InputError, match=r"a as 0.2 on worker 0, and as 0 on worker 2.*distrain.Mean"):
        of_workers({"a": 0.2}, None, {"a": 0.0})
    with pytest.raises(distrain.InputError, match="plain number on some workers"):
        of_workers({"a": 0.2}, {"a": distrain.Mean(1, 5)})
    with pytest.raises(distrain.InputError, match=r"on only some workers.*whole=True"):
        of_workers({"a": 0.2}, None, readers=[0])
