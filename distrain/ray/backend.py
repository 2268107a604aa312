"""What Ray Train's controller is given. It unpickles these, so this module must not import torch."""

from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from distrain.errors import InputError
from distrain.ray import preflight


class _SharedGpus(Backend):
    share_cuda_visible_devices = True


@dataclass
class OwnProcessGroup(BackendConfig):
    """In place of TorchConfig, as the workers form their process group themselves."""

    backend: str = "formed by the workers"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def train_function(arguments: dict[str, Any]) -> None:
    try:
        preflight.check_versions(arguments.pop("versions"))
    except InputError as error:
        from distrain.hub.messages import Pulse
        from distrain.ray.hub_actor import Result
        from distrain.runs.attempt import Ending

        rank = ray.train.get_context().get_world_rank()
        ray.get(arguments["hub"].done.remote(rank, Result(Ending.failure(error), Pulse())))
    else:
        from distrain.ray.worker import serve

        serve(**arguments)
