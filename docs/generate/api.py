"""The Python API, from docstrings. Signatures are read from the source, where type aliases still have their names."""

import ast
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from typing import Any

from docs.generate.markdown import assignments, table

_WIDTH = 100
# Members that other parts of distrain use, and programs should not. Any other must have a docstring.
_INTERNAL = {
    "Checkpoint": {"folder", "manifest", "file", "damage", "files_of", "open", "load"},
    "Run": {"choose"},
    "Sweep": {"given", "keep_given", "choose"},
    "Trial": {"summary"},
}


def entries(module: str, *names: str) -> str:
    parts = []
    for name in names:
        target = pkgutil.resolve_name(f"{module}:{name}")
        node = _source(target).body[0]
        parts.append(f"### `{module}.{name}`")
        if isinstance(node, ast.FunctionDef):
            parts += [_code(_signature(f"def {name}", node)), _docstring(node)]
        else:
            parts += _class(target, node)
    return "\n\n".join(parts)


def aliases(*paths: str) -> str:
    """Each is given as `module:Name`."""
    rows = []
    for module, name in (path.split(":") for path in paths):
        docs = {each: doc for each, _, doc in assignments(_source(pkgutil.resolve_name(module)).body)}
        rows.append((f"`{name}`", docs[name]))
    return table(("Type", "Meaning"), rows)


def _class(target: Any, node: ast.ClassDef) -> Iterator[str]:
    """Only a class that programs build themselves shows its constructor."""
    if target.__name__ == "Config":  # the config reference has its fields
        yield _docstring(node)
        return
    bases = ", ".join(map(ast.unparse, node.bases))
    is_hf_task = target.__module__.startswith("distrain.hf.")
    if is_hf_task or target.__name__ == "Whole":
        yield _code(_signature(f"class {node.name}", _source(target.__init__).body[0]))
    elif bases:
        yield _code(f"class {node.name}({bases})")
    yield _docstring(node)

    def is_public(name: str) -> bool:
        return name[0] != "_" and name not in _INTERNAL.get(node.name, ())

    attributes = [
        (name, statement.annotation, doc)
        for name, statement, doc in assignments(node.body)
        if isinstance(statement, ast.AnnAssign) and is_public(name)
    ]
    functions = [each for each in node.body if isinstance(each, ast.FunctionDef) and is_public(each.name)]
    attributes += [
        (each.name, each.returns or ast.Name("Any"), _docstring(each)) for each in functions if _is_property(each)
    ]
    if undocumented := [name for name, _, doc in attributes if not doc]:
        raise ValueError(f"{node.name}.{undocumented[0]} is public, and needs a docstring below it")
    if attributes:
        rows = [(f"`{name}`", f"`{ast.unparse(hint)}`", doc) for name, hint, doc in attributes]
        yield table(("Attribute", "Type", "Meaning"), rows)
    for method in functions:
        is_as_in_task = is_hf_task and method.name == "loss"
        if not (_is_property(method) or is_as_in_task):
            yield f"#### `{node.name}.{method.name}`"
            yield _code(_signature(f"def {method.name}", method))
            yield _docstring(method)


def _is_property(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(each).endswith("property") for each in function.decorator_list)


def _source(target: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(target)))


def _docstring(node: ast.FunctionDef | ast.ClassDef) -> str:
    if doc := ast.get_docstring(node):
        return doc
    raise ValueError(f"{node.name} is public, and needs a docstring")


def _signature(start: str, function: ast.FunctionDef) -> str:
    arguments, is_constructor = function.args, function.name == "__init__"
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(_parameter, arguments.args, defaults))[is_constructor:]
    if arguments.vararg:
        parameters.append(f"*{_parameter(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{_parameter(arguments.kwarg)}")
    end = "" if is_constructor or not function.returns else " -> " + ast.unparse(function.returns).strip("'")
    one_line = f"{start}({', '.join(parameters)}){end}"
    if len(one_line) <= _WIDTH:
        return one_line
    return "\n".join([f"{start}(", *(f"    {each}," for each in parameters), f"){end}"])


def _parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _code(signature: str) -> str:
    return f"```text\n{signature}\n```"
