"""Whether a user's task keeps the Split and Resume promises, found by running a few steps of it in this process."""

import tempfile
from dataclasses import replace

from distrain import data
from distrain.checking.finding import Finding
from distrain.checking.resume import check_resume
from distrain.checking.split import check_split
from distrain.config.log import Log
from distrain.config.settings import Config, Validate
from distrain.errors import InputError
from distrain.launch import preflight
from distrain.launch.inline import pick_device
from distrain.storage import Location

MOST_ROWS = 16


def check(config: Config, base: str) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="distrain-check-") as scratch:
        fitting = config.micro_batch_size if isinstance(config.micro_batch_size, int) else MOST_ROWS
        rows = max(min(config.batch_size, fitting, MOST_ROWS), 4)
        config = preflight.check(replace(config, dir=scratch, tune=None, log=Log(every=1), compile=False, profile=None))
        if data.needs_ray(config):
            raise InputError("data: `check` runs without Ray; for it, give a sample as data.train=FILE data.valid=FILE")
        scheduler = config.lr_scheduler if config.lr_scheduler and config.lr_scheduler.every != "validation" else None
        config = replace(config, data=replace(config.data, valid=None, loaders=0, drop_last=False), validate=Validate())
        config = replace(config, batch_size=rows, micro_batch_size=rows, accumulate=1, lr_scheduler=scheduler)
        config = replace(config, spike=replace(config.spike, exclude_batches_path=None))
        cache, device = Location(scratch) / "prepared", pick_device(config.cluster)
        data.prepare(config, cache)
        return [check_split(config, cache, device), check_resume(config, base, cache, device)]
