"""A config changed to suit a throwaway run."""

from dataclasses import replace

from distrain.config.sections.log import Log
from distrain.config.sections.run import Config


def for_throwaway_run(config: Config, folder: str) -> Config:
    """The config of a check or an evaluation, which runs in `folder` and must write nowhere else."""
    spike = replace(config.spike, exclude_batches_path=None)
    return replace(config, dir=folder, tune=None, log=Log(every=1), profile=None, spike=spike, branch_from=None)
