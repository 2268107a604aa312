import ast
import subprocess
import sys

from kit import ROOT, Project

LAYERS = ["redaction", "errors", "storage", "plan", "curves", "installed", "objects", "seeding", "config", "metrics"]
LAYERS += [
    "progress",
    "spikes",
    "runs",
    "hub",
    "task",
    "data",
    "engine",
    "outputs",
    "launch",
    "checking",
    "sweeps",
    "ray",
    "api",
    "cli",
    "__init__",
    "__main__",
]


def imports():
    """Each layer with a module that it imports, other than for type checking."""
    for file in (ROOT / "distrain").rglob("*.py"):
        layer, tree = file.relative_to(ROOT / "distrain").parts[0].removesuffix(".py"), ast.parse(file.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_one_way_and_only_one_layer_knows_ray():
    for layer, module in imports():
        top, _, rest = module.partition(".")
        assert top != "ray" or layer == "ray", (layer, module)
        if top == "distrain" and (other := rest.partition(".")[0]) in LAYERS:
            assert LAYERS.index(other) <= LAYERS.index(layer), (layer, module)


def loaded_by(*words):
    code = "import sys, distrain.cli\ntry: distrain.cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def test_training_in_process_needs_no_ray_and_looking_needs_no_torch(tmp_path):
    project = Project(tmp_path, task="samples.py:Level", data={"train": "t.parquet"}, epochs=1, batch_size=1)
    code = "import sys, distrain; distrain.train(sys.argv[1]); assert not {'ray', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, project.table(v=[1]).config], check=True)
    assert not (loaded_by("--help") | loaded_by("show", project.dir)) & {"ray", "torch"}
