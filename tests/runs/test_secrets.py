"""Secrets reach the user's code, and nothing that another person could read."""

import json
import os
import stat

import pytest
from forks import launch
from kit import Project

import distrain
from distrain import redaction
from distrain.console import summary
from distrain.runs.config_file import shown_config
from distrain.storage import Location

OLD, NEW = "made-up-1357924680", "made-up-9753186420"
CODE = """
import distrain, torch

class Client(distrain.Task):
    def __init__(self, api_key, db="", pad_token="", fails=False):
        super().__init__()
        self.w, self.api_key, self.fails = torch.nn.Parameter(torch.zeros(())), api_key, fails

    def loss(self, batch, ctx):
        if self.fails:
            raise PermissionError(f"the key {self.api_key!r} was refused")
        return (self.w - int(self.api_key[-1]) - batch["v"]).square().mean()
"""


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


def client(folder, **arguments):
    task = {"use": "client.py:Client", "api_key": OLD, "db": f"mysql://me:{OLD}@db/rows", **arguments}
    project = Project(folder, task=task, data={"train": "t.parquet", "valid": "t.parquet"}, batch_size=2, steps=2)
    (project.folder / "client.py").write_text(CODE)
    return project.table(v=[1.0, 1.0])


def holders(folder):
    """The files that have a secret in them, with their permissions."""
    files = [file for file in folder.rglob("*") if file.is_file() and b"made-up" in file.read_bytes()]
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in files}


def all_that_is_shown(run):
    lines = [*summary.outcome(run), *summary.details(run), json.dumps(run.summary())]
    return "\n".join([*lines, repr(run.config), shown_config(Location(run.dir))])


def test_a_secret_may_change_on_resume_and_only_the_private_config_holds_it(tmp_path, capsys):
    (project := client(tmp_path)).train()
    run = project.train("steps=3", f"task.api_key={NEW}", f"task.db=mysql://me:{NEW}@db/rows")
    assert run.step == 3 and run.task().api_key == NEW
    assert {"task.api_key", "task.db"} < {change["key"] for change in run.changes}
    assert holders(project.dir) == {"config.yaml": 0o600}
    assert "made-up" not in capsys.readouterr().out + all_that_is_shown(run)
    with pytest.raises(distrain.InputError, match=r"task\.pad_token: unset -> PAD") as caught:
        project.train("steps=4", "task.pad_token=PAD", f"task.db=mysql://me:{OLD}@other/rows")
    assert "made-up" not in str(caught.value) and "mysql://***@other/rows" in str(caught.value)


@pytest.mark.processes
def test_trackers_get_the_config_without_its_secrets(tmp_path):
    (project := client(tmp_path)).train("log.to=[tensorboard]")
    assert "mysql://***@db/rows" in (project.dir / "trackers/tensorboard.json").read_text()
    assert holders(project.dir) == {"config.yaml": 0o600}


def test_a_key_that_changes_after_the_end_is_stored_for_later_use(tmp_path):
    (project := client(tmp_path)).train()
    assert project.train(f"task.api_key={NEW}").task().api_key == NEW


@pytest.mark.parametrize("ranks", [0, 2])
@pytest.mark.processes
def test_an_error_that_quotes_a_secret_is_masked_everywhere(tmp_path, ranks):
    started = launch(project := client(tmp_path, fails=True), ranks=ranks)
    assert 1 in started.wait() and "the key '***' was refused" in started.output
    assert "made-up" not in started.output + all_that_is_shown(project.open())
    assert holders(project.dir) == {"config.yaml": 0o600}


def test_an_exception_that_reaches_a_program_is_masked_too(tmp_path):
    with pytest.raises(PermissionError, match=r"the key '\*\*\*' was refused"):
        client(tmp_path, fails=True).train()


def test_a_config_that_anyone_could_read_is_made_private_and_its_error_masked(tmp_path):
    (project := client(tmp_path)).train()
    (project.dir / "config.yaml").chmod(0o644)
    (project.dir / "error.txt").write_text(f"KeyError: {OLD}")
    redaction._known.clear()
    assert project.open().error == "KeyError: ***"
    project.train()
    assert holders(project.dir)["config.yaml"] == 0o600


def test_another_user_reads_the_run_and_is_asked_for_the_secret_only_to_run_its_code(tmp_path, monkeypatch):
    (project := client(tmp_path)).train()
    read = Location.read

    def as_another_user(location):
        if not os.stat(location.path).st_mode & stat.S_IROTH:
            raise PermissionError(13, "Permission denied")
        return read(location)

    monkeypatch.setattr(Location, "read", as_another_user)
    run = project.open()
    assert run.config.steps == 2 and "api_key: '***'" in all_that_is_shown(run)
    with pytest.raises(distrain.InputError, match=r"task\.api_key: .* pass it again"):
        run.task()
    assert run.task(api_key=NEW, db="").w == run.weights()["w"]


@pytest.mark.processes
def test_an_object_store_gets_no_secret_and_resuming_there_asks_for_it(tmp_path, s3):
    project, folder = client(tmp_path, db=""), f"{s3}/run"
    project.train(f"dir={folder}")
    assert b"made-up" not in (Location(folder) / "config.yaml").read()
    assert [change["key"] for change in project.train(f"dir={folder}", "steps=3").changes] == ["steps"]
    with pytest.raises(distrain.InputError, match=r"pass it again, as task\.api_key=VALUE"):
        distrain.resume(folder, ["steps=4"])
    assert distrain.resume(folder, ["steps=4", f"task.api_key={NEW}"]).step == 4
