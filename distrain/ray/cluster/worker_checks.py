"""What each worker checks before its first step. It must not import torch, whose absence it may have to report."""

import contextlib
import socket
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from typing import Any

from distrain.errors import HostError
from distrain.ray.upload.files import WAS_SENT
from distrain.runs import lease
from distrain.storage import Location

Address = tuple[str, int]
Gather = Callable[[str, Any], list[Any]]
LIBRARIES = ("torch", "numpy", "pyarrow")  # Ray refuses another Ray or Python itself
CONNECT_SECONDS = 15.0


def versions() -> dict[str, str]:
    """This host's libraries, by name. distrain is among them only where it was not sent by the driver."""
    found = {}
    for name in LIBRARIES if WAS_SENT else (*LIBRARIES, "distrain"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def check_versions(drivers: Mapping[str, str]) -> None:
    """Refuses another minor release than the driver's. Another build will do: the driver's torch often lacks CUDA."""
    own, host = versions(), socket.gethostname()
    for name, version in drivers.items():
        must_match = name in own or name in LIBRARIES
        if must_match and own.get(name, "").split(".")[:2] != version.split(".")[:2]:
            has = f"{name} {own[name]}" if name in own else f"no {name}"
            fix = f"install {name}=={version.partition('+')[0]} there, or start every host from the same image"
            raise HostError(f"{host} has {has}, and the driver has {name} {version}; {fix}")


def fault_of_host(drivers: Mapping[str, str], folder: Location, token: str) -> str:
    """What a worker here would find wrong with its libraries or with `dir`, if anything."""
    try:
        check_versions(drivers)
        lease.probe(folder, token, "a worker")
    except HostError as error:
        return str(error)
    return ""


def check_peers(own: str, gather: Gather) -> None:
    """Refuses a group in which one host cannot connect to another.

    `own` is this worker's IP address. `gather` gives every worker's value, once all have brought theirs.
    """
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    with socket.create_server((own, 0), family=family, backlog=4096) as server:
        listeners = gather("listeners", (socket.gethostname(), server.getsockname()[:2]))
        others = {address[0]: (host, address) for host, address in listeners if address[0] != own}
        # A worker that has died brings nothing to this round, so its silence is never blamed on the network.
        problems = gather("connections", _connection_problem(others.values())) if others else []
    if problem := next(filter(None, problems), None):
        raise HostError(problem)


def _connection_problem(listeners: Iterable[tuple[str, Address]]) -> str:
    for host, address in listeners:
        try:
            socket.create_connection(address, CONNECT_SECONDS).close()
        except OSError as error:
            return (
                f"{socket.gethostname()} cannot reach {host} at {address[0]}, port {address[1]} "
                f"({error.strerror or error}); workers talk to each other on any TCP port, so allow that between "
                "them, or start Ray with --node-ip-address on a network that they share"
            )
    return ""
