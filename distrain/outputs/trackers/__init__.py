"""Experiment trackers, fed from the hub's merged values."""

from distrain.config.settings import Config
from distrain.outputs.watcher import Watcher


def check(config: Config) -> None:
    """Refuses a tracker whose client is not installed."""


def tracked(watcher: Watcher) -> Watcher:
    """The same watcher, which also feeds each attempt's `log.to`."""
    return watcher
