"""Runs the user's code without letting it start Ray."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class WantsRay(BaseException):
    """Not an Exception, so that it gets past the handlers in Ray and in the user's code."""


@contextmanager
def ray_held_back() -> Iterator[None]:
    """Making any Ray Dataset calls `ray.init()` if Ray is not up (Ray 2.61), and that Ray would not be a quiet one."""
    trap = _Trap()
    trap.set()
    sys.meta_path.insert(0, trap)
    try:
        yield
    finally:
        sys.meta_path.remove(trap)
        if trap.init is not None:
            vars(sys.modules["ray"])["init"] = trap.init


class _Trap:
    """It is an import hook too, as the user's function may be the first to import Ray."""

    init: Any = None

    def set(self) -> None:
        ray = sys.modules.get("ray")
        if ray is not None and self.init is None and not ray.is_initialized():
            self.init, vars(ray)["init"] = ray.init, self._spring

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "ray.data":
            self.set()

    @staticmethod
    def _spring(*args: Any, **kwargs: Any) -> None:
        raise WantsRay
