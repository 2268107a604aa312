"""Draws one rescue: the regression with wrecked weights, under clipping alone and under distrain's guard.

python benchmarks/spikes/plot.py docs/spikes.png
"""

import sys
import tempfile
from pathlib import Path

from compare import Case, train
from matplotlib.figure import Figure

FIRST_STEP = 680


def main(out: str) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    with tempfile.TemporaryDirectory() as top:
        for guard, name, colour in (("clipping", "clipping alone", "#d95f02"), ("distrain", "recover", "#1f5fa8")):
            run = train(Case("regression", "wrecked weights", guard, seed=4), Path(tempfile.mkdtemp(dir=top)))
            lines = [line for line in run.records if line["phase"] == "train" and not line.get("summary")]
            losses = {line["step"]: line["metrics"]["loss"] for line in lines[FIRST_STEP:]}
            label = f"{name}: test error {run.ranking()[0]['value']:.4g}"
            axes.plot(list(losses), list(losses.values()), color=colour, linewidth=1, label=label)
            events = run.events
    rollback = next(event for event in events if event["kind"] == "rollback")
    at, to = rollback["step"], rollback["to"]
    alarms = [event["step"] for event in events if event["kind"] == "alarm" and to < event["step"] <= at]
    axes.plot(alarms, [losses[step] for step in alarms], ".", color=colour)
    notes = {
        f"snapshot of step {to}": ((to, losses[to]), (-130, 35)),
        f"step {alarms[0]}: the first alarm": ((alarms[0], losses[alarms[0]]), (-150, -60)),
        f"step {at}: the probe fails;\nback to the weights of step {to}": ((at, losses[at]), (35, -95)),
    }
    for text, (point, offset) in notes.items():
        axes.annotate(text, point, offset, textcoords="offset points", arrowprops={"arrowstyle": "-", "color": "grey"})
    axes.set(xlabel="step", ylabel="training loss", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
