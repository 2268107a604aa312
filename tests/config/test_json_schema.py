"""The schema that editors get, with the loader as its oracle."""

import copy
import json

import jsonschema
import pytest
from kit import ROOT
from manualkit import blocks

from distrain.config import text
from distrain.config.loading import assign, decode, load_config, storable
from distrain.config.schema import Place, settings_of
from distrain.config.sections.run import Config
from distrain.errors import InputError

SCHEMA = json.loads((ROOT / "distrain/config.schema.json").read_text())
LEAST = {"task": "t.py:T", "data": {"train": "t", "valid": "v"}, "batch_size": 4, "epochs": 1, "optimizer": "o:O"}
SHORT_FORMS = text.parse(
    """[null, true, false, 0, 1, 3, 1e3, 1e6, 0.5, auto, max, asha, wandb, a.csv, ";", 90s, 1h 30MIN, 2.5GiB, f.py:F,
    [], [1, 2], [x, y], [f.py:F, {use: m:n, size: 1}], {}, {4: 2}, {x: 1}, {x: y}, {x: float64}, {x: exp(loss)},
    {use: m:n, from: 1, mix: 2}, {use: m:n, every: epoch}, {total: 9, of: x}, {column: x, length: 8},
    {use: o:O, lr: {cosine: [1, 0], warmup: 0.1, cooldown: 5}, eps: {constant: 1}, module: m, groups: {match: b}},
    {use: o:O, groups: [{match: [a, b], use: p:P, lr: {inverse_sqrt: 1}}]}, {x: {linear: [0, 1], eval: 0}},
    {from: {use: m:n}, columns: x, map: null, csv: null},
    {a: t, b: {from: t, pack: {column: x, length: 8}}, c: {use: m:n}},
    {mix: {a: {from: t, weight: 1, shuffle: null}, 2024: {from: f.py:F, weight: 0.5, fill: {x: ""}}}},
    {space: {seed: {grid: [1]}, task: {grid: {choice: [1]}, b: {integers: [1, 2]}}, clip: null}, scheduler: none}]""",
    "",
)


def problems(values):
    """Through JSON, as an editor has it, where every key is text."""
    return list(jsonschema.Draft7Validator(SCHEMA).iter_errors(json.loads(json.dumps(values))))


def with_value(key, value):
    values = copy.deepcopy(LEAST)
    if key.startswith("tune."):
        values["tune"] = {"space": {"seed": {"grid": [1]}}}
    assign(values, key, value)
    return values


def keys(section=Config, prefix=""):
    for name, setting in settings_of(section).items():
        yield prefix + name
        yield from keys(setting.hint, f"{prefix}{name}.")


def test_the_schema_is_valid_draft_7():
    jsonschema.Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda file: file.name)
def test_it_accepts_each_example_as_it_is_written_and_as_a_run_stores_it(file):
    assert not problems(text.read_file(file))
    assert not problems(storable(load_config(file)))


def test_it_accepts_each_config_in_the_manual():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    configs = [block.text for page in pages for block in blocks(page.read_text()) if block.language == "yaml"]
    assert configs and not [config for config in configs if problems(text.parse(config, "") or {})]


def test_it_accepts_whatever_the_loader_accepts_for_any_setting():
    accepted = set()
    for key in keys():
        for index, value in enumerate(SHORT_FORMS):
            values = with_value(key, value)
            try:
                decode(values, Place(file="run.yaml"))
            except InputError:
                continue
            accepted.add(index)
            top = key.partition(".")[0]
            assert not problems({top: values[top]}), (key, value)
    assert [value for index, value in enumerate(SHORT_FORMS) if index not in accepted] == []


@pytest.mark.parametrize(
    "part",
    [
        "{extends: [a.yaml, b.yaml], task: {width: 512}, optimizer: {lr: {cooldown: 0.1}}}",
        "{data: {train: {rows: 3}, valid: {rows: 3, columns: [x]}}, optimizers: {critic: {lr: 0.1}}}",
        "{data: {train: {mix: {a: null}}, valid: {b: null}, fill: {x: null}}}",
        "{params: {p: null}, accumulate: {4: null}}",
        "{steps: '10_000'}",  # which is how an editor reads it without the quotes
    ],
)
def test_it_accepts_a_part_of_a_config(part):
    assert not problems(text.parse(part, ""))


@pytest.mark.parametrize(
    "mistake",
    [
        "batch_sise=4",
        "cluster.worker=2",
        "data.csv.seperator=x",
        "data.pack={column: x, lenght: 8}",
        "batch_size={totl: 9, of: x}",
        "optimizer.lr={cosin: [1, 0]}",
        "optimizer.groups=[{mach: x}]",
        "params.x={constant: 1, warm_up: 5}",
        "data.train={from: t, colums: [x]}",
        "data.train={mix: {a: {from: t, wieght: 1}}}",
        "data.valid={a: {from: t, mapp: f.py:f}}",
        "tune.space={seed: {choise: [1]}}",
        "precision=fp8",
        "epochs=ten",
        "epochs=0",
        "time_limit=soon",
        "task=Digits",
    ],
)
def test_it_flags_a_misspelt_key_or_a_wrong_value_that_the_loader_refuses(mistake):
    key, _, value = mistake.partition("=")
    values = with_value(key, text.parse(value, ""))
    with pytest.raises(InputError):
        decode(values, Place(file="run.yaml"))
    assert problems(values)
