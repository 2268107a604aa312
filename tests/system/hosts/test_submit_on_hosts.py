"""`distrain submit` from a machine that is outside the cluster, and alone has the user's files."""

import re
import signal
import subprocess

import pytest
import torch
from hostkit import HEAD, Paced, cluster
from kit import COMMAND, Project, cli, output, seen, succeeded, wait_until

import distrain

pytestmark = [pytest.mark.ray, pytest.mark.hosts]
URL = f"http://{HEAD}:8265"
SECRET = "made-up-key-5150"


@pytest.fixture(scope="module")
def some_hosts():
    with cluster(2, HEAD_ARGS=f"--include-dashboard=true --dashboard-host={HEAD}") as hosts:
        subprocess.run(["ip", "addr", "add", "10.77.0.1/24", "dev", "br0"], check=True)
        yield hosts


@pytest.fixture
def hosts(some_hosts, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(some_hosts.folder / "token"))
    return some_hosts


def submit(*words, **options):
    return cli("submit", *words, "--address", URL, timeout=200, **options)


def test_a_job_outlives_its_sender_saves_when_stopped_and_resumes_with_new_files(hosts, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    paced = Paced(hosts.local / "my project", tmp_path / "notes", cluster={"workers": 2})
    project = paced.project
    with open(project.folder / "paced.py", "a") as code:
        code.write(f"\nimport os\nassert os.environ['API_KEY'][::-1] == {SECRET[::-1]!r}\n")
    words = [project.config, "--env", "API_KEY"]

    with open(project.folder / "log", "w") as log:
        sender = subprocess.Popen([*COMMAND, "submit", *words, "--address", URL], stdout=log, stderr=log)
    try:
        paced.hold_after(4, lambda: sender.poll() is None)
        wait_until(lambda: "step   4/120" in project.log or sender.poll() is not None)
        sender.send_signal(signal.SIGINT)
        assert sender.wait(30) == 130, project.log
        first = project.log
        stopped_in = paced.hold_after(paced.begun() + 1)
        stop = re.search(r"stop it: +(ray job stop .*)", first)[1]
        subprocess.run(
            [*stop.split(), "--no-wait"], env=hosts.environment | {"RAY_AUTH_TOKEN": hosts.token}, check=True
        )
        paced.release()
        wait_until(lambda: project.open().status != "running")
    finally:
        paced.hurry()
    assert project.open().status == "interrupted" and stopped_in < project.open().latest.step < 120

    (project.folder / "added.py").write_text("# so that the next job has another working directory\n")
    second = output(succeeded(submit(*words)))
    run = project.open()
    assert run.status == "finished" and run.changes == [] and second.count("Resuming at step") == 1
    assert "finished at step 120" in second

    unbroken = Paced(tmp_path / "unbroken", tmp_path / "unbroken").hurry()
    expected = unbroken.project.train()
    assert seen(paced) == seen(unbroken), "no step is repeated"
    torch.testing.assert_close(run.weights("latest"), expected.weights("latest"), rtol=1e-4, atol=1e-5)

    kept = [first.encode(), second.encode(), *(file.read_bytes() for file in project.dir.rglob("*") if file.is_file())]
    assert not any(secret.encode() in content for content in kept for secret in (SECRET, hosts.token))


def test_a_sweep_is_sent_with_its_table(hosts, tmp_path):
    project = Project(
        hosts.local / "sweep",
        task="samples.py:Level",
        data={"train": "t.parquet", "valid": "t.parquet"},
        steps=3,
        batch_size=2,
        optimizer={"use": "torch.optim:SGD", "lr": 1.0},
        cluster={"workers": 1},
        tune={"space": {"optimizer.lr": {"grid": [0.25, 0.5]}}, "scheduler": "none", "concurrent": 1},
    ).table(v=[1.0] * 6)
    succeeded(submit("run.yaml", f"dir={tmp_path / 'out'}", cwd=project.folder))
    trials = distrain.open(tmp_path / "out").summary()["trials"]
    weights = [distrain.open(tmp_path / "out" / trial["dir"]).weights("latest")["w"].item() for trial in trials]
    assert sorted(weights) == [-1.5, -0.75]


@pytest.mark.parametrize("sweep", [{}, {"tune": {"space": {"seed": {"grid": [1, 2]}}}}], ids=["run", "sweep"])
def test_a_dir_that_workers_do_not_share_is_refused_with_the_jobs_own_status(hosts, sweep):
    data = {"train": "t.parquet", "valid": "t.parquet"}
    settings = {"task": "samples.py:Level", "data": data, "steps": 1, "batch_size": 1, "cluster": {"workers": 1}}
    project = Project(hosts.local / f"unshared{len(sweep)}", **settings, **sweep).table(v=[1.0])
    done = submit(project.config)
    assert done.returncode == 2, output(done)
    assert re.search(r"dir: a worker on host[12] does not see .* every host mounts", done.stdout)
    assert not re.search("Training|Searching", done.stdout), "no worker has to start first"
    assert "Traceback" not in output(done)


def test_a_wrong_or_missing_token_is_refused(hosts, tmp_path, monkeypatch):
    project = Project(hosts.local / "token", task="samples.py:Level", data={"train": "t.csv"}, steps=1, batch_size=1)
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))  # a plain ray.init in another test leaves a token in the real one
    missing = submit(project.config)
    monkeypatch.setenv("RAY_AUTH_TOKEN", SECRET)
    wrong = submit(project.config)
    assert missing.returncode == 2 and "needs an auth token" in missing.stderr
    assert wrong.returncode == 2 and "refused the auth token" in wrong.stderr and SECRET not in output(wrong)
