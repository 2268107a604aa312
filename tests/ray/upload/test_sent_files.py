"""Which files travel, and that a config still finds them on arrival. No Ray is started."""

import io
import os
import shutil
import socket
import subprocess
import sys
import zipfile

import pytest
import ray
from kit import Project, output, succeeded

import distrain
from distrain import data
from distrain.config.loading import load_config
from distrain.launch import preflight
from distrain.ray.jobs.bundle import bundle
from distrain.ray.upload import files as upload_files
from distrain.ray.upload import package
from distrain.ray.upload.key_files import is_key_file
from distrain.runs.outcome import Outcome
from distrain.storage import Location

HOST = socket.gethostname()
LEVEL = {"task": "samples.py:Level", "data": {"train": "t.parquet"}, "steps": 2, "batch_size": 2}
SCALED = """
from pathlib import Path
from layers.scale import FACTOR
import distrain, torch

class Scaled(distrain.Task):
    def __init__(self, offset: Path, label: str):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
        self.shift = float(offset.read_text()) + len(label) + float(Path(__file__).with_name("more.txt").read_text())

    def loss(self, batch, ctx):
        return self.w * 0 + batch["v"].float().mean() * FACTOR + self.shift
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def sent(work, folder):
    return {os.path.relpath(file, folder) for file in work.files}


def run_as_job(work, folder):
    """As Ray does: in the unpacked archive, which is on the import path."""
    zipfile.ZipFile(io.BytesIO(work.archive)).extractall(folder)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(folder), "PATH": path}
    return subprocess.run(work.command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def test_code_and_named_inputs_travel_and_runs_secrets_and_other_data_stay(tmp_path):
    project = Project(tmp_path, **LEVEL, cluster={"include": "assets/*.txt"}).table(v=[1.0])
    write(tmp_path, dict.fromkeys(["src/lib/deep.py", "src/lib/vocab.json", "assets/words.txt", "notes.md"], "1"))
    staying = [".env", "keys.json", "runs/a/run.json", "runs/a/copy.py", "env/pyvenv.cfg", "env/x.py", "images/1.png"]
    staying.append("runs/a/config.yaml")
    write(tmp_path, dict.fromkeys(staying, "1") | {".gitignore": "keys.json\n", "big.bin": "x" * 2_000_000})
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", "src", "notes.md", "big.bin", "runs", "env", ".env")
    write(tmp_path, dict.fromkeys(["untracked.json", "other.yaml", "src/lib/untracked.txt"], "1"))
    expected = {"run.yaml", "samples.py", "t.parquet", "src/lib/deep.py", "src/lib/vocab.json", "assets/words.txt"}
    assert sent(bundle(str(project.config), []), tmp_path) == expected | {"notes.md"}


def git(folder, *words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=folder, check=True)


def chosen(folder):
    return {
        name for name in sent(upload_files.UploadFiles.choose([str(folder)], []), folder) if not name.endswith(".py")
    }


def test_what_git_ignores_stays_in_and_after_a_submodule_or_a_linked_folder(tmp_path):
    project = tmp_path / "project"
    folders = ("outside", "project/module", "project/private", "project/tasks")
    write(tmp_path, {f"{folder}/{name}": "1" for folder in folders for name in ("a.py", "vocab.txt")})
    write(project, {".gitignore": "keys.json\nprivate\n", "tasks/keys.json": "1"})
    write(project, {"module/.gitignore": "token\n", "module/token": "1"})
    (project / "linked").symlink_to(tmp_path / "outside")
    for folder in (tmp_path / "outside", project / "module", project / "private", project):
        git(folder, "init", "-q")
        git(folder, "add", ".")
        git(folder, "commit", "-qm", "first")
    assert chosen(project) == {"linked/vocab.txt", "module/vocab.txt", "tasks/vocab.txt"}


def test_files_beside_code_stay_outside_git_and_where_git_fails(tmp_path):
    write(tmp_path, {"a.py": "", "keys.json": "1", ".gitignore": "keys.json\n"})
    assert chosen(tmp_path) == set()
    write(tmp_path, {".git": f"gitdir: {tmp_path}/gone"})
    assert chosen(tmp_path) == set()
    (tmp_path / ".git").unlink()
    git(tmp_path, "init", "-q")
    write(tmp_path, {".git/config": "[torn"})
    assert chosen(tmp_path) == set()


def test_a_tracked_link_sends_its_target_only_if_that_is_tracked_too(tmp_path):
    project = tmp_path / "project"
    write(tmp_path, dict.fromkeys(["project/a.py", "project/prompts/long.txt", "home/passwords", "lib/b.py"], "1"))
    write(tmp_path, {"lib/untracked.txt": "1"})
    for name, target in {"short.txt": "prompts/long.txt", "mine": "../home/passwords", "lib": "../lib"}.items():
        (project / name).symlink_to(target)
    git(project, "init", "-q")
    git(project, "add", ".")
    assert chosen(project) == {"short.txt", "prompts/long.txt"}


def test_a_folder_of_code_travels_under_its_own_name_and_under_a_links(tmp_path):
    write(tmp_path, dict.fromkeys(["a.py", "v2/model.py", "v2/vocab.txt"], "1"))
    for name, target in {"latest": "v2", "v2/again": "../latest", "v2/up": ".."}.items():
        (tmp_path / name).symlink_to(target)
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    inner = {f"{folder}/{name}" for folder in ("latest", "v2") for name in ("model.py", "vocab.txt")}
    assert sent(upload_files.UploadFiles.choose([str(tmp_path)], []), tmp_path) == {"a.py", *inner}


def test_a_subfolder_of_a_repository_sends_what_is_tracked_in_it(tmp_path):
    write(tmp_path, dict.fromkeys(["top.txt", "p/a.py", "p/vocab é.txt", "p/gone.txt", "q/other.txt"], "1"))
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    write(tmp_path, {"p/top.txt": "untracked", "way/in": ""})
    (tmp_path / "p/gone.txt").unlink()
    (tmp_path / "way/p").symlink_to("../p")
    assert chosen(tmp_path / "p") == chosen(tmp_path / "way/p") == {"vocab é.txt"}


@pytest.mark.parametrize(
    ("name", "content", "is_key"),
    [
        ("stored_tokens", "[laptop]\nhf_token = made-up", True),
        ("server.key", "Bag Attributes\n-----BEGIN PRIVATE KEY-----", True),
        ("both.crt", "-----BEGIN CERTIFICATE-----\n-----BEGIN RSA PRIVATE KEY-----", True),
        ("both.pem", "-----BEGIN CERTIFICATE-----\n-----BEGIN RSA PRIVATE KEY-----", True),
        ("authority.pem", "# Issuer: none\n-----BEGIN CERTIFICATE-----", False),
        ("questions.txt", "What is this?\n-----BEGIN PRIVATE KEY-----", False),
    ],
)
def test_a_key_is_told_from_a_certificate_and_from_text_that_quotes_one(tmp_path, name, content, is_key):
    write(tmp_path, {name: content})
    assert is_key_file(str(tmp_path / name)) == is_key


PRIVATE = {"id_rsa": "1", "kaggle.json": "1", "renamed.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}'}


def sent_both_ways(project, packages, *overrides):
    """The names that `submit` sends, and those that a driver sends to its workers."""
    packed = packages.get(preflight.check_code(load_config(project.config, overrides)))
    names = [os.sep + name for name in zipfile.ZipFile(io.BytesIO(packed.archive)).namelist()]
    by_driver = {os.path.relpath(name, project.folder) for name in names if name.startswith(str(project.folder.parent))}
    return sent(bundle(str(project.config), overrides), project.folder) - {"run.yaml"}, by_driver


def with_path_argument(folder, path, **config):
    task = {"use": "samples.py:Fragile", "notes": path}
    return Project(folder, **LEVEL | {"task": task} | config).table(v=[1.0])


@pytest.mark.parametrize("path", [".", "..", "../p", "itself", *PRIVATE])
def test_an_argument_that_names_the_project_or_a_key_file_sends_neither(packages, tmp_path, path):
    project = with_path_argument(tmp_path / "p", path)
    write(project.folder, PRIVATE | {"diary.txt": "1", "../beside.txt": "1"})
    (project.folder / "itself").symlink_to(".")
    assert sent_both_ways(project, packages) == ({"samples.py", "t.parquet"},) * 2


def test_an_argument_that_names_the_project_leads_a_worker_to_what_was_sent(packages, tmp_path):
    project = with_path_argument(tmp_path / "p", ".", cluster={"include": "vocab.txt"})
    write(project.folder, {"vocab.txt": "1", "diary.txt": "1"})
    config = preflight.check_code(load_config(project.config))
    packed = packages.get(config)
    shutil.rmtree(project.folder)
    arrived = packed.unpack(str(tmp_path / "copies")).config(config)
    assert set(os.listdir(arrived.task.args["notes"])) == {"samples.py", "t.parquet", "vocab.txt"}


@pytest.mark.parametrize(("path", "is_on_host"), [("/", True), ("..", True), ("..", False)])
def test_a_folder_above_the_project_is_the_hosts_own_if_it_has_one(packages, tmp_path, path, is_on_host):
    project = with_path_argument(tmp_path / "data" / "p", path)
    config = preflight.check_code(load_config(project.config))
    packed = packages.get(config)
    shutil.rmtree(project.folder if is_on_host else project.folder.parent)
    arrived = packed.unpack(str(tmp_path / "copies")).config(config).task.args["notes"]
    assert os.path.isdir(arrived) and (arrived == config.task.args["notes"]) == is_on_host


def test_a_tracked_folder_of_data_is_never_sent_in_part(tmp_path):
    write(tmp_path, dict.fromkeys(["a.py", "prompts/en/a.txt", "images/cat/1.png"], "1"))
    write(tmp_path, {"images/dog/1.png": "1" * (upload_files.ASSET_BYTES + 1)})
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    assert chosen(tmp_path) == {"prompts/en/a.txt"}


def test_a_named_folder_goes_without_its_key_files_unless_each_is_included(packages, tmp_path, monkeypatch):
    project = with_path_argument(tmp_path / "p", "assets")
    monkeypatch.chdir(project.folder)
    write(project.folder / "assets", PRIVATE | {"tokens.txt": "1", "tokenizer.json": "1", "../diary.txt": "1"})
    (project.folder / "assets" / "up").symlink_to("..")
    (project.folder / "assets" / "harmless").symlink_to("id_rsa")
    wanted = {"samples.py", "t.parquet", "assets/tokens.txt", "assets/tokenizer.json"}
    assert sent_both_ways(project, packages) == (wanted,) * 2
    assert "assets/id_rsa looks like a key file" in " ".join(bundle("run.yaml", []).notes)
    assert sent_both_ways(project, packages, "cluster.include=assets/id_rsa") == (wanted | {"assets/id_rsa"},) * 2


def test_a_worker_that_lacks_a_file_names_cluster_include(packages, tmp_path):
    project = with_path_argument(tmp_path / "p", "id_rsa")
    write(project.folder, PRIVATE | {"vocab.txt": "1"})
    packed = packages.get(preflight.check_code(load_config(project.config)))
    shutil.rmtree(project.folder)
    with pytest.raises(distrain.InputError, match=r"task\.notes: .* only if cluster\.include names it"):
        package.check_inputs(packed.needs, packed.key_files)
    said = packed.explained(Outcome.crash(OSError("Can't load 'vocab.txt'."))).message
    assert f"{project.folder}/vocab.txt. To send a file, name it in cluster.include" in said
    assert "cluster.include" in packed.explained(Outcome.crash(FileNotFoundError(".hidden"))).message
    assert "cluster.include" not in packed.explained(Outcome.crash(KeyError("vocab"))).message


def test_a_jobs_driver_passes_on_what_submit_sent(tmp_path, monkeypatch):
    write(tmp_path, dict.fromkeys(["job/files/a.py", "job/files/vocab.txt", "own/b.py", "own/diary.txt"], "1"))
    monkeypatch.setattr(upload_files, "WAS_SENT", True)
    monkeypatch.setattr(upload_files, "PACKAGE", str(tmp_path / "job" / "distrain"))
    assert chosen(tmp_path) == {"job/files/vocab.txt"}


def test_a_table_in_a_typed_search_space_is_sent_from_where_a_trial_looks_for_it(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", **LEVEL).table(v=[1.0])
    write(tmp_path, {"project/u.parquet": "1", "u.parquet": "1"})
    monkeypatch.chdir(tmp_path)
    files = sent(bundle(str(project.config), ["tune.space={data.train: {grid: [u.parquet]}}"]), tmp_path)
    assert "project/u.parquet" in files and "u.parquet" not in files


@pytest.mark.parametrize("weights", ["earlier", "earlier/checkpoints/step-1"])
def test_large_data_and_runs_stay_even_when_named_and_keep_their_paths(tmp_path, weights):
    project = Project(tmp_path, **LEVEL, init_from=weights)
    write(tmp_path, {"earlier/run.json": "{}", "earlier/config.yaml": "", "earlier/checkpoints/step-1/weights.pt": ""})
    with open(tmp_path / "t.parquet", "wb") as table:
        table.truncate(upload_files.INPUT_BYTES + 1)
    work = bundle(str(project.config), [])
    assert sent(work, tmp_path) == {"run.yaml", "samples.py"}
    assert [note.partition(":")[0] for note in work.notes] == ["data.train", "init_from"]
    for key, name in (("data.train", "t.parquet"), ("init_from", weights), ("dir", "out")):
        assert f'{key}="{tmp_path / name}"' in work.command


@pytest.mark.processes
def test_a_job_needs_none_of_the_senders_files_and_resumes_from_another_working_directory(tmp_path, monkeypatch):
    home, label = tmp_path / "laptop", "it's $(touch pwned) `x` é"
    files = {"lib/scaled.py": SCALED, "lib/layers/scale.py": "FACTOR = 10", "lib/more.txt": "0.5", "here/o.txt": "100"}
    task = {"use": "../lib/scaled.py:Scaled", "offset": "overridden", "label": "overridden"}
    jobs = []
    for steps in (2, 3):
        write(home, files | {"data/part-1.csv": "v\n2\n2\n"})
        Project(home / "my conf", **LEVEL | {"task": task, "data": {"train": str(home / "data" / "*.csv")}})
        git(home, "init", "-q")
        git(home, "add", "lib/more.txt")
        monkeypatch.chdir(home / "here")
        overrides = ["task.offset=o.txt", f'task.label="{label}"', f"dir={tmp_path / 'out'}", f"steps={steps}"]
        jobs.append(bundle("../my conf/run.yaml", overrides))
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(home)

    succeeded(run_as_job(jobs[0], tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    assert "Resuming at step 2" in output(succeeded(run_as_job(jobs[1], tmp_path / "second")))
    succeeded(run_as_job(bundle(str(tmp_path / "out"), ["steps=4"]), tmp_path / "third"))

    run = distrain.open(tmp_path / "out")
    assert run.step == 4 and [change["key"] for change in run.changes] == ["steps", "steps"]
    assert {line["metrics"]["loss"] for line in run.records} == {2 * 10 + 100 + len(label) + 0.5}
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.processes
def test_a_secret_override_reaches_the_job_but_not_its_command(tmp_path):
    secret = "made-up-key-4711"
    project = Project(tmp_path / "p", **LEVEL | {"task": "keyed.py:Keyed"}).table(v=[1.0])
    write(project.folder, {"keyed.py": "from samples import Level\ndef Keyed(api_key):\n    return Level()"})
    overrides = [f"task.api_key={secret}", "steps=1"]
    work = bundle(str(project.config), overrides)
    assert secret not in work.command + bundle("/shared/run", overrides).command
    assert {
        entry.external_attr >> 16 & 0o77
        for entry in zipfile.ZipFile(io.BytesIO(work.archive)).filelist
        if not entry.is_dir()
    } == {0}
    succeeded(run_as_job(work, tmp_path / "job"))
    assert (project.open().step, project.open().config.task.args) == (1, {"api_key": secret})


def test_keys_in_a_submitted_folders_url_are_not_in_the_jobs_command():
    url = "s3://made-up-id:made-up-key-4711@bucket/run"
    work = bundle(url, [])
    assert "made-up-key" not in work.command
    assert url in zipfile.ZipFile(io.BytesIO(work.archive)).read("overrides.json").decode()


@pytest.mark.parametrize("override", ["cluster.address=head:6379", "cluster.include=[vocab.txt]"])
def test_an_override_that_a_job_would_ignore_is_refused(override):
    with pytest.raises(distrain.InputError, match=override.partition("=")[0]):
        bundle("/shared/run", [override])


@pytest.fixture
def packages(monkeypatch):
    """With the archive itself in place of Ray's reference to it."""
    monkeypatch.setattr(ray, "put", lambda content: content)
    monkeypatch.setattr(ray, "get", lambda content: content)
    return package.PackageCache()


def test_a_worker_uses_shared_files_where_they_are(packages, tmp_path):
    config = load_config(Project(tmp_path / "p", **LEVEL).table(v=[1.0]).config)
    assert packages.get(config).unpack(str(tmp_path / "copies")).config(config) is config
    assert not (tmp_path / "copies").exists()


def test_a_worker_with_other_code_at_that_path_gets_the_drivers(packages, tmp_path):
    project = Project(tmp_path / "p", **LEVEL).table(v=[1.0])
    write(project.folder, {"images/1.png": "not sent"})
    config, original = load_config(project.config), (project.folder / "samples.py").read_text()
    packages.get(config)
    (project.folder / "samples.py").write_text("edited since the start")
    arrived = packages.get(config).unpack(str(tmp_path / "copies")).config(config)
    code = type(tmp_path)(arrived.task.use.rpartition(":")[0])
    assert code.read_text() == original and (code.parent / "images" / "1.png").read_text() == "not sent"
    assert (arrived.data, arrived.dir) == (config.data, config.dir)


def test_after_an_edit_a_worker_still_finds_its_hosts_files_in_folders_that_were_sent_in_part(packages, tmp_path):
    project = Project(tmp_path / "p", **LEVEL).table(v=[1.0])
    write(project.folder, {"images/README.md": "", "lib/a.py": ""})
    git(project.folder, "init", "-q")
    git(project.folder, "add", ".")
    write(project.folder, {"images/1.png": "not sent", "lib/vocab.txt": "not sent"})
    packed = packages.get(load_config(project.config))
    (project.folder / "samples.py").write_text("edited since the start")
    copy = type(tmp_path)(packed.unpack(str(tmp_path / "copies")).folder(str(project.folder)))
    assert copy != project.folder
    assert (copy / "images/1.png").read_text() == (copy / "lib/vocab.txt").read_text() == "not sent"


def test_a_hosts_own_files_do_not_join_an_input_that_was_sent(packages, tmp_path):
    project = with_path_argument(tmp_path / "p", "texts")
    write(project.folder, {"texts/en/new.txt": "1"})
    config = preflight.check_code(load_config(project.config))
    packed = packages.get(config)
    (project.folder / "texts/en/new.txt").rename(project.folder / "texts/en/stale.txt")
    arrived = packed.unpack(str(tmp_path / "copies")).config(config).task.args["notes"]
    assert os.listdir(os.path.join(arrived, "en")) == ["new.txt"]


def test_a_worker_finds_what_the_driver_prepared_from_a_table_that_was_sent(packages, tmp_path):
    project = Project(tmp_path / "p", **LEVEL | {"data": {"train": "t.csv"}})
    write(project.folder, {"t.csv": "v\n" + "".join(f"{row}.25\n" for row in range(200_000))})
    config, cache = preflight.check_code(load_config(project.config)), Location(str(tmp_path / "cache"))
    data.prepare(config, cache)
    packed, expected = packages.get(config), data.open_train(config, cache)
    assert cache.names(), "this table is long enough to be converted"
    shutil.rmtree(project.folder)
    found = data.open_train(packed.unpack(str(tmp_path / "copies")).config(config), cache)
    assert (found.rows, found.fingerprint) == (200_000, expected.fingerprint)


def test_what_is_not_sent_is_asked_of_each_worker(packages, tmp_path, monkeypatch):
    monkeypatch.setattr(upload_files, "INPUT_BYTES", 10)
    tables = {"train": "t.parquet", "valid": "s3://bucket/valid"}
    project = Project(tmp_path, **LEVEL | {"data": tables}).table(v=[1.0])
    needs = packages.get(load_config(project.config)).needs
    assert needs == {"data.train": str(tmp_path / "t.parquet"), "data.valid": "s3://bucket/valid"}


def test_data_that_a_host_lacks_is_named(tmp_path):
    package.check_inputs({"data.train": str(tmp_path / "**" / "*.parquet"), "data.valid": str(tmp_path)})
    with pytest.raises(distrain.InputError, match=f"data.valid: {HOST} does not see .*/gone/.*every host mounts"):
        package.check_inputs({"data.valid": str(tmp_path / "gone" / "*.parquet")})


@pytest.mark.processes
def test_data_in_an_object_store_is_looked_for_too(s3):
    Location(f"{s3}/table/part-0.csv").write(b"v\n1\n")
    package.check_inputs({"data.train": f"{s3}/table", "data.valid": f"{s3}/table/*.csv"})
    with pytest.raises(distrain.InputError, match=f"data.train: {HOST} does not see s3://"):
        package.check_inputs({"data.train": f"{s3}/other"})
