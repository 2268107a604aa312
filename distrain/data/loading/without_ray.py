"""Runs the user's code without letting it start Ray.

Only calling a data function shows whether it gives a Ray Dataset, and making one calls `ray.init()` if Ray is not up
(Ray 2.61). That Ray would not be distrain's quiet one. Nor can distrain start its own first: a function that gives a
map-style Dataset must work with no Ray, as under torchrun.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class WantsRay(BaseException):
    """Raised in place of starting Ray. It is no Exception, so that it gets past Ray's handlers and the user's."""


@contextmanager
def ray_held_back() -> Iterator[None]:
    """Within the block `ray.init` raises `WantsRay`, unless Ray is up already."""
    patch = _InitPatch()
    patch.apply()
    sys.meta_path.insert(0, patch)
    try:
        yield
    finally:
        sys.meta_path.remove(patch)
        patch.undo()


class _InitPatch:
    """Replaces `ray.init`. It is an import hook too, as the user's function may be the first to import Ray."""

    _original: Any = None

    def apply(self) -> None:
        ray = sys.modules.get("ray")
        if ray is not None and self._original is None and not ray.is_initialized():
            self._original, vars(ray)["init"] = ray.init, _refuse

    def undo(self) -> None:
        if self._original is not None:
            vars(sys.modules["ray"])["init"] = self._original

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "ray.data":
            self.apply()


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise WantsRay
