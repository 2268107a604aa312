"""A step with each GPU-only optimisation on and off, for a model whose steps are short enough to show a small gain."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from cases import Batch, Case, Transformer
from part import Part
from switches import SWITCHES, Switch
from timing import GPT2, Entrant, case_of, halved, take_turns, with_distrain
from torch import Tensor

import distrain

COLUMNS = ["Optimisation", "Workload", "A step with it", "Without it", "Ratio"]
SHORT = GPT2 | {"words": 8192, "layers": 4}
NOISE = "None: the same run twice"
MOST_ROUNDS = 3


class Laden(Transformer):
    """It gets rows with ballast, as large as images, and reads only their tokens."""

    def forward(self, batch: Batch) -> Tensor:
        return super().forward({"x": batch["x"][:, : len(self.place) + 1]})


class LargeBatches(Case):
    """Its table is read once in each of `epochs`, as all the steps' rows would take gigabytes."""

    @property
    def epochs(self) -> int:
        return max((self.warm_up + self.steps) // 10, 1)

    def table(self, workers: int) -> Batch:
        tokens = super().table(workers)["x"]
        return {"x": F.pad(tokens[: len(tokens) // self.epochs], (0, 95 * tokens.shape[1]))}


class Idle(distrain.Callback):
    def on_step(self, state: Any, loss: float, applied: bool) -> None:
        """It is enough that distrain has to call it."""


def workloads_of(part: Part) -> dict[str, tuple[Case, dict[str, Any]]]:
    case = case_of(SHORT, part)
    # A batch's copy can overlap only the kernels of an earlier micro-batch of its step.
    large = LargeBatches(*halved(case, part)._replace(model=Laden, accumulate=2))
    wide = case._replace(shape=case.shape | {"width": max(case.shape["width"], 192)})  # under 1 MiB is not watched
    return {
        "plain": (case, {}),
        "large batches": (large, {"epochs": large.epochs}),
        "exact": (case, {"exact": True, "micro_batch_size": case.rows}),
        "frozen blocks": (wide, {"freeze": ["blocks"]}),
        "a callback": (case, {"callbacks": [Idle]}),
    }


def without(switch: Switch, part: Part, settings: dict[str, Any], case: Case) -> float:
    with switch.off():
        return with_distrain(part, settings, case)


def figures(on: Entrant, off: Entrant) -> list[str]:
    return [*(each.excuse or f"{each.median * 1e3:.2f} ms" for each in (on, off)), off.over(on)]


def main() -> None:
    part = Part.begin()
    entrants: dict[str, Entrant] = {}
    for workload, (case, settings) in workloads_of(part).items():
        entrants[workload] = Entrant(case, partial(with_distrain, part, settings))
        for switch in (each for each in SWITCHES if each.workload == workload):
            entrants[switch.name] = Entrant(case, partial(without, switch, part, settings))
        if workload == "plain":
            entrants[NOISE] = Entrant(case, entrants[workload].loop)
    rows = {NOISE: "plain"} | {switch.name: switch.workload for switch in SWITCHES}

    def show() -> None:
        cells = ([name, workload, *figures(entrants[workload], entrants[name])] for name, workload in rows.items())
        part.write_table(COLUMNS, cells)

    take_turns(part, entrants, MOST_ROUNDS, show)


if __name__ == "__main__":
    main()
