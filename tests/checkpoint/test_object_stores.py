"""An object store that is busy, large uploads, and Azure. All servers are the tests' own, on loopback."""

import base64
import contextlib
import gc
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import threading
import uuid

import pytest
from kit import assert_same_run, fragile, wait_until
from pyarrow import fs

import distrain
from distrain import outages, storage, uploads
from distrain.hub import commits
from distrain.runs import lease
from distrain.storage import Location

pytestmark = pytest.mark.processes
MB = 1 << 20
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Relay(http.server.BaseHTTPRequestHandler):
    """Passes requests on to moto, but answers 503 to those for which the server's `refuses` is true."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def body(self):
        """As it was sent, in chunks or not."""
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = [self.rfile.readline()]
        while size := int(parts[-1], 16):
            parts += [self.rfile.read(size + 2), self.rfile.readline()]
        return b"".join([*parts, self.rfile.readline()])

    def relay(self):
        body = self.body()
        if self.server.refuses(self.command, self.path):
            self.server.refused += 1
            status, headers, content = 503, {"Content-Length": len(SLOW_DOWN)}, SLOW_DOWN
        else:
            self.server.received += len(body)
            moto = http.client.HTTPConnection(self.server.moto)
            moto.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = moto.getresponse()
            status, headers, content = answer.status, dict(answer.getheaders()), answer.read()
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def lead_urls_to(client, scheme, monkeypatch):
    def filesystem(root, pid):
        return (client, root.removeprefix(scheme)) if root.startswith(scheme) else others(root, pid)

    others = storage._filesystem
    monkeypatch.setattr(storage, "_filesystem", filesystem)


@pytest.fixture
def relay(s3, moto_server, monkeypatch):
    monkeypatch.setattr(outages, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(outages, "LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(commits, "RETRY_SECONDS", 0.05)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.moto, server.refuses = moto_server.removeprefix("http://"), lambda method, path: False
        server.refused = server.received = 0
        once = fs.AwsStandardS3RetryStrategy(max_attempts=1)  # the client's own tries would take seconds
        client = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{server.server_port}", retry_strategy=once)
        lead_urls_to(client, "s3://", monkeypatch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_training_goes_on_through_an_outage_and_ends_as_if_there_were_none(tmp_path, s3, relay):
    settings = {"checkpoint": {"every": 4, "keep": 1}, "data": {"train": {"use": "samples.py:Noisy", "rows": 36}}}
    calm, hit = fragile(tmp_path / "a", **settings), fragile(tmp_path / "b", dir=f"{s3}/run", **settings)
    refusals = {"step-4/manifest.json": 3, "step-8/weights": 3, "step-10/manifest.json": 3}

    def refuses(method, path):
        steps = (hit.folder / "seen").read_text() if (hit.folder / "seen").exists() else ""
        if "\n1 " in steps and "\n7 " not in steps:  # all is refused, until training has come this far without it
            return True
        for name, left in refusals.items():
            if method in ("PUT", "POST") and name in path and left:
                refusals[name] -= 1
                return True
        return False

    relay.refuses = refuses
    run = hit.train()
    assert not any(refusals.values())
    assert_same_run(calm.train(), run)
    assert (Location(run.dir) / "checkpoints").names() == sorted(os.listdir(calm.dir / "checkpoints"))


def test_an_outage_that_lasts_fails_the_run_and_it_can_be_resumed(tmp_path, s3, relay, monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.2)
    project = fragile(tmp_path, dir=f"{s3}/run", steps=2)
    relay.refuses = lambda method, path: method in ("PUT", "POST") and "step-2/manifest" in path
    with pytest.raises(distrain.RunFailed, match=r"cannot write.*SLOW_DOWN"):
        project.train()
    assert project.train().attempts[-1]["step"] == 1


def test_a_refusal_or_a_wrong_address_is_not_waited_for():
    def fail(message):
        tries.append(message)
        raise OSError(message)

    tries = []
    for message in ("AWS Error ACCESS_DENIED during PutObject", "AWS Error NETWORK_CONNECTION: curlCode: 7"):
        with pytest.raises(OSError, match=message):
            outages.patiently("s3://never-reached", lambda message=message: fail(message))
    assert len(tries) == 2


def test_a_store_that_has_used_up_the_time_is_not_waited_for_again_until_it_answers(s3, relay, monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 1.0)
    file, waits = Location(s3) / "file", []
    for is_down in (True, True, False, True):
        relay.refuses, waited = (lambda method, path, is_down=is_down: is_down), threading.Event()
        with pytest.raises(outages.Outage) if is_down else contextlib.nullcontext():
            file.retrying(file.exists, on_wait=waited.set)
        waits.append(waited.is_set())
    assert waits == [True, False, False, True]


def test_an_upload_holds_no_more_than_its_window_and_is_begun_again_after_an_outage(s3, relay, monkeypatch):
    monkeypatch.setattr(uploads, "WINDOW_BYTES", 10 * MB)
    file, block, ahead = Location(s3) / "large", os.urandom(5 * MB), []
    relay.refuses = lambda method, path: "partNumber=2" in path and not relay.refused

    def upload():
        before = relay.received
        with file.create() as stream:
            for _ in range(7):
                stream.write(block)
                ahead.append(stream.tell() - (relay.received - before))

    file.retrying(upload)
    assert relay.refused and max(ahead) < 10 * MB and file.read() == 7 * block


def assert_whole_or_not_at_all(file):
    file.write(b"earlier")
    for size in (10, 11 * MB):
        with pytest.raises(KeyError), file.create() as stream:
            stream.write(bytes(size))
            assert file.read() == b"earlier"
            raise KeyError
        del stream
        gc.collect()
        assert file.read() == b"earlier" and file.parent.names() == [file.name]


def test_an_upload_that_fails_leaves_the_earlier_file(s3):
    assert_whole_or_not_at_all(Location(s3) / "folder" / "file")


def test_a_file_that_s3_cannot_take_is_refused_with_a_remedy(s3, monkeypatch):
    monkeypatch.setattr(uploads, "S3_FILE_BYTES", 10)
    with pytest.raises(OSError, match="write it to a disk"):
        (Location(s3) / "file").write(bytes(11))
    assert not Location(s3).names()


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    """A client of Azurite (`npm install -g azurite`), with a made-up account."""
    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    key = base64.b64encode(b"made-up-keys").decode()
    options = ["--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence", "--silent"]
    command = ["azurite-blob", *options, "--skipApiVersionCheck", "--disableTelemetry"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"madeup:{key}"}
    with subprocess.Popen(command, env=environment, cwd=tmp_path_factory.mktemp("azurite")) as server:
        try:
            wait_until(lambda: server.poll() is not None or not socket.socket().connect_ex(("127.0.0.1", port)))
            address = {f"{kind}_storage_authority": f"127.0.0.1:{port}" for kind in ("blob", "dfs")}
            yield fs.AzureFileSystem(
                "madeup", account_key=key, blob_storage_scheme="http", dfs_storage_scheme="http", **address
            )
        finally:
            server.kill()


@pytest.fixture
def azure(azurite, monkeypatch):
    """A new container. Its URLs lead to that client, as one made from a URL would look for Azure's own credentials."""
    lead_urls_to(azurite, "abfs://", monkeypatch)
    azurite.create_dir(container := f"c{uuid.uuid4().hex}")
    return Location(f"abfs://{container}")


def test_on_azure_a_file_is_whole_while_it_is_replaced(azure):
    file = azure / "folder" / "file"
    assert_whole_or_not_at_all(file)
    file.write(content := os.urandom(11 * MB))
    assert file.read() == content


def test_a_run_on_azure_keeps_its_lease_and_resumes_exactly(tmp_path, azure, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)  # so that most looks at the lease meet a renewal
    settings = {"steps": 5, "checkpoint": {"every": 3}}
    project = fragile(tmp_path / "b", {"at": [4]}, dir=str(azure / "run"), **settings)
    with pytest.raises(KeyError):
        project.train()
    (left_by_a_kill := azure / "run" / "checkpoints" / ".file.0123abcd.tmp").write(b"")
    assert_same_run(fragile(tmp_path / "a", **settings).train(), project.train())
    assert not left_by_a_kill.exists()
