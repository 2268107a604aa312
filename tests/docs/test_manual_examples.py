"""Follows Getting started and each guide as a reader would, in one process.

A block whose first line is a comment with a file's name is saved under that name. Any other Python block is run, as are
the commands in `sh` blocks. A config with no name extends run.yaml. One that no command has used is trained at the end.

Nothing here starts Ray. Each config is loaded as it is written, and then trained with no workers and no GPU. A sweep is
checked as `tune` checks it, and one of its trials is trained in its place. `submit` packs its job, and sends nothing.
"""

import json
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from kit import ROOT
from manualkit import FIRST_PAGE, GUIDES, Block, blocks

import distrain
from distrain import cli
from distrain.config.loading import load_config, parse_overrides
from distrain.sweeps import trials

pytestmark = pytest.mark.slow

IN_THIS_PROCESS = {"cluster": {"workers": 0, "gpus": 0}}
# What is too large for a test, and what stands in for it.
SMALLER = {
    "pretrain.md": {
        "steps: 50000": "steps: 5",
        "warmup: 500": "warmup: 1",
        "every: 2000": "every: 2",
        "step-18000": "step-2",
        "steps: 20000": "steps: 4",
        "batch_size: 32": "batch_size: 4",
    },
    "fine-tune.md": {
        "HuggingFaceTB/SmolLM2-135M-Instruct": "tiny-llama",
        "distilbert/distilbert-base-uncased": "tiny-bert",
    },
}


def write_tables():
    chance = torch.Generator().manual_seed(0)
    x = torch.randn(200, 2, generator=chance)
    sentences = [torch.randint(1, 1000, (3 + row % 9,), generator=chance).tolist() for row in range(80)]
    tables = {
        "points": {"x": x.tolist(), "label": (x.norm(dim=1) > 1).long().tolist()},
        "new": {"id": list(range(20)), "x": x[:20].tolist()},
        "sentences": {"tokens": sentences, "tags": [[token % 9 for token in row] for row in sentences]},
        "web": {"text": [f"This is page {row} of the web." for row in range(200)]},
        "books": {"text": [f"Here begins chapter {row}." for row in range(200)]},
    }
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), f"{name}.parquet")


def write_models_and_texts(page):
    import hfkit

    hfkit.save_model(Path("tiny-llama"), "llama")
    hfkit.save_model(Path("tiny-bert"), "bert")
    [chat] = [json.loads(block.text) for block in blocks(page.read_text()) if block.language == "json"]
    Path("chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 10)
    Path("questions.jsonl").write_text(json.dumps({"messages": chat["messages"][:1]}))
    Path("reviews.csv").write_text("review,mood\n" + "a b c,good\nx y,bad\n" * 5)


class Reader:
    """Works in the current folder. `used` has the configs that were given to distrain, and `runs` what came of them."""

    def __init__(self, monkeypatch):
        self.used, self.runs = set(), []
        self._monkeypatch, self._train, self._resume = monkeypatch, distrain.train, distrain.resume
        monkeypatch.setattr(distrain, "train", self.train)
        monkeypatch.setattr(distrain, "resume", self.resume)
        monkeypatch.setattr(distrain, "tune", self.tune)

    def _load(self, config, overrides):
        self.used.add(str(config))
        return load_config(config, overrides)

    def _keep(self, run):
        assert run.status in ("finished", "stopped_early") and run.updates > 0
        self.runs.append(run)
        return run

    def train(self, config, overrides=()):
        loaded = self._load(config, overrides)
        changes = {key: value for key, value in parse_overrides(overrides).items() if not key.startswith("cluster.")}
        if not Path(str(loaded.dir)).absolute().is_relative_to(Path.cwd()):  # it is on a cluster's disk
            changes["dir"] = f"runs/{Path(str(loaded.dir)).name}"
        return self._keep(self._train(config, changes | IN_THIS_PROCESS))

    def resume(self, folder, overrides=()):
        load_config(Path(folder, "config.yaml"), overrides)
        changes = {key: value for key, value in parse_overrides(overrides).items() if not key.startswith("cluster.")}
        return self._keep(self._resume(folder, changes))

    def tune(self, config, overrides=()):
        sweep, base = self._load(config, overrides), str(Path.cwd())
        trial = trials.check(sweep, base)
        if sweep.tune.is_pbt:
            trials.check_mutable(sweep, base, sweep.tune.space)
        self._keep(self._train(replace(trial, cluster=replace(trial.cluster, workers=0, gpus=0))))

    def submit(self, target, overrides, *options):
        from distrain.ray.jobs.bundle import bundle

        self._load(target, overrides)
        assert "model.py" in {Path(file).name for file in bundle(target, overrides).files}
        return 0

    def type(self, line):
        words = shlex.split(line, comments=True)
        if words[0] == "torchrun":
            words = words[words.index("-m") + 1 :]
        assert words[0] == "distrain", f"this test cannot follow `{line}`"
        if words[1] == "submit":
            self._monkeypatch.setattr("distrain.ray.jobs.submission.submit", self.submit)
        self._monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == 0, line

    def follow(self, page_blocks):
        configs = []
        for number, block in enumerate(page_blocks):
            if block.language == "yaml" and not block.file:
                block = Block("yaml", f"# block-{number}.yaml\nextends: run.yaml\n{block.text}")
            if block.file:
                Path(block.file).write_text(block.text)
                configs += [block.file] if block.language == "yaml" else []
            elif block.language == "python":
                exec(block.text, {"__name__": "__main__"})
            elif block.language == "sh":
                for line in block.text.splitlines():
                    self.type(line)
            else:
                assert block.language in ("text", "json"), f"this test cannot follow a block of {block.language!r}"
        for config in configs:
            if config not in self.used:
                self.type(f"distrain train {config}")


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """In a folder with the files that the guides build on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "model", raising=False)  # so that `from model import` finds this folder's
    for page in (FIRST_PAGE, ROOT / "docs/guides/losses.md"):
        for block in blocks(page.read_text()):
            if block.file:
                Path(block.file).write_text(block.text)
    shutil.copy(ROOT / "examples/pretrain.py", tmp_path)
    write_tables()
    yield Reader(monkeypatch)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_getting_started_leads_to_a_model_that_has_learned_the_circle(reader):
    reader.follow(blocks(FIRST_PAGE.read_text()))
    task = distrain.open("runs/run").task()
    assert task.net(torch.tensor([[0.0, 0.0], [0.3, -0.3], [2.0, 0.0], [-1.5, 1.5]])).argmax(1).tolist() == [0, 0, 1, 1]
    assert Path("model.safetensors").exists() and Path("best.safetensors").exists()


def test_the_readmes_task_learns_the_digits_and_the_api_references_example_reads_its_run(reader, capsys):
    def python_and_yaml(page):
        return [block for block in blocks((ROOT / page).read_text()) if block.language in ("python", "yaml")]

    shutil.copytree(ROOT / "examples/data", "data")
    shutil.copytree(ROOT / "tests/stored/format-1-sweep/sweep", "runs/digits-sweep")
    reader.follow(python_and_yaml("README.md"))
    [run] = reader.runs
    valid = pq.read_table("data/digits-valid.parquet").to_pydict()
    guesses = run.task().net(torch.tensor(valid["pixels"]) / 16).argmax(1)
    assert (guesses == torch.tensor(valid["label"])).float().mean() > 0.95

    capsys.readouterr()
    reader.follow(python_and_yaml("docs/reference/api.md"))
    assert capsys.readouterr().out.startswith(f"finished {run.step} {run.best.step} ")


@pytest.mark.parametrize("page", [page for page in GUIDES if blocks(page.read_text())], ids=lambda page: page.stem)
def test_the_examples_of_a_guide_run(page, reader):
    text = page.read_text()
    for large, small in SMALLER.get(page.name, {}).items():
        assert large in text
        text = text.replace(large, small)
    if page.name == "fine-tune.md":
        write_models_and_texts(page)
    reader.follow(blocks(text))
    assert reader.runs
