"""A PyTorch trainer that gives the whole batch's update on any number of workers, and resumes bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrain.api import check, evaluate, open, predict, resume, train, tune
    from distrain.checking.finding import Finding
    from distrain.checkpoint.store import Checkpoint
    from distrain.config.sections.run import Config
    from distrain.errors import DistrainError, InputError, Interrupted, RunFailed, SpikeError
    from distrain.results.run import Run
    from distrain.results.sweep import Sweep, Trial
    from distrain.task import Callback, Context, Mean, State, Sum, Task, Whole

__version__ = "0.2.0"

__all__ = [
    "Callback",
    "Checkpoint",
    "Config",
    "Context",
    "DistrainError",
    "Finding",
    "InputError",
    "Interrupted",
    "Mean",
    "Run",
    "RunFailed",
    "SpikeError",
    "State",
    "Sum",
    "Sweep",
    "Task",
    "Trial",
    "Whole",
    "check",
    "evaluate",
    "open",
    "predict",
    "resume",
    "train",
    "tune",
]

# Imported on first use, lightest first, so that `--help` and `show` never import torch.
_HOMES = ("errors", "api", "results.sweep", "task", "checking.finding")


def _import_on_first_use(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"distrain.{home}")
            if name in vars(module):
                return globals().setdefault(name, vars(module)[name])
    raise AttributeError(f"module 'distrain' has no attribute {name!r}")


if not TYPE_CHECKING:  # or a type checker would accept any name, even a misspelt one
    __getattr__ = _import_on_first_use


def __dir__() -> list[str]:
    return __all__
