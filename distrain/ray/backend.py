"""What Ray Train's controller is given. It unpickles these, so this module must not import torch."""

from dataclasses import dataclass
from typing import Any

from ray.train.backend import Backend, BackendConfig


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
    from distrain.ray.worker import serve

    serve(**arguments)
