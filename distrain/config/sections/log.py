"""The `log` section."""

from dataclasses import dataclass
from typing import Literal

from distrain.config.schema import Integer, ListOf, Place, Section, setting


@dataclass(frozen=True, kw_only=True)
class Log(Section):
    every: Integer = setting(
        50, at_least=1, doc="Log the training metrics every this many steps, as means over those steps."
    )
    to: ListOf[Literal["tensorboard", "wandb", "mlflow"]] = setting(
        list, doc="The experiment trackers that get the metrics as they are logged."
    )
    project: str | None = setting(
        None,
        doc="The name of the W&B project and the MLflow experiment. The default is `WANDB_PROJECT` or "
        "`MLFLOW_EXPERIMENT_NAME` from the environment, or else `distrain`.",
    )

    def check(self, place: Place) -> None:
        if self.project is not None and not self.project.strip():
            (place / "project").fail("it is empty; give a name, or leave it out")
        refused = sorted(set(self.project or "") & set("/\\#?%:"))
        if refused and "wandb" in self.to:
            (place / "project").fail(f"W&B refuses {' and '.join(refused)} in a project's name; choose another")
