"""The config's JSON Schema, for editors: draft 7, which they all read.

Sections and plain types follow from the declarations. A value with a notation of its own is described here, under the
name of its `Reader`. No key is required, and named entries may be null, since a file may be one part of a config that
`extends` puts together.
"""

import dataclasses
import typing
from typing import Annotated, Any, Literal

from distrain.config.loading import storable
from distrain.config.schema import Reader, is_section, without_none
from distrain.config.sections.data import OWN_SETTINGS, Data
from distrain.config.sections.run import BatchBudget, Config
from distrain.config.sections.tune import LISTS, RANGES, SCHEDULERS, SEARCHES
from distrain.schedule.curves import ONE_ENDED, TWO_ENDED

Schema = dict[str, Any]

NULL: Schema = {"type": "null"}
BOOLEAN: Schema = {"type": "boolean"}
TEXT: Schema = {"type": "string"}
MAPPING: Schema = {"type": "object"}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any_of(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _one_or_list(item: Schema) -> Schema:
    return _any_of(item, _list(item))


def _pair(item: Schema) -> Schema:
    return _list(item) | {"minItems": 2, "maxItems": 2}


def _only(properties: dict[str, Schema]) -> Schema:
    return MAPPING | {"properties": properties, "additionalProperties": False}


def _by_name(entry: Schema) -> Schema:
    return MAPPING | {"additionalProperties": _any_of(entry, NULL)}


def _if_it_has(key: str, then: Schema, otherwise: Schema) -> Schema:
    return {"if": MAPPING | {"required": [key]}, "then": then, "else": otherwise}


def _use(**own_keys: Schema) -> Schema:
    """Any other key is an argument for the user's code."""
    return _any_of(_ref("code"), MAPPING | {"properties": {"use": _ref("code"), **own_keys}})


def _curve(**own_keys: Schema) -> Schema:
    shapes = dict.fromkeys(TWO_ENDED, _pair(_ref("number"))) | dict.fromkeys(ONE_ENDED, _ref("number"))
    span = {"allOf": [_ref("number")], "minimum": 0, "description": "A number of steps, or below 1 a share of the run."}
    return _only(shapes | {"warmup": span, "cooldown": span} | own_keys)


def _source(**own_keys: Schema) -> Schema:
    inherited = _section(Data)["properties"]
    turned_off = {name: _any_of(inherited[name], NULL) for name in OWN_SETTINGS}
    return _only({"from": _any_of(TEXT, _use()), **own_keys, **turned_off})


def _definitions() -> dict[str, Schema]:
    # An editor reads 10_000 as text, and distrain as a number.
    grouped_digits = {"pattern": r"^[-+]?[0-9]+(_[0-9]+)+(\.[0-9]*)?$", "patternErrorMessage": "Expected a number."}
    optimizer_keys = {"lr": {"if": MAPPING, "then": _ref("curve")}}
    names = _one_or_list(TEXT)
    group = MAPPING | {"required": ["match"], "properties": {"match": names, "use": _ref("code"), **optimizer_keys}}
    ranges = dict.fromkeys((*LISTS, "grid_search"), _list({})) | dict.fromkeys(RANGES, _pair(_ref("number")))
    return {
        "integer": {"type": ["integer", "string"], **grouped_digits},
        "number": {"type": ["number", "string"], **grouped_digits},
        "amount": _any_of(_ref("number"), TEXT | {"pattern": r"^(\s*[0-9]+(\.[0-9]+)?\s*[A-Za-z]+\s*)+$"}),
        "code": TEXT | {"pattern": "^.+:.+$", "patternErrorMessage": "Expected file.py:name or module:name."},
        "budget": _section(BatchBudget),
        "curve": _curve(),
        "optimizer": _use(**optimizer_keys, module=names, groups=_one_or_list(group)),
        "source": _source(),
        "rows": _if_it_has("use", _use(), _if_it_has("from", _ref("source"), _any_of(TEXT, MAPPING))),
        "mixture": _only({"mix": _by_name(_source(weight=_ref("number")))}),
        # A dotted key may also be written as nested mappings.
        "axis": {
            "type": ["object", "null"],
            "properties": {kind: _any_of(values, _ref("axis")) for kind, values in ranges.items()},
            "additionalProperties": _ref("axis"),
        },
    }


def _notation(kind: str) -> Schema:
    integer = _ref("integer")
    notations = {
        "path": TEXT,
        "formula": TEXT,
        "time": _ref("amount"),
        "size": _ref("amount"),
        "steps or time": _ref("amount"),
        "use": _use(),
        "optimizer": _ref("optimizer"),
        "scheduler": _use(every={"enum": ["update", "epoch", "validation"]}),
        "curve": _any_of(_ref("number"), _curve(eval=_any_of(_ref("number"), NULL))),
        "integer or `auto`": _any_of(integer, {"const": "auto"}),
        "integer or budget": _any_of(integer, _ref("budget")),
        "integer or schedule": _any_of(integer, _by_name(integer) | {"propertyNames": {"pattern": "^[0-9]"}}),
        "integer or [min, max]": _any_of(integer, _pair(integer)),
        "boolean or patterns": _any_of(BOOLEAN, _one_or_list(TEXT)),
        "number, text or boolean": {"type": ["number", "string", "boolean"]},
        "path or mapping": _any_of(TEXT, MAPPING | {"additionalProperties": TEXT}),
        "path, use or mix": _if_it_has("use", _use(), _if_it_has("mix", _ref("mixture"), _ref("rows"))),
        # With no `use`, a mapping names several sets, or adds arguments to the `use` of an extended file.
        "path, use, fraction or mapping": _if_it_has(
            "use",
            _use(),
            {"type": ["string", "number", "object"], "additionalProperties": {"if": MAPPING, "then": _ref("rows")}},
        ),
        "search space": MAPPING | {"additionalProperties": _ref("axis")},
        "`random` or `optuna`": _any_of(_of(SEARCHES), _ref("code")),
        "`auto`, `asha`, `median`, `pbt` or `none`": _any_of(_of(SCHEDULERS), _ref("code")),
    }
    return notations[kind]


def _of(hint: Any) -> Schema:
    if without_none(hint) is not hint:
        return _any_of(_of(without_none(hint)), NULL)
    if is_section(hint):
        return _section(hint) | {"type": ["object", "null"]}
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _notation(arguments[-1].kind) if isinstance(arguments[-1], Reader) else _of(arguments[0])
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is list:
        return _one_or_list(_of(arguments[0]))
    if origin is dict:
        return _by_name(_of(arguments[1]))
    plain = {int: _ref("integer"), float: _ref("number"), bool: BOOLEAN, str: TEXT}
    return plain.get(hint) or _notation(hint.KIND)


def _section(section: Any) -> Schema:
    hints, properties = typing.get_type_hints(section, include_extras=True), {}
    for field in dataclasses.fields(section):
        own = _of(hints[field.name])
        if "$ref" in own:  # draft 7 ignores whatever stands beside a reference
            own = {"allOf": [own]}
        own = {"description": field.metadata["description"], **own}
        if field.metadata["ge"] is not None:
            own["minimum"] = field.metadata["ge"]
        if field.default not in (dataclasses.MISSING, None):
            own["default"] = storable(field.default)
        properties[field.name] = own
    return _only(properties)


def schema() -> Schema:
    extends = {"description": "The config files that this one builds on.", **_any_of(_one_or_list(TEXT), NULL)}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A distrain config",
        **_only({"extends": extends, **_section(Config)["properties"]}),
        "definitions": _definitions(),
    }
