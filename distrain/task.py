"""What users write: a task, and perhaps callbacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import safetensors.torch
import torch
from torch import nn

from distrain.errors import InputError
from distrain.schedule.progress import Counters
from distrain.storage import Location


class Mean(NamedTuple):
    """A mean that states its own weight, such as a loss summed over tokens and the number of those tokens."""

    sum: torch.Tensor | float
    count: torch.Tensor | float  # type: ignore[assignment]


class Sum(NamedTuple):
    """A metric that is added up and not averaged, such as a number of tokens. A tensor counts with all its elements.

    Training also logs its total since the first step, and its rate.
    """

    value: torch.Tensor | float


class Whole:
    """A loss that couples rows: `combine(*parts)`, with each part joined along dimension 0 over all the step's rows.

    `combine` returns what `loss` would for those rows. In validation it gets `batch_size` rows at a time.
    """

    def __init__(self, combine: Callable[..., Any], *parts: torch.Tensor) -> None:
        self.combine, self.parts = combine, parts


@dataclass(frozen=True)
class Context:
    """The `ctx` that `loss` is given.

    `step` and `epoch` count from 0; in validation they are those of the step just taken.

    `params` holds the config's scheduled values. `optimizer` names whose turn it is, when there are several.
    """

    step: int
    epoch: int
    params: Mapping[str, float]
    optimizer: str | None = None


class _UnlessSubmodule:
    """A method that gives way to a submodule of its name. Python would find any ordinary method first."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, task: nn.Module | None, owner: type | None = None) -> Any:
        if task is not None:
            with suppress(AttributeError):
                return nn.Module.__getattr__(task, self._method.__name__)
        return self._method.__get__(task, owner)


class Task(nn.Module):
    """A model with a loss. Its constructor's arguments come from the config."""

    _kept_in_eval_mode: tuple[str, ...] = ()

    def train(self, mode: bool = True) -> Self:
        """As for any module, but frozen parts that the constructor put in eval mode stay so while a run lasts."""
        super().train(mode)
        for path in self._kept_in_eval_mode:
            self.get_submodule(path).eval()
        return self

    def loss(self, batch: Any, ctx: Context) -> Any:
        """Serves training and validation; `self.training` tells which.

        Return a scalar, or a mapping whose "loss" is optimised and whose other entries are metrics.
        A plain value is a mean over the micro-batch's rows. A `Mean` states its own weight. A `Sum` is added up.
        The loss may also be a list of `Mean`s, which are added, or a `Whole`.
        """
        raise NotImplementedError

    def predict(self, batch: Any, ctx: Context) -> Mapping[str, Any]:
        """For `distrain predict`: columns by name, each a tensor, an array or a list with one value for each row."""
        raise InputError(f"task: {type(self).__name__} has no predict method; add `def predict(self, batch, ctx)`")

    def export(self, folder: Path) -> None:
        """Write into an empty folder what `distrain export DIR FOLDER/` is to give. The weights are loaded."""
        try:
            safetensors.torch.save_model(self, str(folder / "model.safetensors"), {"format": "pt"})
        except (ValueError, RuntimeError, KeyError, AttributeError) as error:
            raise InputError(
                f"{type(self).__name__} has more than plain tensors in its state_dict ({error}); "
                "export it to a file, or add `def export(self, folder)`"
            ) from None

    if not TYPE_CHECKING:  # `self.predict = nn.Linear(...)` is a common way to name a last layer
        predict, export = _UnlessSubmodule(predict), _UnlessSubmodule(export)


@dataclass(frozen=True)
class State:
    """What a callback is shown. `step` counts the steps taken; `epoch` counts from 0."""

    task: Task
    optimizers: Mapping[str, torch.optim.Optimizer]
    step: int
    epoch: int
    progress: Counters
    dir: str
    rank: int
    workers: int
    _batches: Callable[[str | None, bool], Iterator[Any]] | None = field(default=None, repr=False, compare=False)

    def valid_batches(self, name: str | None = None, *, whole: bool = False) -> Iterator[Any]:
        """In `on_validation`: this worker's share of a validation set, by default the first, as `loss` is given it.

        All workers' shares together hold each row once. With `whole`, this worker gets all the rows.
        """
        if not self._batches:
            raise InputError("state.valid_batches: it is only for a callback's on_validation")
        return self._batches(name, whole)

    def write(self, name: str, content: bytes | str) -> None:
        """Put a file under `outputs/` in the run's folder, wherever that is. Only worker 0's call does anything."""
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise InputError(f"state.write: {name!r} is no file below outputs/; give a name such as samples/1.png")
        if self.rank == 0:
            data = content.encode() if isinstance(content, str) else content
            (Location(self.dir) / "outputs" / str(path)).write(data, durable=False)


class Callback:
    """Optional hooks, called on every worker. Worker 0's `state_dict` is saved, and all workers resume from it."""

    def on_start(self, state: State) -> None:
        """Before the first step, and again after each restart."""

    def on_epoch_start(self, state: State) -> None:
        """Before an epoch's first step."""

    def on_step(self, state: State, loss: float, applied: bool) -> None:
        """After each step, with its loss over all workers, and whether the update was applied or skipped."""

    def on_validation(self, state: State, metrics: Mapping[str, float]) -> Mapping[str, Any] | None:
        """With the merged metrics; a named set's are keyed `set/metric`. The task is still in eval mode.

        It may return more metrics. A `Mean` or a `Sum` is added up over the workers. A plain number may come from one
        worker alone, and must otherwise be the same on all that return it.
        """

    def on_epoch_end(self, state: State) -> None:
        """After an epoch's last step and its validation."""

    def on_end(self, state: State) -> None:
        """When the run finishes or stops early."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors, NumPy values, paths, numbers, text and objects with a `state_dict`, in any containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
