"""`distrain submit` against a stand-in for Ray's dashboard, for what a real one will not do on demand."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from importlib import metadata

import pytest
from aiohttp import web
from kit import Project, cli, output, succeeded

SECRET = "made-up-key-5150"


class StandIn:
    """It drops the line in the middle of the log, answers once as a gateway would, and then ends the job."""

    def __init__(self):
        self.version, self.submitted, self.tails, self.gateway_failures = metadata.version("ray"), [], 0, 1
        self.authorization = "Bearer right"
        self.log = "one\ntwo\nthree\n"
        self.ending = {"status": "SUCCEEDED", "driver_exit_code": 0, "driver_agent_http_address": "somewhere"}

    async def answer(self, request):
        path = request.match_info["path"]
        if (given := request.headers.get("Authorization", "")) != self.authorization:
            return web.Response(status=403 if given and self.authorization else 401)
        if path == "version":
            return web.json_response({"ray_version": self.version})
        if path.startswith("packages/"):
            return web.Response()
        if request.method == "POST":
            self.submitted.append(await request.json())
            return web.json_response(dict.fromkeys(["job_id", "submission_id"], self.submitted[-1]["submission_id"]))
        if path.endswith("/logs/tail"):
            self.tails += 1
            line = web.WebSocketResponse()
            await line.prepare(request)
            await line.send_str("one\ntw" if self.tails == 1 else "one\ntwo\n")
            return line
        if path.endswith("/logs"):
            return web.json_response({"logs": self.log})
        if self.tails and self.gateway_failures:
            self.gateway_failures -= 1
            return web.Response(status=502)
        details = self.ending if self.tails >= 2 else {"status": "RUNNING"}
        return web.json_response({"type": "SUBMISSION", "entrypoint": "distrain"} | details)


@pytest.fixture
def dashboard(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "right")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    stand_in, app, loop = StandIn(), web.Application(), asyncio.new_event_loop()
    app.router.add_route("*", "/api/{path:.*}", stand_in.answer)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    stand_in.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield stand_in
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


@pytest.fixture
def config(tmp_path):
    return Project(tmp_path, task="samples.py:Level", data={"train": "t.csv"}, steps=1, batch_size=1).config


def refused(done):
    assert done.returncode == 2 and "Traceback" not in output(done), output(done)
    assert SECRET not in output(done)
    return done.stderr


@pytest.mark.processes
def test_the_log_is_printed_once_across_a_dropped_line_and_the_jobs_status_is_returned(dashboard, config):
    dashboard.ending |= {"status": "FAILED", "driver_exit_code": 2}
    done = cli("submit", config, "--address", dashboard.url)
    assert (done.returncode, done.stdout) == (2, "one\ntwo\nthree\n")


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ({"status": "STOPPED"}, 143, "Submit it again"),
        ({"status": "FAILED", "driver_exit_code": -9}, 137, "killed by signal 9"),
        ({"status": "FAILED", "message": f"pip failed: KEY={SECRET} https://me:pw@index"}, 1, "KEY=*** https://***@"),
        (
            {"status": "FAILED", "message": 'No env.\n  File "pip.py", line 1\n    run()\nError: pip\n    no timm'},
            1,
            "No env.\nError: pip\n    no timm",
        ),
    ],
)
@pytest.mark.processes
def test_each_other_ending_is_explained(dashboard, config, ending, status, words):
    dashboard.ending, dashboard.tails, dashboard.gateway_failures = ending, 2, 0
    done = cli("submit", config, "--address", dashboard.url, "--env", f"KEY={SECRET}")
    assert done.returncode == status and words in done.stderr and SECRET not in output(done)


@pytest.mark.processes
def test_a_detached_job_carries_requirements_and_variables_and_the_sender_needs_no_torch(
    dashboard, config, monkeypatch
):
    monkeypatch.setenv("KEY", SECRET)
    monkeypatch.setenv("RAY_ADDRESS", f"{dashboard.url}/another-cluster")
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"{dashboard.url}/yet-another")
    (config.parent / ".netrc").write_text("machine 127.0.0.1 login me password made-up\n")
    (config.parent / "requirements.txt").write_text("# models\neinops==0.8  # pinned\n\ntimm\n")
    program = "import sys; sys.modules['torch'] = None; import distrain.cli; distrain.cli.main()"
    words = ["--address", dashboard.url, "--detach", "--env", "KEY", "--env=A=b=c", "--requirements=requirements.txt"]
    command = [sys.executable, "-c", program, "submit", config, *words]
    done = succeeded(subprocess.run(command, cwd=config.parent, capture_output=True, text=True))
    [job] = dashboard.submitted
    assert job["runtime_env"]["pip"]["packages"] == ["einops==0.8", "timm"]
    assert job["runtime_env"]["env_vars"].items() >= {"KEY": SECRET, "A": "b=c"}.items()
    assert SECRET not in job["entrypoint"] + output(done)
    assert f"ray job stop --address {dashboard.url} {job['submission_id']}" in done.stderr and not dashboard.tails


@pytest.mark.processes
def test_a_job_that_fails_for_a_file_that_stayed_is_told_how_to_send_it(dashboard, config):
    (config.parent / "vocab.txt").write_text("a")
    dashboard.ending |= {"status": "FAILED", "driver_exit_code": 1}
    dashboard.log, dashboard.tails, dashboard.gateway_failures = "OSError: cannot load /job/files/vocab.txt\n", 2, 0
    done = cli("submit", config, "--address", dashboard.url, cwd=config.parent)
    assert done.stderr.endswith("Not sent to the cluster: vocab.txt. To send a file, name it in cluster.include.\n")


@pytest.mark.processes
def test_a_cluster_that_takes_no_token_is_sent_none_and_refuses_one(dashboard, config, monkeypatch):
    dashboard.authorization = ""
    assert "set RAY_AUTH_MODE=disabled" in refused(cli("submit", config, "--address", dashboard.url))
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    done = succeeded(cli("submit", config, "--address", dashboard.url))
    assert done.stdout == "one\ntwo\nthree\n" and "INFO" not in done.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "needs an auth token"),
        ({"RAY_AUTH_TOKEN": SECRET}, "refused the auth token"),
        ({"RAY_AUTH_TOKEN": f"{SECRET}\nmore"}, "must be one line of ASCII"),
        ({"RAY_AUTH_TOKEN_PATH": "gone"}, "cannot read Ray's auth token from gone"),
    ],
)
@pytest.mark.processes
def test_each_fault_of_the_token_is_named(dashboard, config, monkeypatch, variables, message):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert message in refused(cli("submit", config, "--address", dashboard.url, env=os.environ | variables))


@pytest.mark.processes
def test_a_server_that_is_no_dashboard_is_named(dashboard, config):
    assert "is not Ray's dashboard" in refused(cli("submit", config, "--address", f"{dashboard.url}/other"))


@pytest.mark.processes
def test_another_ray_is_refused_before_anything_is_sent(dashboard, config):
    dashboard.version = "2.40.0"
    assert "runs Ray 2.40.0" in refused(cli("submit", config, "--address", dashboard.url))
    assert not dashboard.submitted


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env", "NO_SUCH_VARIABLE"], "NO_SUCH_VARIABLE is not set here"),
        (["--env", f"={SECRET}"], "expected NAME"),
        (["--requirements", "gone.txt"], "cannot read gone.txt"),
        (["--address", f"http://me:{SECRET}@127.0.0.1:1"], "must not hold a user or a password"),
        (["--address", "ray://127.0.0.1:10001"], "expected the URL of Ray's dashboard"),
        (["batch_sise=3"], "did you mean batch_size"),
    ],
)
@pytest.mark.processes
def test_bad_input_is_refused_before_anything_is_sent(dashboard, config, words, message):
    assert message in refused(cli("submit", config, "--address", dashboard.url, *words))
    assert not dashboard.submitted


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
@pytest.mark.processes
def test_an_address_where_no_dashboard_answers_is_refused_quickly(config, listens, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address, began = f"127.0.0.1:{port.getsockname()[1]}", time.monotonic()
        assert f"cannot reach Ray at http://{address}" in refused(cli("submit", config, "--address", address))
    assert time.monotonic() - began < 30


@pytest.mark.processes
def test_a_driver_whose_cluster_does_not_answer_is_refused_and_leaves_no_folder(config):
    (config.parent / "t.csv").write_text("v\n1\n")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        message = refused(cli("train", config, "cluster.workers=1", f"cluster.address={address}", timeout=120))
    assert f"cannot join the Ray cluster at {address}" in message and not (config.parent / "out").exists()
