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
    """A loss or a metric that is a mean over something other than rows, such as tokens.

    The sums and the counts of all micro-batches and workers are added up, and divided once.
    """

    sum: torch.Tensor | float
    """The total over this micro-batch, such as a cross entropy with `reduction="sum"`."""
    count: torch.Tensor | float  # type: ignore[assignment]
    """How many items that total covers. With a count of 0, the sum is ignored."""


class Sum(NamedTuple):
    """A metric that is added up and not averaged, such as a number of tokens.

    Training also logs its total since the first step, and its rate per second.
    """

    value: torch.Tensor | float
    """The amount in this micro-batch. All the elements of a tensor are added."""


class Whole:
    """A loss that needs all of a step's rows at once, such as a contrastive loss.

    Each of `parts` is a tensor for this micro-batch's rows. They are joined along dimension 0 over all micro-batches
    and workers, in order, and passed to `combine`, which returns what `loss` would. In validation, `combine` gets
    `batch_size` rows at a time.
    """

    def __init__(self, combine: Callable[..., Any], *parts: torch.Tensor) -> None:
        self.combine, self.parts = combine, parts


@dataclass(frozen=True)
class Context:
    """The `ctx` that a task's `loss` and `predict` are given."""

    step: int
    """The step under way, counting from 0. In validation, it is the step just taken."""
    epoch: int
    """That step's epoch, counting from 0."""
    params: Mapping[str, float]
    """The current value of each of the config's `params`."""
    optimizer: str | None = None
    """With `optimizers` in the config, the name of the one whose turn it is. In validation it is `None`."""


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
    """A model with its loss. Subclass it, build the model in `__init__`, and write `loss`.

    The constructor's arguments come from the config's `task` section. distrain moves the task to its device.
    """

    _kept_in_eval_mode: tuple[str, ...] = ()

    def train(self, mode: bool = True) -> Self:
        """Switch modes as any module does. During a run, frozen parts that `__init__` put in eval mode stay in it."""
        super().train(mode)
        for path in self._kept_in_eval_mode:
            self.get_submodule(path).eval()
        return self

    def loss(self, batch: Any, ctx: Context) -> Any:
        """Compute the loss of one micro-batch, which is on the device already.

        It is called in training and in validation; `self.training` tells which. Return the loss, or a mapping with the
        loss under `"loss"` and metrics under other names. Each value is one of these:

        - A scalar, which is taken to be a mean over the micro-batch's rows.
        - A `Mean`, for a mean over anything else, such as tokens.
        - A `Sum`, for a metric that is added up.

        The loss may also be a list of `Mean`s, for terms with different counts. If it couples rows, return a `Whole`.
        """
        raise NotImplementedError

    def predict(self, batch: Any, ctx: Context) -> Mapping[str, Any]:
        """Compute the predictions for one micro-batch. Only `distrain predict` needs this method.

        Return columns by name. Each is a tensor, an array or a list, with one value for each row.
        """
        raise InputError(f"task: {type(self).__name__} has no predict method; add `def predict(self, batch, ctx)`")

    def export(self, folder: Path) -> None:
        """Write the files of `distrain export DIR FOLDER/` into `folder`, which is empty.

        The checkpoint's weights are loaded already. By default it writes `model.safetensors`.
        """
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
    """The `state` that a callback's hooks are given."""

    task: Task
    """The task that is being trained."""
    optimizers: Mapping[str, torch.optim.Optimizer]
    """The optimizers by name. A lone `optimizer` is under `"optimizer"`."""
    step: int
    """The number of steps taken so far."""
    epoch: int
    """The current epoch, counting from 0."""
    progress: Counters
    """Counters of epochs, batches and updates, as `progress[event][scope][stage]`."""
    dir: str
    """The run's folder, as a path or a URL."""
    rank: int
    """This worker's number, from 0."""
    workers: int
    """The number of workers."""
    _batches: Callable[[str | None, bool], Iterator[Any]] | None = field(default=None, repr=False, compare=False)

    def valid_batches(self, name: str | None = None, *, whole: bool = False) -> Iterator[Any]:
        """Iterate over this worker's share of a validation set, in batches as `loss` gets them.

        It works only in `on_validation`. `name` chooses among several sets, and the default is the first. The shares of
        all workers together hold each row once. With `whole`, this worker gets all the rows.
        """
        if not self._batches:
            raise InputError("state.valid_batches: it is only for a callback's on_validation")
        return self._batches(name, whole)

    def write(self, name: str, content: bytes | str) -> None:
        """Write the file `outputs/NAME` in the run's folder, on any storage. Only worker 0's call does anything."""
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise InputError(f"state.write: {name!r} is no file below outputs/; give a name such as samples/1.png")
        if self.rank == 0:
            data = content.encode() if isinstance(content, str) else content
            (Location(self.dir) / "outputs" / str(path)).write(data, durable=False)


class Callback:
    """Code that runs at fixed points of training. Subclass it, and list it under `callbacks` in the config.

    Every hook is optional, and is called on every worker. A callback's own attributes survive a restart only through
    `state_dict`.
    """

    def on_start(self, state: State) -> None:
        """Called before the first step, and again after each restart."""

    def on_epoch_start(self, state: State) -> None:
        """Called before an epoch's first step."""

    def on_step(self, state: State, loss: float, applied: bool) -> None:
        """Called after each step. `loss` is over all workers, and `applied` is false if the update was skipped."""

    def on_validation(self, state: State, metrics: Mapping[str, float]) -> Mapping[str, Any] | None:
        """Called after each validation, with its metrics over all workers. The task is still in eval mode.

        The metrics of a named validation set have keys such as `test/loss`.

        It may return more metrics, which are logged with the others. A `Mean` or a `Sum` is added up over the workers.
        A plain number may come from one worker alone, and must otherwise be the same on all that return it.
        """

    def on_epoch_end(self, state: State) -> None:
        """Called after an epoch's last step and its validation."""

    def on_end(self, state: State) -> None:
        """Called when the run finishes or stops early."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should keep of this callback. Worker 0's is saved.

        It may hold tensors, NumPy values, paths, numbers, text and objects with a `state_dict`, in any containers.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It is called on every worker when a run resumes."""
