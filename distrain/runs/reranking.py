"""Mends a run that has been minimising a score such as accuracy."""

from dataclasses import replace
from itertools import islice

from distrain import layout
from distrain.checkpoint.store import Checkpoint
from distrain.config.direction import lower_is_better
from distrain.config.sections.run import Config
from distrain.metrics.ranking import Standing, watched
from distrain.runs import journal
from distrain.storage import Location


def may_rerank(stored: Config) -> bool:
    """Not if the scores have set the rate, as then the mode has shaped the training itself."""
    scheduler = stored.lr_scheduler
    follows_mode = scheduler and scheduler.every == "validation" and "mode" not in scheduler.maker.args
    is_suspect = stored.validate.mode == "min" and not lower_is_better(stored.validate.metric, stored.derived)
    return is_suspect and not follows_mode


def reranked(checkpoint: Checkpoint, run: Location, config: Config) -> Checkpoint:
    """With the best score and the patience that its history gives under this config's mode."""
    manifest, standing = checkpoint.manifest, Standing()
    for line in watched(islice(journal.read(run, layout.METRICS), manifest.lengths.metrics)):
        standing.record(line["step"], line["metrics"].get(config.validate.metric), config.validate.mode)
    return replace(checkpoint, manifest=replace(manifest, hub=manifest.hub._replace(standing=standing)))
