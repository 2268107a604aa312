"""From a file, a mapping or a Config, with overrides, to a checked Config; and from that to a stored one."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.config import extending, text
from distrain.config.decoding import read_value
from distrain.config.direction import lower_is_better
from distrain.config.objects.given import DESCRIPTION, GivenObject, with_objects_marked
from distrain.config.references import Use, name_of, stand_in
from distrain.config.schema import Place, Section, describe, plain
from distrain.config.sections.data import From, Mix
from distrain.config.sections.optimizers import Group, Optimizer, Scheduler
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.redaction import is_secret, register

Given = str | os.PathLike[str] | Mapping[str, Any] | Config
"""A config: the path of a YAML file, a mapping with the same keys, or a `Config`."""
Overrides = Iterable[str] | Mapping[str, Any]
"""Changes to a config, by dotted key: `["optimizer.lr=1e-3"]` or `{"optimizer.lr": 1e-3}`."""


def load_config(given: Given, overrides: Overrides = ()) -> Config:
    """A checked config with its overrides applied and its `dir` filled in. This imports none of the user's code."""
    if isinstance(given, str | os.PathLike):
        file = Path(os.path.expanduser(given))
        (values, place), name = extending.read(file), file.stem
    else:
        (values, place), name = extending.with_extended(given, Place()), None
    config = decode(values, place, overrides)
    if config.dir:
        return config
    return replace(config, dir=str(Path.cwd() / "runs" / (name or config.task.name.lower())))


def decode(values: Any, place: Place, overrides: Overrides = ()) -> Config:
    """A checked config from values that were written at `place`."""
    try:
        values = plain(values if place.file else with_objects_marked(values))
    except RecursionError:
        place.fail("the config contains itself, or is nested too deeply")
    if not isinstance(values, dict):
        place.fail(f"a config is a mapping of settings, not {describe(values)}")
    written_metric = _in_validate(values, "metric")
    changes = parse_overrides(overrides)
    if "extends" in changes:
        raise InputError("extends: it cannot be an override; write a config file that has it")
    for key, value in changes.items():
        assign(values, key, plain(with_objects_marked(value, key)))
    register(values)
    place = replace(place, overridden=tuple(changes))
    config = read_value(Config, values, place)
    _check_mode(config, _in_validate(values, "mode"), written_metric, place / "validate")
    return config


def _in_validate(values: dict[str, Any], name: str) -> Any:
    section = values.get("validate")
    return section.get(name) if isinstance(section, dict) else None


def _check_mode(config: Config, written: str | None, written_metric: str | None, place: Place) -> None:
    """Refuse a `validate.mode` that is missing, or was written for a metric that an override has replaced."""
    metric = config.validate.metric
    is_lower = lower_is_better(metric, config.derived)
    is_left_over = metric != (written_metric or "loss") and not (place / "mode").typed
    is_min_assumed = written is None or (is_left_over and written == "min")
    if is_min_assumed and not is_lower:
        (place / "mode").fail(
            f"say which {metric} is best: add validate.mode=max if higher is better, or validate.mode=min if lower is"
        )
    if is_left_over and written == "max" and is_lower:
        (place / "mode").fail(f"max was meant for another metric than {metric}; add validate.mode=min, or =max")


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    words = [overrides] if isinstance(overrides, str) else overrides
    return dict(map(_parse_override, words))


def _parse_override(word: str) -> tuple[str, Any]:
    key, equals, value = word.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"{word}: an override is written KEY=VALUE, such as optimizer.lr=1e-3")
    try:
        return key, text.parse(value, key)
    except InputError:
        if is_secret(key, value):  # the parser's message quotes it
            raise InputError(f"{key}: this is not a YAML value; put it in quotes, as \"{key}='...'\"") from None
        raise


def assign(values: dict[Any, Any], key: str, value: Any) -> None:
    """Set a dotted key. A number in it is a list's index, or an epoch of the accumulation schedule."""
    holder: Any = values
    parts: list[Any] = [int(part) if part.isdecimal() else part for part in key.split(".")]
    if len(parts) > text.MAX_DEPTH:
        raise InputError(f"{key[:60]}...: a key has at most {text.MAX_DEPTH} parts")
    for depth, part in enumerate(parts):
        if isinstance(holder, list) and not (isinstance(part, int) and part < len(holder)):
            raise InputError(f"{key}: this is a list of {len(holder)}; give an index from 0, not {part}")
        if depth == len(parts) - 1:
            holder[part] = value
            return
        inner = holder[part] if isinstance(holder, list) else holder.get(part)
        if not isinstance(inner, dict | list):
            inner = holder[part] = _spelled_out(part, inner)
        holder = inner


def _spelled_out(name: Any, short: Any) -> dict[Any, Any]:
    """The mapping that a short form stands for."""
    if short is None:
        return {}
    if name == "accumulate":
        return {0: short}
    return {"constant": short} if isinstance(short, int | float) else {"use": short}


def map_uses(value: Any, change: Callable[[Use], Use]) -> Any:
    """A config in which each `use` has been passed through `change`."""
    if isinstance(value, Use):
        return change(value)
    if isinstance(value, Group | Scheduler):
        return replace(value, maker=map_uses(value.maker, change))
    if isinstance(value, Optimizer):
        return replace(value, maker=change(value.maker), groups=map_uses(value.groups, change))
    if isinstance(value, Section | Mix | From):
        return type(value)(**map_uses(vars(value), change))
    if isinstance(value, dict):
        return {name: map_uses(item, change) for name, item in value.items()}
    return [map_uses(item, change) for item in value] if isinstance(value, list) else value


def given_in_python(config: Config) -> dict[str, Any]:
    """The classes, functions and `GivenObject`s that the config holds, as against names, by their settings."""
    found = {}

    def note(use: Use) -> Use:
        if not isinstance(use.use, str):
            found[use.place.key] = use.use
        return use

    map_uses(config, note)
    return found


def given_objects(config: Config) -> dict[str, GivenObject]:
    return {key: each for key, each in given_in_python(config).items() if isinstance(each, GivenObject)}


def with_given(config: Config, given: Mapping[str, Any]) -> Config:
    """A stored config with what was `given_in_python` back in its place, unless an override has taken that."""

    def restored(use: Use) -> Use:
        own: Any = given.get(use.place.key)
        is_same = own and use.use == name_of(own) and (DESCRIPTION in use.args) == isinstance(own, GivenObject)
        if not is_same:
            return use
        # An object is described anew, as it may have been changed since.
        return use.of(GivenObject(own.value, own.role) if isinstance(own, GivenObject) else own)

    whole: Config = map_uses(config, restored)
    return whole


def storable(value: Any) -> Any:
    """A config as values that YAML and JSON hold. An object given in Python is written as its name and description."""
    value = plain(value)
    if isinstance(value, dict):
        named = value | {"use": name_of(value["use"])} if callable(value.get("use")) else value
        if isinstance(value.get("use"), GivenObject):
            named[DESCRIPTION] = value["use"].description
        return {name if isinstance(name, int) else str(name): storable(item) for name, item in named.items()}
    if isinstance(value, list):
        return [storable(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or type(value) in (bool, int, float, str) else stand_in(value)
