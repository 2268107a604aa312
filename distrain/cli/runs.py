"""The commands that train."""

import distrain
from distrain.cli.arguments import ConfigFile, Folder, Overrides


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the run in the config's dir, or continue it."""
    distrain.train(config, overrides or ())


def tune(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the sweep in the config's dir, or continue it."""
    distrain.tune(config, overrides or ())


def resume(folder: Folder, overrides: Overrides = None) -> None:
    """Continue a run or a sweep, failed trials included, under the config stored with it."""
    distrain.resume(folder, overrides or ())
