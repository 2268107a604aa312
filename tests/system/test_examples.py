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
    fork = f"branch_from={run.dir}/checkpoints/step-20"
    branch = example("pretrain-anneal", tmp_path / "anneal", *small, fork, "steps=24", ranks=0)
    assert {name: source["drawn"] for name, source in branch.sources.items()} == {
        "manual": 40 + 16,
        "library": 120 + 16,
    }


def test_the_speech_model_learns_words_and_so_does_the_average_of_its_best(tmp_path):
    from torchmetrics.functional.text import word_error_rate

    small = ["data.train.count=300", "data.valid.count=20", "batch_size.total=700", "epochs=4", "task.width=32"]
    here = [f"dir={tmp_path}/out", "cluster.workers=0", "optimizer.lr=5e-3"]
    run = distrain.train(ROOT / "examples/speech.yaml", [*small, *here])
    assert run.best.value < 0.5 < series(run, "wer", "valid")[0][1]
    task, rows = run.task(average=2), run.config.data.valid.build()
    heard = [task.transcribe({"features": row[None], "frames": torch.tensor([len(row)])})[0] for row, _ in rows]
    expected = word_error_rate(heard, [text for _, text in rows]).item()
    assert distrain.evaluate(run.dir, average=2)["wer"] == pytest.approx(expected) and expected < 0.5


@pytest.mark.processes
def test_the_contrastive_model_finds_the_other_half_with_the_same_bits_on_any_workers(tmp_path):
    two, one = (example("contrastive", tmp_path / str(ranks), "epochs=3", ranks=ranks) for ranks in (2, 0))
    assert two.best.value == one.best.value > 5 / 120
    torch.testing.assert_close(two.weights(), one.weights(), rtol=0, atol=0)


@pytest.mark.processes
def test_the_gan_trains_both_players(tmp_path):
    run = example("gan", tmp_path, "epochs=2")
    assert 0.5 < run.best.value <= 1 and run.task().sample(torch.arange(3)).shape == (3, 64)
    assert [run.progress[f"optimizer_step/{name}"]["total"]["completed"] for name in ("critic", "artist")] == [46, 46]


def require_model(name):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs {name} in the Hugging Face cache")


def test_the_chat_examples_adapter_loads_in_peft_and_scores_the_replies_alike(tmp_path):
    import peft
    import transformers

    require_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    one_exchange = [f"data.{part}.{setting}" for part in ("train", "valid") for setting in ("rows=1", "seed=4")]
    small = [*one_exchange, "batch_size=1", "optimizer.lr=1e-3", "cluster.workers=0", f"dir={tmp_path}/run"]
    run = distrain.train(ROOT / "examples/finetune.yaml", small)
    run.export(f"{tmp_path}/adapter/")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    [row] = run.config.data.valid.build()
    question, _ = row["messages"]
    tokens = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"]
    labels = tokens.clone()
    labels[:, : len(tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"])] = -100
    with torch.no_grad():
        assert run.best.value == pytest.approx(model(tokens, labels=labels).loss.item(), rel=1e-4)
        with model.disable_adapter():
            assert run.best.value < model(tokens, labels=labels).loss.item()


def test_a_fully_fine_tuned_model_loads_back_into_transformers(tmp_path):
    import transformers

    require_model(name := "distilbert/distilgpt2")
    texts = ["The run goes on from its last checkpoint.", "Each token weighs the same."]
    data = {"train": "t.parquet", "valid": "t.parquet", "map": {"use": "distrain.hf:tokenize", "model": name}}
    settings = {"steps": 1, "batch_size": 2, "optimizer": {"use": "torch.optim:SGD", "lr": 1e-3}}
    run = Project(tmp_path, task={"use": "distrain.hf:CausalLM", "model": name}, data=data, **settings)
    run = run.table(text=texts).train()
    run.export(f"{tmp_path}/model/")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    rows = [tokenizer(text + tokenizer.eos_token, return_tensors="pt")["input_ids"] for text in texts]
    with torch.no_grad():
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    assert run.best.value == pytest.approx(total / sum(row.numel() - 1 for row in rows), rel=1e-4)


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
