"""The `spike` section."""

from dataclasses import dataclass
from typing import Literal

from distrain.config.decoding import PathOrUrl
from distrain.config.schema import Integer, Place, Section, setting


@dataclass(frozen=True, kw_only=True)
class Spike(Section):
    rule: Literal["quantile", "running_mean"] = setting(
        "quantile",
        doc="How a spike is detected. `quantile` compares the loss and the gradient norm with their recent quantiles. "
        "`running_mean` is Lightning's rule, which compares each worker's loss with its recent mean.",
    )
    action: Literal["recover", "skip", "warn", "raise"] = setting(
        "recover",
        doc="What to do about a spike. `recover` clips the gradient, skips the step or rolls back, as the spike calls "
        "for. `skip` skips the step, `warn` only reports it, and `raise` ends the run.",
    )
    window: Integer | None = setting(
        None,
        at_least=1,
        doc="How many recent steps the rule looks at. The default is 128 for `quantile`, and 10 for `running_mean`.",
    )
    warmup: Integer | None = setting(
        None,
        at_least=0,
        doc="How many steps pass before a finite value can count as a spike. The default is 32 for `quantile`, and 1 "
        "for `running_mean`.",
    )
    snapshot_every: Integer = setting(
        50,
        at_least=0,
        doc="Steps between the copies of the training state in host memory that `recover` rolls back to. 0 turns "
        "rollback off.",
    )
    mode: Literal["min", "max"] = setting("min", doc="For `running_mean`: whether a lower or a higher loss is better.")
    atol: float | None = setting(
        None, doc="For `running_mean`: the smallest distance from the mean that counts as a spike."
    )
    rtol: float | None = setting(
        2.0,
        doc="For `running_mean`: the smallest distance from the mean that counts as a spike, as a multiple of the "
        "mean.",
    )
    finite_only: bool = setting(
        True,
        doc="For `running_mean`: whether a step that is not finite counts as a spike. With `false` it is skipped "
        "without an alarm.",
    )
    exclude_batches_path: PathOrUrl | None = setting(
        None, doc="A `.json` file, or a folder, that gets a copy of `skip_batches.json`."
    )

    @property
    def rolls_back(self) -> bool:
        return self.action == "recover" and self.snapshot_every > 0

    @property
    def skips_copy(self) -> str | None:
        path = self.exclude_batches_path
        return path if path is None or path.endswith(".json") else f"{path.rstrip('/')}/skip_batches.json"

    def check(self, place: Place) -> None:
        for name in ("mode", "atol", "rtol", "finite_only"):
            if self.rule != "running_mean" and getattr(self, name) != getattr(Spike, name):
                (place / name).fail("this is an option of the other rule; add spike.rule: running_mean")
