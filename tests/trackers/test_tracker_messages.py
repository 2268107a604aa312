"""Refusals and warnings about trackers. None of these starts a client."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
from outputkit import levels

import distrain
from distrain.trackers import feeder


def level(folder, to):
    return levels(folder, [1.0], log={"to": to})


@pytest.mark.parametrize("secret", ["me:hunter2", "me:a@b:c/d", "token"])
def test_a_warning_does_not_repeat_the_password_in_a_trackers_address(secret):
    error = OSError(f"request to http://{secret}@127.0.0.1:5000/api\nfailed; see http://127.0.0.1:5000/a")
    shown = "OSError: request to http://***@127.0.0.1:5000/api failed; see http://127.0.0.1:5000/a"
    assert feeder.describe(error) == shown


@pytest.mark.parametrize(("name", "package"), [("tensorboard",) * 2, ("wandb",) * 2, ("mlflow", "mlflow-skinny")])
def test_a_missing_client_is_refused_with_the_install_command(tmp_path, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, name, None)
    project = level(tmp_path, [name])
    with pytest.raises(distrain.InputError, match=rf'log.to: {name} .*`pip install {package}.*"\.\[{name}\]"'):
        project.train()
    assert not project.dir.exists()


def test_a_folder_of_logs_does_not_pass_for_the_client(tmp_path, monkeypatch):
    folder = ModuleType("wandb")
    folder.__spec__ = ModuleSpec("wandb", None, is_package=True)
    monkeypatch.setitem(sys.modules, "wandb", folder)
    with pytest.raises(distrain.InputError, match="pip install wandb"):
        level(tmp_path, ["wandb"]).train()


@pytest.mark.parametrize(
    ("override", "message"),
    [("log.to=[tensorbord]", "did you mean tensorboard"), ("log.project=a/b", "log.project: W&B refuses /")],
)
def test_bad_tracker_settings_are_refused(tmp_path, override, message):
    with pytest.raises(distrain.InputError, match=message):
        level(tmp_path, ["wandb"]).train(override)
