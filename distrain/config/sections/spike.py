"""The `spike` section."""

from dataclasses import dataclass
from typing import Literal

from distrain.config.decoding import PathOrUrl
from distrain.config.schema import Integer, Place, Section, setting


@dataclass(frozen=True, kw_only=True)
class Spike(Section):
    rule: Literal["quantile", "running_mean"] = setting("quantile", doc="What counts as an alarm.")
    action: Literal["recover", "skip", "warn", "raise"] = setting("recover", doc="What follows an alarm.")
    window: Integer | None = setting(
        None, at_least=1, doc="Steps of history that the rule keeps: 128 for `quantile`, 10 for `running_mean`."
    )
    warmup: Integer | None = setting(
        None, at_least=0, doc="Steps before a finite value can be an alarm: 32 for `quantile`, 1 for `running_mean`."
    )
    snapshot_every: Integer = setting(
        50, at_least=0, doc="Steps between the snapshots that `recover` rolls back to; 0 turns rollback off."
    )
    mode: Literal["min", "max"] = setting("min", doc="`running_mean`: whether a lower or a higher loss is better.")
    atol: float | None = setting(None, doc="`running_mean`: the least distance from the mean that is a spike.")
    rtol: float | None = setting(2.0, doc="`running_mean`: the same, as a multiple of the mean.")
    finite_only: bool = setting(True, doc="`running_mean`: `false` skips a non-finite step without an alarm.")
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
