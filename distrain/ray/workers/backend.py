"""What Ray Train's controller is given. It unpickles these, so this module must not import torch.

Like `internals`, it leans on private parts of Ray 2.61.
"""

import gc
import importlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy

from distrain.errors import InputError
from distrain.ray.cluster import worker_checks
from distrain.storage import Location


class _SharedGpus(Backend):
    share_cuda_visible_devices = True


@dataclass
class OwnProcessGroup(BackendConfig):
    """In place of TorchConfig, as the workers form their process group themselves."""

    backend: str = "formed by the workers"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class NoDatasets(WorkerGroupCallback):
    """In place of the callback that starts an actor for Ray Data's shards with every group of workers."""

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class AskDriver(FailurePolicy):
    """The driver says whether Train replaces failed workers. The two are on one host, and speak through `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder, self._group = folder, 0

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        failures = getattr(training_failed_error, "worker_failures", None)
        if not failures:
            return FailureDecision.RAISE
        dead = sorted(rank for rank, error in failures.items() if hasattr(error, "health_check_failure"))
        found = {"dead": dead, "error": str(training_failed_error)}
        Location(self._folder, f"failure-{self._group}").write_json(found, durable=False)
        while not Path(self._folder, "end").exists():
            if Path(self._folder, f"again-{self._group}").exists():
                self._group += 1
                return FailureDecision.RETRY
            time.sleep(0.02)
        return FailureDecision.RAISE


def train_function(arguments: dict[str, Any]) -> None:
    """Each group of workers has a hub of its own, named `crew`-N."""
    groups = [
        int(name.rpartition("-")[2]) for name in ray.util.list_named_actors() if name.startswith(arguments["crew"])
    ]
    hub = ray.get_actor(f"{arguments['crew']}-{max(groups)}")
    try:
        worker_checks.check_versions(arguments["versions"])
    except InputError as error:
        from distrain.hub.messages import Heartbeat
        from distrain.ray.workers.hub_actor import WorkerResult
        from distrain.runs.outcome import Outcome

        rank = ray.train.get_context().get_world_rank()
        ray.get(hub.done.remote(rank, WorkerResult(Outcome.failure(error), Heartbeat())))
    else:
        gc.disable()  # imports make a million objects and no garbage, and collecting meanwhile slows every restart
        importlib.import_module("torch._dynamo")  # as DDP and every optimizer would
        from distrain.ray.workers.worker import serve

        gc.freeze()
        gc.enable()
        serve(hub, arguments["shares_gpu"], f"{arguments['scratch']}/store-{max(groups)}")
