"""A config's paths follow its project's root."""

from pathlib import Path, PurePosixPath

from hypothesis import given
from hypothesis import strategies as st

from distrain.config.paths import mentions, relative, relative_paths, resolve, with_paths

names = st.lists(st.sampled_from(["a", "b", "~", "é x", "*.csv", "t.py:Net"]), max_size=4)
folders = names.map(lambda parts: str(PurePosixPath("/", *parts)))
slashes = st.sampled_from(["", "/"])


@given(folders, folders, slashes)
def test_a_path_is_unchanged_while_the_root_is(path, root, slash):
    path = path.removesuffix(slash) + slash
    assert relative(path, root).startswith("./") and resolve(relative(path, root), root) == path


@given(names, folders, folders)
def test_a_path_inside_the_project_keeps_its_place_in_it(parts, old, new):
    moved = resolve(relative(str(PurePosixPath(old, *parts)), old), new)
    assert PurePosixPath(moved) == PurePosixPath(new, *parts)


def test_only_the_chosen_paths_follow_and_each_keeps_its_type():
    task = {"use": "/old/p/t.py:Net", "files": ["/old/v.txt", "/old/w.txt"], "label": "v.txt"}
    stored = {"task": task, "data": {"train": "s3://bucket/t"}}
    paths = relative_paths(stored, "/old/p")
    assert paths.pop(("task", "files", 1)) == "./../w.txt" and len(paths) == 2
    moved = {"use": "/new/q/t.py:Net", "files": ["/new/v.txt", "/old/w.txt"], "label": "v.txt"}
    assert with_paths(stored, paths, "/new/q") == stored | {"task": moved}
    in_python = {"task": {"use": dict, "files": [Path("/old/v.txt")]}}
    assert with_paths(in_python, paths, "/new/q") == {"task": {"use": dict, "files": [Path("/new/v.txt")]}}


def test_a_config_mentions_what_it_reads_and_not_where_it_writes():
    stored = {"task": {"use": "/p/t.py:Net", "vocab": "v.txt"}, "data": {"train": "/p/t.csv"}, "dir": "/p/out"}
    found = [(each.setting, each.path, each.kind) for each in mentions(stored)]
    assert found == [
        ("task.use", "/p/t.py", "code"),
        ("task.vocab", "v.txt", "argument"),
        ("data.train", "/p/t.csv", "input"),
    ]
