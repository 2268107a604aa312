"""A run's config. Validation, the reference page and the rules for resuming all come from these declarations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from distrain.config.decoding import PathOrUrl, read_path, read_value
from distrain.config.formulas import Formula
from distrain.config.references import Use
from distrain.config.schedules import read_accumulate, read_param
from distrain.config.schema import ByName, Integer, ListOf, Place, Reader, Section, setting
from distrain.config.sections.cluster import Cluster
from distrain.config.sections.data import Data
from distrain.config.sections.log import Log
from distrain.config.sections.optimizers import Optimizer, Scheduler
from distrain.config.sections.spike import Spike
from distrain.config.sections.tune import Tune
from distrain.config.units import Duration, read_steps_or_time
from distrain.schedule.curves import Curve

ENGINE_METRICS = ("lr", "grad_norm", "batch_rows", "loss_scale")
EXACT_PARTS = 8  # micro-batches in a batch under `exact`, whatever the workers


def _read_micro_batch_size(value: Any, place: Place) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    rows = read_value(Integer, value, place)
    if rows < 1:
        place.fail(f"it is {value}; it must be at least 1, or auto")
    return rows


MicroBatchSize = Annotated[int | Literal["auto"], Reader(_read_micro_batch_size, "integer or `auto`")]


def _read_blocks(value: Any, place: Place) -> bool | list[str]:
    if isinstance(value, bool):
        return value
    patterns = [value] if isinstance(value, str) else value
    if not (isinstance(patterns, list | tuple) and all(isinstance(each, str) for each in patterns)):
        place.fail("expected true, false, or patterns that name the model's blocks, such as [net.layers.*]")
    return list(patterns) or False


Blocks = Annotated[bool | list[str], Reader(_read_blocks, "boolean or patterns")]


@dataclass(frozen=True, kw_only=True)
class BatchBudget(Section):
    total: Integer = setting(
        at_least=1,
        doc="The largest size of a batch after padding: its number of rows times the length of its longest row.",
    )
    of: str = setting(
        doc="The column, or the Dataset's attribute, that gives each row's length. It holds lists, text or numbers."
    )


def _read_batch_size(value: Any, place: Place) -> int | BatchBudget:
    if isinstance(value, Mapping):
        budget: BatchBudget = read_value(BatchBudget, value, place)
        return budget
    rows: int = read_value(Integer, value, place)
    if rows < 1:
        place.fail(f"it is {rows}; it must be at least 1")
    return rows


def _read_init_from(value: Any, place: Place) -> str | dict[str, str]:
    if isinstance(value, Mapping):
        return {str(module): read_path(path, place / module) for module, path in value.items()}
    return read_path(value, place)


@dataclass(frozen=True, kw_only=True)
class Validate(Section):
    every: Integer | None = setting(
        None,
        at_least=1,
        may_change=True,
        doc="Also validate every this many steps. A run always validates after each epoch and at its end.",
    )
    metric: str = setting(
        "loss", doc="The metric that ranks checkpoints and trials. With several validation sets, it is the first set's."
    )
    mode: Literal["min", "max"] = setting(
        "min",
        doc="Whether a lower or a higher value of the metric is better. Required, unless the metric is a loss or an "
        "error.",
    )
    patience: Integer | None = setting(
        None,
        at_least=0,
        may_change=True,
        doc="Early stopping: how many validations in a row may fail to improve on the best. The run stops at the next "
        "one that fails.",
    )


@dataclass(frozen=True, kw_only=True)
class Checkpointing(Section):
    every: Annotated[int | Duration, Reader(read_steps_or_time, "steps or time")] = setting(
        Duration(600),
        doc="How often to save, as a number of steps or a time. A run also saves at each validation, at its end, and "
        "on Ctrl-C or SIGTERM.",
    )
    keep: Integer = setting(3, at_least=1, doc="How many of the newest checkpoints are kept.")
    keep_best: Integer = setting(
        1, at_least=1, doc="How many of the checkpoints with the best validation scores are kept as well."
    )


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    """A config as a frozen dataclass, with a field for each setting. `run.config` is one.

    It can be built with the values that a YAML file would have. They are checked when the config is used, not when it
    is built. The fields are annotated with their loaded types, so code that is type-checked should pass a mapping.
    """

    task: Use = setting(
        doc="The model and its loss: a `distrain.Task`, as `{use: file.py:Name}`. The other keys are its "
        "constructor's arguments."
    )
    data: Data = setting(doc="The rows to train and validate on.")
    dir: PathOrUrl | None = setting(
        None,
        may_change=True,
        doc="The run's folder, as a path or a URL. The default is `runs/NAME` in the current folder, where NAME is "
        "that of the config file, or else of the task.",
    )
    seed: Integer = setting(0, doc="Seeds the initial weights, the order of the rows, augmentation and dropout.")
    epochs: Integer | None = setting(
        None, at_least=1, may_change=True, doc="The number of passes over the training data. Give this or `steps`."
    )
    steps: Integer | None = setting(
        None,
        at_least=1,
        may_change=True,
        doc="The number of steps to take. If `epochs` is given too, the run ends at whichever comes first.",
    )
    time_limit: Duration | None = setting(
        None, may_change=True, doc="Stop after this much training time, summed over restarts."
    )
    batch_size: Annotated[int | BatchBudget, Reader(_read_batch_size, "integer or budget")] = setting(
        doc="The number of rows in a batch, over all workers together. For rows of unequal length it may be a budget, "
        "such as `{total: 20000, of: frames}`."
    )
    accumulate: Annotated[int | dict[int, int], Reader(read_accumulate, "integer or schedule")] = setting(
        1,
        doc="Gradient accumulation: a step takes this many batches. `{4: 2, 8: 4}` changes the number at epochs 4 and "
        "8, counting from 0.",
    )
    micro_batch_size: MicroBatchSize | None = setting(
        None,
        may_change=True,
        doc="The most rows in one forward pass; lower it to save memory. The default is `batch_size` divided by the "
        "number of workers at the first start, or by 8 with `exact`. `auto` finds the largest that fits the GPU. "
        "If `batch_size` is a budget, so is this.",
    )
    optimizer: Optimizer | None = setting(
        None,
        doc="A torch optimizer with its arguments, such as `{use: torch.optim:AdamW, lr: 1e-3}`. An argument that is "
        "one number may be a curve. `groups` gives some parameters other arguments.",
    )
    optimizers: ByName[Optimizer] = setting(
        dict,
        doc="Several optimizers by name, in place of `optimizer`, as for a GAN. Each names the `module` that it "
        "trains, and they take turns on each step's rows.",
    )
    lr_scheduler: Scheduler | None = setting(
        None,
        doc="A torch scheduler with its arguments, in place of a curve for `lr`. Its key `every` says when it "
        "advances: at each `update` (the default), `epoch` or `validation`. `ReduceLROnPlateau` is given each "
        "validation's score, and `validate.mode`.",
    )
    freeze: ListOf[str] = setting(
        list, doc="Patterns, such as `encoder.*`, for the names of parameters or modules that are not trained."
    )
    params: ByName[Annotated[Curve, Reader(read_param, "curve")]] = setting(
        dict,
        doc="Your own scheduled values by name, such as a loss term's weight. The task reads them from `ctx.params`, "
        "and they are logged.",
    )
    derived: ByName[Formula] = setting(
        dict, doc="Metrics that are computed from others after those are averaged, such as `{perplexity: exp(loss)}`."
    )
    clip: float | None = setting(
        None,
        at_least=0,
        doc="Clip the gradient to this norm. The norm is logged whether or not it is clipped, and 0 does not clip.",
    )
    ema: float | None = setting(
        None,
        doc="Keep an exponential moving average of the weights with this decay, such as 0.999. Validation and export "
        "then use the average.",
    )
    precision: Literal["fp32", "bf16", "fp16"] = setting(
        "fp32", doc="Mixed precision: the type for `torch.autocast`. `fp16` also scales the loss."
    )
    compile: bool = setting(False, doc="Run the task's `loss` through `torch.compile`.")
    exact: bool = setting(
        False, doc="Make the result the same bit for bit on any number of workers, sharded or not. It costs some speed."
    )
    shard: Blocks = setting(
        False,
        may_change=True,
        doc="Divide the weights, gradients and optimizer state among the workers, with FSDP2. `true` finds the "
        "model's blocks, such as its layers; patterns such as `[net.layers.*]` name them.",
    )
    recompute: Blocks = setting(
        False,
        may_change=True,
        doc="Activation checkpointing: save memory by computing each block again in the backward pass. Blocks are "
        "found or named as for `shard`.",
    )
    find_unused_parameters: bool = setting(
        False, may_change=True, doc="Allow a forward pass to leave out some trained parameters, at some cost in speed."
    )
    profile: ListOf[Integer] | None = setting(
        None,
        may_change=True,
        doc="`[first, last]`: record these steps, counting from 1, with torch's profiler. Each worker writes a trace "
        "to `profiles/` in the run's folder.",
    )
    init_from: Annotated[str | dict[str, str], Reader(_read_init_from, "path or mapping")] | None = setting(
        None,
        doc="Start from these weights: a safetensors file, a checkpoint's folder, or a run's folder, for its best "
        "checkpoint or else its latest. `{encoder: bert/}` fills only that module of the task, and also reads a "
        "Hugging Face folder.",
    )
    branch_from: PathOrUrl | None = setting(
        None,
        doc="Continue from another run's checkpoint, with its weights, optimizer state, step and place in the data. A "
        "run's folder stands for its newest checkpoint.",
    )
    callbacks: ListOf[Use] = setting(
        list, doc="`distrain.Callback` classes, each as `file.py:Name`, or as `{use: file.py:Name}` with its arguments."
    )
    spike: Spike = setting(Spike, may_change=True, doc="The guard against loss spikes.")
    validate: Validate = setting(Validate, doc="Validation and early stopping.")
    checkpoint: Checkpointing = setting(
        Checkpointing, may_change=True, doc="When checkpoints are saved, and which are kept."
    )
    log: Log = setting(Log, may_change=True, doc="How often metrics are logged, and to which trackers.")
    cluster: Cluster = setting(
        Cluster, may_change=True, doc="The workers that train the run, and the resources that each needs."
    )
    tune: Tune | None = setting(
        None, doc="A search over other settings, which `distrain tune` runs. `distrain train` ignores this section."
    )

    def check(self, place: Place) -> None:
        if self.epochs is None and self.steps is None:
            place.fail("say how long to train: give `epochs` or `steps`")
        self._check_optimizers(place)
        if self.profile is not None:
            is_range = len(self.profile) == 2 and 1 <= self.profile[0] <= self.profile[1]
            if not is_range:
                (place / "profile").fail("expected [first, last], with 1 <= first <= last, such as [10, 12]")
        if self.ema is not None and not 0 < self.ema < 1:
            (place / "ema").fail(f"it is {self.ema:g}; a decay is between 0 and 1, such as 0.999")
        if self.data.exclude and self.data.exclude == self.spike.skips_copy:
            (place / "data" / "exclude").fail("spike.exclude_batches_path would overwrite this file; give it a copy")
        self._check_logged_names(place)
        if self.micro_batch_size == "auto" and (self.exact or self.shard):
            why = "`exact`, whose bits must not depend on the GPU's size" if self.exact else "`shard`"
            (place / "micro_batch_size").fail(f"`auto` cannot go with {why}; give a number, or leave it out")
        if isinstance(self.batch_size, BatchBudget):
            self._check_batch_budget(place)
        if not self.data.valid:
            if self.validate != Validate():
                (place / "validate").fail("there is nothing to validate on; add data.valid")
            if self.lr_scheduler and self.lr_scheduler.every == "validation":
                (place / "lr_scheduler").fail("it advances at validations, but there is no data.valid")

    def _check_optimizers(self, place: Place) -> None:
        if bool(self.optimizer) == bool(self.optimizers):
            (place / "optimizer").fail("give either this, as {use: torch.optim:AdamW, lr: 1e-3}, or `optimizers`")
        for name, optimizer in self.optimizers.items():
            if not optimizer.module and len(self.optimizers) > 1:
                (place / "optimizers" / name).fail("add `module`: the part of the task that this optimizer trains")
        if self.lr_scheduler and any(optimizer.lr_is_curve for optimizer in self.turns.values()):
            (place / "lr_scheduler").fail("the optimizer's lr is a curve already; use one or the other")

    def _check_batch_budget(self, place: Place) -> None:
        if self.micro_batch_size == "auto":
            (place / "micro_batch_size").fail("with batch_size: {total, of} it is a budget too; give a number")
        for data in (own for key, own in self.data.in_force.items() if key.startswith("data.train")):
            clashes = {
                "drop_last": data.drop_last,
                "shuffle: false": not data.shuffle,
                "weights": data.weights,
                "group_by_length": data.group_by_length,
                "pack": data.pack,
            }
            for name in filter(clashes.get, clashes):
                (place / "batch_size").fail(f"a budget chooses each batch's rows, so it cannot go with data.{name}")

    def _check_logged_names(self, place: Place) -> None:
        for name in set(self.params) & {"loss", *ENGINE_METRICS}:
            (place / "params" / name).fail("distrain logs a value of its own under this name; choose another")
        for name in set(self.derived) & {"loss", *ENGINE_METRICS, *self.params}:
            (place / "derived" / name).fail("a value is logged under this name already; choose another")
        undefined = set(self.derived)
        for name, formula in self.derived.items():
            if too_early := undefined.intersection(formula.names):
                (place / "derived" / name).fail(f"it uses {min(too_early)}, which must be defined before it")
            undefined.remove(name)

    @property
    def turns(self) -> dict[str, Optimizer]:
        """The optimizers by name. The name of a lone `optimizer` is empty."""
        return {"": self.optimizer} if self.optimizer else self.optimizers

    @property
    def optimizer_makers(self) -> list[Use]:
        """The optimizers and their scheduler, to each of which distrain passes its first argument."""
        makers = [maker for optimizer in self.turns.values() for maker in optimizer.makers]
        return [*makers, self.lr_scheduler.maker] if self.lr_scheduler else makers

    @property
    def curves(self) -> list[Curve]:
        return [*self.params.values(), *(curve for each in self.turns.values() for _, curve in each.curves)]

    @property
    def batch_total(self) -> int:
        """`batch_size` as a number, in the unit of `micro_batch_size`: rows, or else rows x longest."""
        return self.batch_size.total if isinstance(self.batch_size, BatchBudget) else self.batch_size

    def default_micro_batch_size(self, workers: int) -> int:
        return -(-self.batch_total // (EXACT_PARTS if self.exact else workers))

    @property
    def factors(self) -> dict[int, int]:
        """The accumulation factor from each epoch on."""
        return self.accumulate if isinstance(self.accumulate, dict) else {0: self.accumulate}
