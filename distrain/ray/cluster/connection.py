"""Which Ray a driver uses: one that the program has started, a running cluster, or an embedded one."""

import contextlib
import ipaddress
import json
import math
import os
import socket
from collections.abc import Iterator
from typing import Any

import ray

from distrain.config.sections.cluster import Cluster
from distrain.errors import InputError
from distrain.installed import PACKAGE
from distrain.ray.cluster import embedded, logs
from distrain.ray.internals.core import divert_worker_logs, notices_diverted
from distrain.ray.upload import files, package
from distrain.storage import Location

CONNECT_SECONDS = 5.0
TUNE_SETTINGS = {"RAY_CHDIR_TO_TRIAL_DIR": "0"}


def address_of(cluster: Cluster) -> str | None:
    address = cluster.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


@contextlib.contextmanager
def connected(cluster: Cluster, log: Location, groups: int = 1) -> Iterator[None]:
    """Has Ray up, with its output in `log`. An embedded Ray is sized for `groups` worker groups at once."""
    settings = {name: os.environ.get(name, value) for name, value in TUNE_SETTINGS.items()}
    with logs.diverted(log) as write, embedded.environment(settings), contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if address := address_of(cluster):
                stack.enter_context(_attached(address))
            else:
                stack.enter_context(embedded.running(math.ceil(groups * cluster.places * cluster.cpus)))
            divert_worker_logs(write)
            stack.enter_context(notices_diverted(write))
        if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:  # or no other host could join
            stack.enter_context(package.uploading())
        yield


@contextlib.contextmanager
def _attached(address: str) -> Iterator[None]:
    failure = f"cannot join the Ray cluster at {address} (from cluster.address or RAY_ADDRESS)"
    elsewhere = "from outside the cluster, use `distrain submit`"
    if "://" in address:
        raise InputError(f"{failure}: expected the head's HOST:PORT, or auto; for a URL, use `distrain submit`")
    if problem := _why_unreachable(address):
        raise InputError(f"{failure}: {problem}; give the head's HOST:PORT, usually port 6379, or {elsewhere}")
    try:
        ray.init(address=address, configure_logging=False, runtime_env=_with_distrain())
    except ray.exceptions.AuthenticationError:
        fix = "`ray get-auth-token` on the head prints the one to put in ~/.ray/auth_token or RAY_AUTH_TOKEN"
        other = "if the cluster takes none, set RAY_AUTH_MODE=disabled"
        raise InputError(f"{failure}: the auth token is missing or wrong; {fix}; {other}") from None
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"{failure}: {error}\nThis must run on one of the cluster's hosts; {elsewhere}.") from None
    try:
        yield
    finally:
        ray.shutdown()


def _why_unreachable(address: str) -> str:
    """Why nothing answers there, if that is so. Ray itself would go on trying for minutes."""
    if address == "auto":
        return ""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        return "that is not an address"
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error)
    return ""


def _with_distrain() -> dict[str, Any] | None:
    """Has every host run the driver's own distrain. A job may have seen to that, and Ray refuses a field set twice."""
    of_job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    return None if files.WAS_SENT or of_job.get("py_modules") else {"py_modules": [PACKAGE]}
