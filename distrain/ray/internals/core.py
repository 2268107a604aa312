"""The private parts of Ray's core that distrain uses: the cluster's state, an embedded Ray's start, and its logs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ray._private import node, ray_constants, ray_logging, services, state, utils, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

# For `ray.init`.
LEAN_SYSTEM_CONFIG = {
    "enable_worker_prestart": False,  # such workers lack the job's variables, so nothing would ever run in them
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "worker_niceness": 0,  # at Ray's 15, any other busy program starves the training
}


def draining_nodes() -> set[str]:
    """Nodes that have had notice to go, as a spot instance gets."""
    return set(state.state.get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    """By node. The public call gives only the cluster's sum."""
    return dict(state.available_resources_per_node())


def has_autoscaler() -> bool:
    """Whether KubeRay or Ray's launcher runs the hosts, which they mark with an instance's id.

    Their autoscalers do not say what they could start: nothing in Ray 2.61 fills in `get_cluster_config`.
    """
    nodes = worker.global_worker.gcs_client.get_all_node_info()  # type: ignore[attr-defined]
    return any(each.instance_id for each in nodes.values())


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def without_cluster_services() -> Iterator[None]:
    """Starts no autoscaler and no API server, and the node's agent in its minimal form. `ray.init` has no such options.

    Each is a Python process whose imports the first step would wait for.
    """
    with (
        _replaced(node.Node, "start_monitor", lambda self: None),
        _replaced(node.Node, "start_api_server", lambda self, **options: None),
        _replaced(utils, "get_dashboard_dependency_error", lambda: ImportError("an embedded Ray has no dashboard")),
    ):
        yield


def on_loopback() -> contextlib.AbstractContextManager[None]:
    """Makes Ray take the loopback address. Otherwise it finds its address by routing towards a public one.

    There is an environment variable for this, but Ray reads it only when it is imported.
    """
    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def in_own_sessions() -> contextlib.AbstractContextManager[None]:
    """Starts Ray's daemons outside the driver's process group, where a SIGTERM would end them before it could save.

    Only on Linux, where the kernel ends them with the driver; elsewhere Ray relies on the group for that.
    """
    if sys.platform != "linux":
        return contextlib.nullcontext()
    return _replaced(services, "ConsolePopen", functools.partial(services.ConsolePopen, start_new_session=True))


def divert_worker_logs(write: Callable[[str], None]) -> None:
    """Replace the handler that prints other processes' output on the driver's console."""

    def handle(batch: dict[str, Any]) -> None:
        if batch.get("pid") == "autoscaler":
            return  # its whole status, every few seconds
        who = f"{batch.get('actor_name') or 'process'} {batch.get('pid')} on {batch.get('ip')}"
        write("".join(f"({who}) {line}\n" for line in batch["lines"]))

    ray_logging.global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
    ray_logging.global_worker_stdstream_dispatcher.add_handler("ray_print_logs", handle)


def forget_auth_token() -> None:
    """Ray keeps the first token that it loads, but each embedded Ray has its own."""
    AuthenticationTokenLoader.instance().reset_cache()


def notices_diverted(write: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Takes Ray's notices, of a dead host for one, which it prints past the handler that other output goes through."""

    def handle(data: dict[str, Any], ignore_prefix: bool) -> None:
        write("".join(f"({data.get('pid')}) {line}\n" for line in data["lines"]))

    return _replaced(worker, "print_to_stdstream", handle)
