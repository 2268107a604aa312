"""The examples, run small; and the package as it is installed elsewhere."""

import math
import os
import subprocess
import sys

import pytest
import torch
from forks import launch
from kit import ROOT, Project, series, succeeded
from PIL import Image

import distrain


def example(name, folder, *overrides, ranks=2):
    project = Project(folder)
    words = ["train", f"{ROOT}/examples/{name}.yaml", f"dir={project.dir}", "cluster.workers=0"]
    started = launch(project, ranks=ranks, words=[*words, *overrides])
    assert set(started.wait()) == {0}, started.output
    return project.open()


@pytest.mark.parametrize("name", ["digits", "diffusion", "gan"])
def test_the_small_examples_keep_the_promises(name):
    findings = distrain.check(ROOT / f"examples/{name}.yaml")
    assert all(finding.kept and finding.tried for finding in findings), findings


@pytest.mark.processes
def test_diffusion_learns_and_saves_samples_at_each_validation(tmp_path):
    run = example("diffusion", tmp_path, "epochs=6", "optimizer.lr=3e-3")
    losses = [loss for _, loss in series(run, phase="valid")]
    assert losses[-1] < losses[0] * 0.8 and len(os.listdir(f"{run.dir}/outputs")) == len(losses) == 6
    assert Image.open(f"{run.dir}/outputs/samples-00072.png").size == (500, 300)


@pytest.mark.processes
def test_pretraining_learns_and_keeps_packed_documents_apart(tmp_path):
    small = ["steps=40", "batch_size=8", "task.width=32", "data.valid=0.002", "validate.every=20"]
    run = example("pretrain", tmp_path, *small)
    assert run.best.value < 0.75 * math.log(256)
    assert {name: source["drawn"] for name, source in run.sources.items()} == {"manual": 80, "library": 240}
    task, tokens = run.task(), torch.tensor([list(b"first onesecond")])
    together = task(tokens, torch.tensor([[*range(9), *range(6)]]))
    torch.testing.assert_close(together[:, 9:], task(tokens[:, 9:], torch.arange(6)[None]))


@pytest.mark.processes
def test_the_gan_trains_both_players(tmp_path):
    run = example("gan", tmp_path, "epochs=2")
    assert 0.5 < run.best.value <= 1 and run.task().sample(torch.arange(3)).shape == (3, 64)
    assert [run.progress[f"optimizer_step/{name}"]["total"]["completed"] for name in ("critic", "artist")] == [46, 46]


@pytest.mark.processes
def test_a_fine_tuned_language_model_loads_back_into_transformers(tmp_path, monkeypatch):
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoConfig, AutoModelForCausalLM

    if not isinstance(try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str):
        pytest.skip("needs distilbert/distilgpt2 in the Hugging Face cache")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    small = ["data.train.most_rows=8", "data.valid.most_rows=3", "batch_size=4", "epochs=1", "optimizer.lr=1e-4"]
    run = example("finetune", tmp_path, *small)
    run.export(tmp_path / "hf/model.safetensors", module="model")
    AutoConfig.from_pretrained("distilbert/distilgpt2", local_files_only=True).save_pretrained(tmp_path / "hf")
    model, rows = AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), run.config.data.valid.build()
    with torch.no_grad():
        total = sum(model(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in rows)
    assert len({len(row) for row in rows}) > 1
    assert run.best.value == pytest.approx(math.exp(total / sum(len(row) - 1 for row in rows)), rel=1e-4)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.processes
def test_the_example_runs_outside_the_checkout_from_an_installed_copy(tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    wanted = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, ROOT], check=True)
        [wanted] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--no-compile", "--target", tmp_path / "site", wanted], check=True)
    words = [tmp_path / "site/bin/distrain", "train", ROOT / "examples/digits.yaml", "cluster.workers=0", "epochs=6"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": ""}
    succeeded(subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True))
    assert distrain.open(tmp_path / "runs/digits").best.value > 0.9
    assert list((tmp_path / "site/distrain/engine/__pycache__").glob("loop.*"))
