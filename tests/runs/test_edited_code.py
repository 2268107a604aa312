"""A run knows the code that trained it."""

import json
import shutil

import pytest
from forks import launch
from kit import Project

from distrain.console import summary

FILES = {
    "pulled.py": """
import distrain, torch
from parts import distance

class Pulled(distrain.Task):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch, ctx):
        import target

        return distance.of(self.w, target.VALUE * batch["v"])
""",
    "target.py": "VALUE = 1\n",
    "unused.py": "",
    "parts/__init__.py": "",
    "parts/distance.py": "from .power import POWER\n\ndef of(a, b):\n    return ((a - b) ** POWER).mean()\n",
    "parts/power.py": "POWER = 2\n",
}


def pulled(folder):
    project = Project(folder, task="pulled.py:Pulled", data={"train": "t.parquet"}, batch_size=1, steps=2)
    (project.folder / "parts").mkdir()
    for name, source in FILES.items():
        (project.folder / name).write_text(source)
    return project.table(v=[1.0])


def said(project, *overrides):
    """In a new process, which imports the code anew."""
    started = launch(project, *overrides)
    assert started.wait() == [0], started.output
    return started.output


def edits(project):
    return [(change["step"], change["file"]) for change in project.open().changes if change["key"] == "code"]


@pytest.mark.processes
def test_edited_files_are_named_and_recorded_whether_or_not_the_run_goes_on(tmp_path):
    said(project := pulled(tmp_path))
    for name, source in {"parts/power.py": "POWER = 4.0\n", "target.py": "VALUE = -50\n", "unused.py": "a = 1"}.items():
        (tmp_path / name).write_text(source)
    scoring = launch(project, words=["eval", str(project.dir), "--data", str(tmp_path / "t.parquet")])
    assert scoring.wait() == [0] and "parts/power.py, target.py" in scoring.output
    for overrides in ([], [], ["steps=3"]):
        assert "parts/power.py, target.py" in said(project, *overrides)
    assert "edited code" not in said(project, "steps=4")
    assert edits(project) == [(2, "parts/power.py"), (2, "target.py")] and project.open().step == 4
    assert "  from step 2 on, target.py is edited" in summary.details(project.open())


@pytest.mark.processes
def test_a_moved_project_and_a_run_without_digests_have_no_edits(tmp_path):
    said(pulled(tmp_path / "here"))
    moved = pulled(tmp_path / "there")
    shutil.move(tmp_path / "here/out", moved.dir)
    shutil.copy2(tmp_path / "here/t.parquet", moved.folder)
    assert "edited code" not in said(moved, "steps=3")
    facts = json.loads((moved.dir / "run.json").read_text())
    del facts["code"]
    (moved.dir / "run.json").write_text(json.dumps(facts))
    assert "edited code" not in said(moved, "steps=4") and edits(moved) == []
