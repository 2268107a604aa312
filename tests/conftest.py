import gc
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid

import pytest
import tiers
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A shell starts a background command, as `sealed` does, with SIGINT ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the short tests that start no Python and no Ray")
    parser.addoption("--slow", action="store_true", help="only the others")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    tiers.watch(item)
    try:
        return (yield)
    finally:
        tiers.watch(None)


def pytest_ignore_collect(collection_path, config):
    return True if config.option.quick and collection_path == tiers.SYSTEM else None


def pytest_collection_finish():
    gc.freeze()  # or each collection, in the tests and in their forks, goes through all that the tests have imported


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    import torch

    if config.option.quick or config.option.slow:
        config.hook.pytest_deselected(items=[item for item in items if tiers.is_slow(item) != config.option.slow])
        items[:] = [item for item in items if tiers.is_slow(item) == config.option.slow]
    for item in items:
        starts_ray = item.get_closest_marker("ray") or item.get_closest_marker("hosts")
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else item.path.stem))
        if (cuda := item.get_closest_marker("cuda")) and torch.cuda.device_count() < max([1, *cuda.args]):
            item.add_marker(pytest.mark.skip(reason="needs more GPUs than there are"))
        if item.get_closest_marker("hosts") and not os.environ.get("SEALED"):
            item.add_marker(pytest.mark.skip(reason="needs root, and tests/tools/sealed"))


@pytest.fixture(scope="session")
def moto_server():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert server.poll() is None, "moto did not start"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def s3(moto_server, monkeypatch):
    """The URL of a new bucket on a local server, with made-up keys in the environment."""
    keys = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (keys | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": moto_server}).items():
        monkeypatch.setenv(name, value)
    bucket = f"b{uuid.uuid4().hex[:12]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{moto_server}/{bucket}", method="PUT")).close()
    return f"s3://{bucket}"
