"""What pydantic makes of the declarations, and how its errors are worded."""

import pickle
import traceback
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrain.config.changes import differences
from distrain.config.loading import decode, storable
from distrain.config.schema import Place, is_section, settings_of
from distrain.config.sections.run import Config
from distrain.errors import InputError

LEAST = {"task": "t:T", "data": {"train": "t", "valid": 0.1}, "batch_size": 4, "epochs": 1, "optimizer": "o:O"}
FILE = Place(file="run.yaml")


def message(values):
    with pytest.raises(InputError) as caught:
        decode(values, FILE)
    return str(caught.value).removeprefix("run.yaml: ")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"seed": True}, "seed: expected a whole number, not true"),
        ({"seed": 2.5}, "seed: expected a whole number, not 2.5"),
        ({"seed": "3"}, "seed: expected a whole number, not the text '3'"),
        ({"seed": None}, "seed: expected a whole number, not null"),
        ({"seed": 1e30}, "seed: it is 1e+30, which does not fit in a 64-bit integer"),
        ({"epochs": 0}, "epochs: it is 0; it must be at least 1"),
        ({"clip": "1e-3"}, "clip: expected a number, not the text '1e-3'"),
        ({"clip": True}, "clip: expected a number, not true"),
        ({"clip": float("nan")}, "clip: expected a number, not nan"),
        ({"clip": -0.5}, "clip: it is -0.5; it must be at least 0"),
        ({"compile": 1}, "compile: expected true or false, not 1"),
        ({"freeze": ["a", 3]}, "freeze.1: expected text, not 3; put it in quotes"),
        ({"log": [1]}, "log: expected a mapping of names to values, not a list"),
        ({"log": {"to": "wand"}}, "log.to.0: it is the text 'wand'; did you mean wandb?"),
        ({"log": {3: 1}}, "log.3: there is no such setting; the choices are every, to, project"),
        ({"derived": "loss"}, "derived: expected a mapping of names to values, not the text 'loss'"),
        ({"cluster": {"resources": {"tpu": "x"}}}, "cluster.resources.tpu: expected a number, not the text 'x'"),
        ({"cluster": {"workers": [1, 2.5]}}, "cluster.workers: expected a whole number, not 2.5"),
        ({"callbacks": ["c:C", 3]}, "callbacks.1.use: expected file.py:name or module:name, not 3"),
        ({"data": {"train": "t", "csv": {"decimal": 1}}}, "data.csv.decimal: it is 1; the choices are ., ,"),
        (
            {"data": {"train": "t", "csv": {"seperator": ";"}}},
            "data.csv.seperator: there is no such setting; did you mean separator?",
        ),
        (
            {"optimizer": {"use": "o:O", "groups": [{"match": "a", "lr": {"linear": [1, "x"]}}]}},
            "optimizer.groups.0.lr.linear: expected a number, not the text 'x'",
        ),
    ],
)
def test_a_value_of_the_wrong_type_is_named_with_its_place(values, expected):
    assert message(LEAST | values) == expected


def test_a_missing_setting_is_explained_unless_it_was_misspelt():
    assert message(LEAST | {"data": None}).startswith("data.train: this setting is required. A table")
    assert message(LEAST | {"data": {"trian": "t"}}) == "data.trian: there is no such setting; did you mean train?"


def test_short_forms_are_spelled_out():
    values = {"steps": 1e3, "clip": 1, "freeze": "a.*", "profile": (1.0, 2), "log": None, "params": {2024: 1}}
    config = decode(LEAST | values, FILE)
    assert repr([config.steps, config.clip, config.freeze, config.profile]) == "[1000, 1.0, ['a.*'], [1, 2]]"
    assert (config.log.every, list(config.params)) == (50, ["2024"])


def test_a_secret_in_a_wrong_place_is_in_neither_the_message_nor_the_traceback():
    values = LEAST | {"seed": "db://me:hunter2pass@h"}
    with pytest.raises(InputError, match="seed: expected a whole number") as caught:
        decode(values, FILE)
    assert "hunter2pass" not in "".join(traceback.format_exception(caught.value))


def keys_of(section, prefix=""):
    for name, setting in settings_of(section).items():
        yield prefix + name
        if is_section(setting.hint):
            yield from keys_of(setting.hint, f"{prefix}{name}.")


words = st.sampled_from(["", "auto", "min", "10min", "2GB", "m:N", "use", "linear", "grid", "é"])
scalars = st.none() | st.booleans() | st.integers(-2, 5) | st.sampled_from([0.5, 2.0, 1e30, float("inf")]) | words
anything = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=4)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(list(keys_of(Config))), anything)
def test_any_value_is_refused_with_a_message_or_stored_and_read_back_the_same(key, value):
    try:
        config = decode(LEAST, FILE, {key: value})
    except InputError:
        return
    assert not list(differences(storable(config), storable(decode(storable(config), FILE))))
    assert config == pickle.loads(pickle.dumps(config)) == replace(config)
