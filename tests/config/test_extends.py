"""Configs that build on others."""

import io
import os
import shlex
import shutil
import sys
import zipfile

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kit import SGD, series

import distrain
from distrain.config.loading import load_config, map_uses, storable
from distrain.config.merging import Merged
from distrain.config.references import Use
from distrain.ray.jobs.bundle import bundle
from distrain.results.comparison import differing_settings
from distrain.sweeps import trials

BASE = {
    "task": {"use": "net.py:Net", "width": 3, "weights": {"linear": 1}},
    "data": {"train": "t.parquet", "valid": "v.parquet"},
    "optimizer": {"use": "torch.optim:SGD", "lr": {"cosine": [1, 0], "warmup": 5}, "momentum": 0.9},
    "batch_size": 4,
    "epochs": 1,
}
MIX = {"mix": {"a": {"from": "s3://b/a", "weight": 1}, "b": {"from": "s3://b/b", "weight": 1}}}
SHIFTED = """
from pathlib import Path
import distrain, torch
from .constants import FACTOR

class Shifted(distrain.Task):
    def __init__(self, shift: Path, extra: float = 0):
        super().__init__()
        self.w, self.shift = torch.nn.Parameter(torch.zeros(())), float(shift.read_text()) + extra

    def loss(self, batch, ctx):
        return self.w * 0 + batch["v"].float().mean() * FACTOR + self.shift
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))


@pytest.mark.parametrize(
    ("base", "child", "expected"),
    [
        (
            "",
            "task: {width: 4, weights: {cosine: 2}}",
            "task: {use: ../net.py:Net, width: 4, weights: {linear: 1, cosine: 2}}",
        ),
        ("", "task: {use: ../net.py:Net, width: 4}", "task: {use: ../net.py:Net, width: 4, weights: {linear: 1}}"),
        ("", "task: {use: net.py:Net}", "task: net.py:Net"),
        ("task: net.py:Net", "task: {width: 4}", "task: {use: ../net.py:Net, width: 4}"),
        ("", "optimizer: {use: torch.optim:Adam}", "optimizer: torch.optim:Adam"),
        ("optimizer: {lr: 2}", "optimizer: {use: torch.optim:Adam}", "optimizer: {use: torch.optim:Adam, lr: 2}"),
        (
            "params: {p: {cosine: [1, 0], warmup: 5}}",
            "params: {p: {constant: 2}}",
            "params: {p: {constant: 2, warmup: 5}}",
        ),
        ("params: {p: 2, q: 1}", "params: {p: {cooldown: 3}, q: null}", "params: {p: {constant: 2, cooldown: 3}}"),
        ("freeze: [a, b]\nclip: 1", "freeze: [c]\nclip: null", "freeze: [c]\nclip: null"),
        ("", "batch_size: {total: 9, of: x}", "batch_size: {total: 9, of: x}"),
        ("", "data: {valid: v.parquet}", "data: {train: ../t.parquet, valid: v.parquet}"),
        (f"data: {{train: {MIX}}}", "data: {train: {use: d.py:D}}", "data: {train: d.py:D}"),
        (
            f"data: {{train: {MIX}}}",
            "data: {train: {mix: {a: {weight: 3}, b: null}}}",
            "data: {train: {mix: {a: {from: 's3://b/a', weight: 3}}}}",
        ),
        ("validate: {metric: accuracy, mode: max}", "validate: {metric: loss}", "validate: {metric: loss, mode: min}"),
        ("validate: {metric: accuracy, mode: max}", "validate: {metric: f1}", "validate: {metric: f1, mode: max}"),
        (
            "tune: {space: {seed: {grid: [1]}, clip: {grid: [1]}}}",
            "tune: {space: {seed: {integers: [1, 9]}}}",
            "tune: {space: {seed: {integers: [1, 9]}, clip: {grid: [1]}}}",
        ),
    ],
)
def test_a_config_equals_the_one_written_out_by_hand(tmp_path, base, child, expected):
    base, child, expected = (yaml.safe_load(each) or {} for each in (base, child, expected))
    outer = {
        "task": BASE["task"] | {"use": "../net.py:Net"},
        "data": {"train": "../t.parquet", "valid": "../v.parquet"},
    }
    files = {"base.yaml": BASE | base, "in/a.yaml": {"extends": "../base.yaml"} | child}
    write(tmp_path, files | {"in/b.yaml": BASE | outer | expected})
    found, by_hand = (storable(load_config(tmp_path / "in" / name, ["dir=/x"])) for name in ("a.yaml", "b.yaml"))
    assert found == by_hand


TREES = st.dictionaries(
    st.sampled_from("abc"), st.recursive(st.integers(), lambda x: st.dictionaries(st.sampled_from("abc"), x))
)


@given(st.lists(TREES, min_size=1, max_size=4))
def test_each_value_comes_from_the_last_file_that_gives_it(layers):
    def leaves(tree, key=()):
        for name, value in tree.items():
            yield from leaves(value, (*key, name)) if isinstance(value, dict) else [((*key, name), value)]

    merged, before = Merged(), repr(layers)
    for number, layer in enumerate(layers):
        merged.add(layer, str(number))
    assert repr(layers) == before and set(leaves(layers[-1])) <= set(leaves(merged.values))
    for key, value in leaves(merged.values):
        last = max(number for number, layer in enumerate(layers) if key in dict(leaves(layer)))
        assert (merged._origin(key), value) == (str(last), dict(leaves(layers[last]))[key])


def test_several_files_go_in_order_and_a_shared_one_counts_once(tmp_path, monkeypatch):
    files = {"base.yaml": BASE | {"seed": 1}, "a/a.yaml": "{extends: ../base.yaml, seed: 2, clip: 2, init_from: w}"}
    write(tmp_path, files | {"b.yaml": "{extends: base.yaml, clip: 3}"})
    monkeypatch.chdir(tmp_path / "a")
    config = load_config({"extends": ["a.yaml", tmp_path / "b.yaml"], "ema": 0.5}, ["data.valid=typed.csv"])
    assert (config.seed, config.clip, config.ema, config.init_from) == (2, 3, 0.5, str(tmp_path / "a/w"))
    assert (config.data.train, config.data.valid) == (str(tmp_path / "t.parquet"), str(tmp_path / "a/typed.csv"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"^run.yaml: extends: cannot read the config .*base.yaml"),
        ({"base.yaml": "extends: run.yaml"}, r"base.yaml: extends: .* circle: run.yaml -> base.yaml -> run.yaml"),
        (
            {"base.yaml": "extends: 0.yaml"} | {f"{n}.yaml": f"extends: {n + 1}.yaml" for n in range(40)},
            "most 32 files",
        ),
        ({"base.yaml": "[1]"}, r"base.yaml must hold a mapping of settings, not a list"),
        ({"base.yaml": "extends: s3://bucket/x.yaml"}, r"base.yaml: extends: expected the path of a config file"),
        ({"base.yaml": BASE | {"epochs": 0}}, r"^base.yaml: epochs: it is 0"),
        ({"base.yaml": BASE, "run.yaml": "{extends: base.yaml, data: {lodaers: 1}}"}, r"^run.yaml: data.lodaers: "),
        (
            {
                "base.yaml": BASE | {"validate": {"mode": "min"}},
                "run.yaml": "{extends: base.yaml, validate: {metric: f1}}",
            },
            "say which f1 is best",
        ),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, monkeypatch, files, message):
    write(tmp_path, {"run.yaml": "extends: base.yaml"} | files)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(distrain.InputError, match=message):
        load_config("run.yaml")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The code is a package beside the base, and the experiment lies elsewhere, with files of the same names."""
    base = {
        "task": {"use": "shifting.task:Shifted", "shift": "shift.txt"},
        "data": {"train": "t.csv", "valid": "t.csv"},
    }
    base |= {"optimizer": SGD, "batch_size": 1, "steps": 1, "cluster": {"workers": 0}}
    base["tune"] = {"space": {"data.valid": {"grid": ["t.csv"]}, "task.shift": {"grid": ["other.txt"]}}}
    code = {"shifting/task.py": SHIFTED, "shifting/constants.py": "FACTOR = 10"}
    write(tmp_path / "home/lib", code | {"base.yaml": base, "shift.txt": "100", "other.txt": "200", "t.csv": "v\n2\n"})
    own = {"extends": str(tmp_path / "home/lib/base.yaml"), "task": {"extra": 3}, "dir": str(tmp_path / "out")}
    write(tmp_path / "home/trying", {"run.yaml": own, "shift.txt": "0", "t.csv": "v\n0\n"})
    monkeypatch.chdir(tmp_path / "home/trying")
    path = list(sys.path)

    def forget_code():
        sys.path[:] = path
        for name in [name for name in sys.modules if name.startswith("shifting")]:
            del sys.modules[name]

    yield forget_code
    forget_code()


def test_a_stored_run_needs_none_of_the_files_that_it_came_from(project, tmp_path):
    distrain.train("run.yaml")
    for config in list(tmp_path.glob("home/*/*.yaml")):
        config.unlink()
    project()
    run = distrain.resume(tmp_path / "out", ["steps=2"])
    assert series(run, phase="valid") == [(1, 123), (2, 123)] and "shifting/constants.py" in run.metadata.code


def test_a_config_in_another_folder_may_branch_from_the_run_of_its_base(project, tmp_path):
    trunk = distrain.train("../lib/base.yaml", [f"dir={tmp_path / 'trunk'}", "task.extra=3"])
    branch = distrain.train("run.yaml", [f"branch_from={trunk.dir}", "steps=2"])
    assert series(branch, phase="valid") == [(2, 123)]
    assert set(differing_settings([storable(run.config) for run in (trunk, branch)])) == {"dir", "steps", "branch_from"}


def test_a_sweeps_trials_find_what_the_base_names(project, tmp_path):
    def trial(*overrides):
        config = map_uses(load_config("run.yaml", ["cluster.workers=1", *overrides]), Use.with_outside_paths)
        return trials.check(trials.with_inherited_space(config, os.getcwd()), os.getcwd())

    assert trial().data.valid == str(tmp_path / "home/lib/t.csv")
    assert trial().task.build().shift == 203 and trial("tune.space.task.shift=null").task.build().shift == 103


def test_a_submitted_job_takes_along_all_that_it_extends(project, tmp_path, monkeypatch):
    work = bundle("run.yaml", ["tune=null"])
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "home")
    zipfile.ZipFile(io.BytesIO(work.archive)).extractall(tmp_path / "job")
    words = shlex.split(work.command)
    monkeypatch.chdir(tmp_path / "job" / words[1])
    config, *overrides = words[words.index("train") + 1 :]
    assert series(distrain.train(config, overrides), phase="valid") == [(1, 123)]
