"""The commands, from their help texts."""

import inspect
from typing import Any

import typer.main

from distrain.cli import build_app
from docs.generate.markdown import table


def entries(*names: str) -> str:
    group: Any = typer.main.get_command(build_app())
    return "\n\n".join(_entry(name, group.commands[name]) for name in names)


def _entry(name: str, command: Any) -> str:
    usage = " ".join(["distrain", name, *map(_in_usage, command.params)])
    parts = [f"## `distrain {name}`", f"```text\n{usage}\n```", inspect.cleandoc(command.help)]
    if command.params:
        parts.append(table(("Argument", "Meaning"), [(f"`{_written(each)}`", _help(each)) for each in command.params]))
    return "\n\n".join(parts)


def _written(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar) if parameter.required else f"[{parameter.metavar}]..."
    return str(parameter.opts[0]) if parameter.is_flag else f"{parameter.opts[0]} {parameter.metavar}"


def _in_usage(parameter: Any) -> str:
    is_optional = parameter.param_type_name == "option" and not parameter.required
    return f"[{_written(parameter)}]" if is_optional else _written(parameter)


def _help(parameter: Any) -> str:
    return parameter.help + (f" The default is `{parameter.envvar}` from the environment." if parameter.envvar else "")
