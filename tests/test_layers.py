"""The package's shape: imports point one way, and light commands import nothing heavy."""

import ast
import graphlib
import subprocess
import sys

import pytest
from kit import ROOT, Project

# Each imports only from those before it.
LAYERS = [
    *("redaction", "errors", "extras", "outages", "uploads", "storage", "layout", "installed", "objects"),
    *("torch_internals", "seeding", "trees"),
    *("schedule", "config", "metrics", "spikes", "checkpoint", "runs", "results", "hub", "task", "data"),
    *("predictions", "engine"),
    "hf",
    *("console", "report", "trackers", "launch", "checking", "sweeps", "ray", "api", "cli", "__init__", "__main__"),
]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "distrain").rglob("*.py")
}


def imports():
    """Each module with one that it imports, in a function or not, other than for type checking."""
    for module, file in FILES.items():
        tree = ast.parse(file.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from ((module, name if name in FILES else node.module) for name in names)


def layer(module):
    return [*module.split("."), "__init__"][1]


def test_imports_point_one_way_and_only_one_layer_knows_ray():
    for module, imported in imports():
        assert imported.partition(".")[0] != "ray" or layer(module) == "ray", (module, imported)
        if imported in FILES and imported != "distrain":
            assert LAYERS.index(layer(imported)) <= LAYERS.index(layer(module)), (module, imported)


def test_no_modules_and_no_sibling_folders_import_each_other_in_a_circle():
    modules, folders = graphlib.TopologicalSorter(), graphlib.TopologicalSorter()
    for module, imported in imports():
        if imported in FILES and imported != module:
            modules.add(module, imported)
            own, other = (FILES[each].parent for each in (module, imported))
            if own != other and own.parent == other.parent:
                folders.add(own, other)
    assert len(list(modules.static_order())) > 100  # it raises at a circle
    assert len(list(folders.static_order())) > 10


def loaded_by(*words):
    code = "import sys, distrain.cli\ntry: distrain.cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


@pytest.mark.processes
def test_training_in_process_needs_no_ray_and_looking_needs_no_torch(tmp_path):
    project = Project(tmp_path, task="samples.py:Level", data={"train": "t.parquet"}, epochs=1, batch_size=1)
    code = "import sys, distrain; distrain.train(sys.argv[1]); assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, project.table(v=[1]).config], check=True)
    assert not (loaded_by("--help") | loaded_by("show", project.dir)) & {"ray", "torch"}
