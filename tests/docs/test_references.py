"""The generated reference pages, and what the package ships for users' tools."""

import ast
import inspect
import re
import zipfile
from importlib import import_module
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from kit import ROOT
from typer.testing import CliRunner

import distrain
import distrain.hf
from distrain import cli
from docs import generate


def headings(page):
    return set(re.findall(r"^#+ `(.+)`$", (ROOT / "docs/reference" / page).read_text(), re.MULTILINE))


def test_no_generated_file_is_stale():
    stale = [file.name for file, content in generate.contents().items() if file.read_text() != content]
    assert not stale, "run: python -m docs.generate"


def test_every_public_name_and_every_command_is_in_the_reference():
    names = {f"{module.__name__}.{name}" for module in (distrain, distrain.hf) for name in module.__all__}
    assert names <= headings("api.md")
    assert {f"distrain {name}" for name in cli.COMMANDS} == headings("commands.md")


def test_type_checkers_are_shown_every_name_that_is_imported_on_first_use():
    [block] = [node for node in ast.parse(inspect.getsource(distrain)).body if ast.unparse(node).startswith("if TYPE_")]
    shown = {alias.name: getattr(import_module(node.module), alias.name) for node in block.body for alias in node.names}
    assert shown == {name: getattr(distrain, name) for name in distrain.__all__}


def test_the_wheel_has_its_data_files_and_the_schema_and_the_version_that_the_commands_print(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    version, schema = (CliRunner().invoke(cli.build_app(), [word]) for word in ("--version", "schema"))
    assert (version.exit_code, version.output) == (0, f"distrain {Path(wheel).name.split('-')[1]}\n")
    with zipfile.ZipFile(wheel) as archive:
        templates = {str(file.relative_to(ROOT)) for file in (ROOT / "distrain/report/templates").iterdir()}
        assert {"distrain/py.typed", "distrain/report/templates/run.html", *templates} <= set(archive.namelist())
        assert archive.read("distrain/config.schema.json").decode() == schema.output
