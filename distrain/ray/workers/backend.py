"""What Ray Train's controller is given. It unpickles these at every start, so this module must not import torch."""

import contextlib
import gc
import importlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from distrain.errors import InputError
from distrain.ray.cluster import worker_checks
from distrain.storage import Location


class _SharedGpus(Backend):
    share_cuda_visible_devices = True


@dataclass
class OwnProcessGroup(BackendConfig):
    """Stands in for TorchConfig, as the workers form their process group themselves."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class TrainFailure(NamedTuple):
    """What Train's controller has found wrong with one generation of workers."""

    dead_ranks: list[int]
    error: str


@dataclass(frozen=True)
class ControllerChannel:
    """Files by which Train's controller asks the driver whether to replace failed workers. The two share a host."""

    folder: str

    def should_retry(self, generation: int, dead_ranks: list[int], error: str) -> bool:
        """The controller's side: reports the failure, and waits until the driver calls `retry` or `end`."""
        Location(self.folder, f"failure-{generation}").write_json([dead_ranks, error], durable=False)
        while not Path(self.folder, "end").exists():
            if Path(self.folder, f"retry-{generation}").exists():
                return True
            time.sleep(0.02)
        return False

    def failure(self, generation: int) -> TrainFailure | None:
        reported = Location(self.folder, f"failure-{generation}").read_json()
        return TrainFailure(*reported) if reported else None

    def retry(self, generation: int) -> None:
        self._touch(f"retry-{generation}")

    def end(self) -> None:
        self._touch("end")

    def _touch(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # the controller has ended already
            Path(self.folder, name).touch()


def train_function(arguments: dict[str, Any]) -> None:
    """What each Train worker starts with. It finds the newest of its group's hubs, which are named GROUP-GENERATION."""
    group = arguments["group"]
    generation = max(int(name.rpartition("-")[2]) for name in ray.util.list_named_actors() if name.startswith(group))
    hub = ray.get_actor(f"{group}-{generation}")
    try:
        worker_checks.check_versions(arguments["versions"])
    except InputError as error:
        from distrain.hub.messages import Heartbeat
        from distrain.ray.workers.hub_actor import WorkerResult
        from distrain.ray.workers.restart_policy import Exit
        from distrain.runs.outcome import Outcome

        rank = ray.train.get_context().get_world_rank()
        ray.get(hub.done.remote(rank, WorkerResult(Outcome.failure(error), Exit.RAISED, Heartbeat())))
    else:
        gc.disable()  # imports make a million objects and no garbage, and collecting meanwhile slows every restart
        importlib.import_module("torch._dynamo")  # as DDP and every optimizer would
        from distrain.ray.workers.worker import serve

        gc.freeze()
        gc.enable()
        serve(hub, arguments["shares_gpu"], f"{arguments['scratch']}/store-{generation}")
