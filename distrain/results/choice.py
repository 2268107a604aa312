"""The weights that `--which` and `--average` choose: one kept checkpoint's, or the mean of the best ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.errors import InputError
from distrain.metrics.ranking import usable
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.results.run import Run

Which = Literal["best", "latest"] | int | None
"""A kept checkpoint: `"best"`, `"latest"` or its step. `None` is the best, or the latest if none has a score."""

AVERAGE_FILE = "average.safetensors"


@dataclass(frozen=True)
class ChosenWeights:
    """The checkpoints whose mean is wanted, best first. Most often there is one."""

    checkpoints: tuple[Checkpoint, ...]

    @property
    def checkpoint(self) -> Checkpoint:
        """The one that gives all that is not averaged, such as the step and the epoch."""
        return self.checkpoints[0]

    def __str__(self) -> str:
        *others, last = sorted(each.step for each in self.checkpoints)
        if not others:
            return f"the weights of step {last}"
        return f"the average of steps {', '.join(map(str, others))} and {last}"

    def open(self) -> dict[str, Any]:
        """The packed `state_dict`, with a `LazyTensor` for each dense tensor."""
        from distrain.checkpoint.averaging import averaged

        weights = [dict(each.open(store.WEIGHTS)) for each in self.checkpoints]
        return averaged(weights) if len(weights) > 1 else weights[0]

    def load(self) -> dict[str, Any]:
        """The packed `state_dict`, with all its tensors on the CPU."""
        from distrain.checkpoint.lazy import read_all

        return dict(read_all(self.open()))

    def as_init_from(self, scratch: Location, write: bool = True) -> str:
        """A path from which a job's workers can load them. An average is written into the folder `scratch`.

        Under torchrun, only the first worker should `write`.
        """
        if len(self.checkpoints) == 1:
            return self.checkpoint.path
        if write:
            from distrain.checkpoint.export import write_safetensors

            write_safetensors(self.open(), scratch / AVERAGE_FILE, self.checkpoint.step)
        return str(scratch / AVERAGE_FILE)


def choose(run: "Run", aside: Sequence[Checkpoint], which: Which, average: int | None) -> ChosenWeights:
    """`aside` are the checkpoints that PBT has set aside."""
    if which not in ("best", "latest", None) and not _is_whole_number(which):
        raise InputError(f"which: it is {which!r}; the choices are best, latest and the step of a checkpoint")
    if average is not None and not (_is_whole_number(average) and average >= 1):
        raise InputError(f"average: it is {average!r}; give the number of checkpoints, which is at least 1")
    if average and which not in ("best", None):
        raise InputError(f"average: it takes the best checkpoints, so it cannot go with `which` {which}; leave one out")
    if not run.latest:
        raise InputError(f"{run.dir} has no checkpoint yet")
    if (which == "best" or average) and not run.best:
        raise InputError(f"{run.dir} has no best checkpoint, as no validation has given a score; ask for latest")
    if average and average > 1:
        return ChosenWeights(_best(run, aside, average))
    if which in ("best", "latest", None):
        return ChosenWeights((run.best if run.best and which != "latest" else run.latest,))
    by_step = {each.step: each for each in (*aside, *run.checkpoints)}  # of two at one step, the newer
    if which not in by_step:
        raise InputError(f"which: {run.dir} keeps no checkpoint of step {which}; it has {_listed(sorted(by_step))}")
    return ChosenWeights((by_step[which],))


def _is_whole_number(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def _listed(steps: Sequence[int]) -> str:
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(map(str, steps))}"


def _best(run: "Run", aside: Sequence[Checkpoint], count: int) -> tuple[Checkpoint, ...]:
    """Those of the best validations. A checkpoint that is kept only for being new does not stand in for one."""
    assert run.latest
    scores = [each for each in run.ranking() if usable(each["value"]) and each["step"] <= run.latest.step]
    if len(scores) < count:
        raise InputError(f"average: it is {count}, and only {len(scores)} of the validations in {run.dir} gave a score")
    kept = {each.step: each for each in run.checkpoints if usable(each.value)}
    steps = [each["step"] for each in scores[:count]]
    adoptions = [event["step"] for event in run.events if event["kind"] == "adoption"]
    if run.best in aside or any(min(steps) <= step < max(steps) for step in adoptions):
        raise InputError(
            f"average: PBT replaced the weights of {run.dir} with another trial's between its {count} best "
            "checkpoints, so they are not of one model; choose one of them"
        )
    if gone := [step for step in steps if step not in kept]:
        fewer = f"average {most}, or " if (most := steps.index(gone[0])) > 1 else ""
        raise InputError(
            f"average: {run.dir} keeps no checkpoint of {_listed(gone)}, among its {count} best; "
            f"{fewer}train with checkpoint.keep_best={count}"
        )
    return tuple(kept[step] for step in steps)
