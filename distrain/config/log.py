"""The `log` section."""

from dataclasses import dataclass

from distrain.config.schema import setting


@dataclass(frozen=True, kw_only=True)
class Log:
    every: int = setting(50, at_least=1, doc="Steps in each logged window of training means.")
