"""Puts a warm worker back as it was, so that nothing leaks from one trial into the next."""

import gc
import os
import sys

import torch

from distrain.installed import is_users
from distrain.ray.workers.torch_settings import TorchSettings


class WorkerReset:
    """The process as it was when this was made. The global generators need no reset: every use of them is seeded."""

    def __init__(self) -> None:
        self._modules, self._path, self._environment = set(sys.modules), list(sys.path), dict(os.environ)
        self._torch = TorchSettings()
        self._frozen = False

    def restore(self, device: torch.device) -> None:
        self._forget_users_modules()
        sys.path[:] = self._path
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)
        self._torch.restore()
        if "torch._inductor.compile_fx" in sys.modules:  # something has been compiled
            torch.compiler.reset()
        gc.collect()
        if not self._frozen:
            # What is left is libraries, which stay for good. Later collections need not walk through them.
            gc.freeze()
            self._frozen = True
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)

    def _forget_users_modules(self) -> None:
        """The next trial imports them anew, with their globals as written. Installed libraries stay."""
        for name in sys.modules.keys() - self._modules:
            if is_users(sys.modules[name]):
                del sys.modules[name]
        self._modules = set(sys.modules)
