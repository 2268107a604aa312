"""What distrain needs of Ray 2.61 and its public API does not offer. Check each of these before allowing a new Ray."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ray._private import ray_constants, ray_logging, services, state
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.torch.torch_trainer import TorchTrainer

from distrain.ray.workers.backend import AskDriver, NoDatasets


class Trainer(TorchTrainer):
    """Without the placement group cleaner: a detached actor that, with no dashboard, outlives a killed driver for ever.

    It is not needed, since Train's controller ends only with the driver, and the driver's reservations end with it.
    """

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        unwanted = PlacementGroupCleanerCallback | DatasetsCallback
        return [NoDatasets(), *(callback for callback in callbacks if not isinstance(callback, unwanted))]

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        policy = AskDriver(str(self.run_config.storage_path))
        return super()._initialize_and_run_controller(**parts | {"failure_policy": policy})


def draining_nodes() -> set[str]:
    """Nodes that have had notice to go, as a spot instance gets."""
    return set(state.state.get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    return dict(state.available_resources_per_node())


def may_grow() -> bool:
    """Whether KubeRay or Ray's launcher runs the hosts, which they mark with an instance's id.

    Their autoscalers do not say what they could start: nothing in Ray 2.61 fills in `get_cluster_config`.
    """
    from ray._private.worker import global_worker

    nodes = global_worker.gcs_client.get_all_node_info()  # type: ignore[attr-defined]
    return any(node.instance_id for node in nodes.values())


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Otherwise Ray finds its address by routing towards a public one. It reads the variable for this at import."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


@contextlib.contextmanager
def in_own_sessions() -> Iterator[None]:
    """Ray's daemons would share the driver's process group, and a SIGTERM to that would end them before it could save.

    Only on Linux, where the kernel ends them with the driver; elsewhere Ray relies on the group for that.
    """
    before = services.ConsolePopen
    if sys.platform == "linux":
        services.ConsolePopen = functools.partial(before, start_new_session=True)  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        services.ConsolePopen = before  # type: ignore[misc]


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


def session_folder() -> str:
    """On this host. What is put there goes when Ray's own files do."""
    from ray._private.worker import global_worker

    return str(global_worker.node.get_session_dir_path())


@contextlib.contextmanager
def notices_diverted(write: Callable[[str], None]) -> Iterator[None]:
    """Ray prints its notices, of a dead host for one, past the handlers that other output goes through."""
    from ray._private import worker

    def handle(data: dict[str, Any], ignore_prefix: bool) -> None:
        write("".join(f"({data.get('pid')}) {line}\n" for line in data["lines"]))

    before, worker.print_to_stdstream = worker.print_to_stdstream, handle
    try:
        yield
    finally:
        worker.print_to_stdstream = before


def pardon(scheduler: Any, trial: Any) -> None:
    """Median stopping asserts that it never hears again from a trial that it has judged, even in a retelling."""
    getattr(scheduler, "_stopped_trials", set()).discard(trial)


def remind_pbt(scheduler: Any, trial: Any, result: dict[str, Any]) -> None:
    """Give PBT a trial's last score from before a restart, without its acting on it."""
    if scheduler._metric in result and scheduler._time_attr in result:
        state, when = scheduler._trial_state[trial], result[scheduler._time_attr]
        scheduler._save_trial_state(state, when, result, trial)
        state.last_perturbation_time = when - when % scheduler._perturbation_interval
