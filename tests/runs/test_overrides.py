"""An override works, or is refused."""

import pytest
import torch
from kit import Project
from safetensors.torch import save_file

import distrain
from distrain.launch import in_process


class Distance(distrain.Task):
    def __init__(self, target=1.0):
        super().__init__()
        self.w, self.target = torch.nn.Parameter(torch.zeros(())), target

    def loss(self, batch, ctx):
        rows = torch.tensor(float(len(batch["v"])))
        return {"loss": (self.w - self.target * batch["v"]).square().mean(), "rows": rows}


def distance(folder, **config):
    data = {"train": "t.parquet", "valid": "t.parquet"}
    settings = {"task": "test_overrides:Distance", "data": data, "batch_size": 4, "steps": 2}
    return Project(folder, **settings | config).table(v=[1.0] * 4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    (project := distance(tmp_path_factory.mktemp("trained"))).train()
    return project


def test_eval_follows_the_overrides_that_bear_on_it(trained, tmp_path):
    save_file({"w": torch.tensor(3.0)}, other := tmp_path / "other.safetensors")
    assert distrain.evaluate(trained.dir, {"init_from": other}) == {"loss": 4, "rows": 4}
    overrides = {"init_from": other, "task.target": 0, "batch_size": 2, "derived.twice": "2 * loss"}
    assert distrain.evaluate(trained.dir, overrides | {"steps": 2}) == {"loss": 9, "rows": 2, "twice": 18}
    with pytest.raises(distrain.InputError, match=r"init_from: .* --which"):
        distrain.evaluate(trained.dir, {"init_from": other}, which="latest")


def test_eval_refuses_to_choose_between_two_tables(trained):
    with pytest.raises(distrain.InputError, match=r"data\.valid: .* --data"):
        distrain.evaluate(trained.dir, {"data.valid": trained.folder / "t.parquet"}, data="other.parquet")


IGNORED = "dir=other ema=0.9 steps=9 optimizer.lr=1 clip=1 freeze=[w] log.to=[wandb]"
IGNORED += " profile=[1,2] spike.action=warn checkpoint.keep=1 validate.every=1 data.train=x.parquet accumulate=2"
IGNORED += " data.drop_last=true micro_batch_size=auto cluster.accelerator=A100"


@pytest.mark.parametrize("override", IGNORED.split())
def test_eval_refuses_the_others_by_name(trained, override):
    with pytest.raises(distrain.InputError, match=f"^{override.partition('=')[0]}: "):
        distrain.evaluate(trained.dir, [override])


@pytest.mark.parametrize("override", ["tune.trials=3", "cluster.accelerator=A100", "profile=[1,2]", "init_from=w"])
def test_train_and_resume_refuse_what_they_would_ignore(trained, override):
    for call, target in ((distrain.train, trained.config), (distrain.resume, trained.dir)):
        with pytest.raises(distrain.InputError, match=f"{override.partition('=')[0]}: "):
            call(target, [override, "steps=3"])


def test_a_finished_run_names_the_limit_that_holds_it_and_the_changes_without_effect(trained, capsys):
    trained.train("epochs=50")
    assert "raise steps, the first limit met\nso these changes have no effect: epochs" in capsys.readouterr().out


@pytest.mark.parametrize(("given", "size"), [(None, 2), (3, 3)])
def test_a_run_that_starts_over_knows_whether_its_micro_batch_size_was_given(tmp_path, monkeypatch, given, size):
    attempts = []

    def fail(attempt, *_):
        attempts.append(attempt)
        raise KeyError

    monkeypatch.setattr(in_process, "prepare_job", fail)
    with pytest.raises(KeyError):
        (project := distance(tmp_path, micro_batch_size=given)).train()
    for _ in range(2):
        with pytest.raises(KeyError):
            distrain.resume(project.dir, ["batch_size=2"])
        assert (attempts[-1].micro_batch_size, attempts[-1].micro_batch_size_is_set) == (size, bool(given))
