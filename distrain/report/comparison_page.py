"""Draws the plots of a page that compares runs, and gathers the rest of what templates/comparison.html shows."""

from distrain import layout
from distrain.console import side_by_side
from distrain.metrics.ranking import ranked
from distrain.report import drawing
from distrain.report.gallery import Gallery
from distrain.report.overlays import Overlaid, overlay_plots
from distrain.report.rendering import render
from distrain.results.comparison import Comparison
from distrain.results.series import History
from distrain.runs import journal
from distrain.runs.config_file import shown_config
from distrain.storage import Location


def comparison_page(comparison: Comparison, gallery: Gallery) -> str:
    """Runs that are ranked by different metrics have no best among them."""
    runs = [each.run for each in comparison.runs]
    metric, mode = runs[0].metric, runs[0].metadata.mode
    have_one_goal = all((run.metric, run.metadata.mode) == (metric, mode) for run in runs)
    scores = [run.best.value if run.best and have_one_goal else None for run in runs]
    ranking = ranked(range(len(runs)), scores.__getitem__, mode)
    colours = dict(zip(sorted(ranking[: len(drawing.PALETTE)]), drawing.PALETTE, strict=False))
    leader = comparison.runs[ranking[0]]
    best = leader.run.best if have_one_goal else None
    overlaid = (
        Overlaid(each.name, History(journal.read(Location(each.run.dir), layout.METRICS)), colours.get(number), 1.3)
        for number, each in enumerate(comparison.runs)
    )
    star = (best.step, best.value) if best and best.value is not None else None
    validation_plots, training_plots = overlay_plots(overlaid, "run", metric, star, gallery)
    return render(
        "comparison.html",
        name=f"{len(runs)} runs",
        status="",
        reason="",
        settings="",
        runs=comparison.runs,
        colours=[colours.get(number, drawing.GREY) for number in range(len(runs))],
        leader=leader if best else None,
        result_rows=side_by_side.result_rows(comparison),
        setting_rows=side_by_side.setting_rows(comparison),
        validation_plots=validation_plots,
        training_plots=training_plots,
        configs=[(each.name, shown_config(Location(each.run.dir))) for each in comparison.runs],
    )
