"""YAML as people write and save it."""

import re
from pathlib import Path
from typing import Any

import yaml

from distrain.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes 1e-3 for text, 010 for 8, 1:30 for 90 and 2024-01-01 for a date. Nobody who writes a config means that.
_INT = re.compile(r"^[-+]?(?:[0-9][0-9_]*|0x[0-9a-fA-F]+)$")
_FLOAT = re.compile(
    r"^(?:[-+]?(?:[0-9][0-9_]*\.[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?[0-9]+[eE][-+]?[0-9]+"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"nested more than {MAX_DEPTH} deep", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: Any) -> Any:
        _check_nodes(node)
        return super().construct_document(node)


class _FileLoader(_Loader):
    """Takes the no-break spaces of text pasted from a web page, and the tabs at a line's end, for spaces."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)  # which decodes all of it into `buffer`, and ends that with a NUL
        lines = self.buffer.removesuffix("\0").replace("\u00a0", " ").split("\n")
        self.buffer = "\n".join(line.rstrip(" \t\r") for line in lines) + "\0"


class _Dumper(yaml.SafeDumper):
    """Quotes text that either these rules or YAML 1.1's would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in rules if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(f"{_TAG}int", _INT, list("-+0123456789"))
    _kind.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+0123456789."))
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value.replace("_", ""), 16 if "x" in node.value else 10))


def _check_nodes(root: yaml.Node) -> None:
    """Refuse a key given twice, and aliases that loop or multiply, before anything is expanded."""
    todo, seen = [(root, 1)], 0
    while todo:
        node, depth = todo.pop()
        seen += 1
        if depth > MAX_DEPTH or seen > MAX_VALUES:
            problem = f"nested more than {MAX_DEPTH} deep" if depth > MAX_DEPTH else f"over {MAX_VALUES:,} values"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            todo += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key, item in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in keys:
                        raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                    keys.add(key.value)
                todo += [(key, depth + 1), (item, depth + 1)]


def parse(text: str | bytes, source: str, loader: type[_Loader] = _Loader) -> Any:
    """Bytes are UTF-8, or UTF-16 with a byte-order mark, as YAML has it."""
    content = text if isinstance(text, bytes) else text.encode(errors="replace")
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark and b"\n" in content else ""
        raise InputError(f"{source}: {line}{error.problem}{_remedy(str(error.problem))}") from None
    except yaml.reader.ReaderError as error:
        number = content.count(b"\n", 0, error.position) + 1
        problem = f"it has character {error.character:#04x}, which is not UTF-8 text"
        raise InputError(f"{source}: line {number}: {problem}; remove it, or save the file as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: this is not YAML: {error}") from None


def _remedy(problem: str) -> str:
    if "escape" in problem:
        return "; put text that has backslashes in single quotes"
    if r"'\t'" in problem:
        return "; indent with spaces, not tabs"
    return ""


def read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a config may have at most {MAX_BYTES:,} bytes")
    return parse(content, str(path), _FileLoader)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
