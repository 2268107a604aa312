"""Decides what the passes of a step leave behind in the task's buffers and extra state."""

import contextlib
from collections.abc import Iterator

from distrain.engine.model.buffers import Buffers
from distrain.engine.model.model import Model
from distrain.engine.parallel.rounds import Pass


class Traces:
    """A filler leaves nothing. If `exact`, each pass starts from the step's state, and the first one's is kept.

    The model's own `buffers` remember the step's state.
    """

    def __init__(self, model: Model, exact: bool) -> None:
        self._exact, self._at_start = exact, model.buffers
        self._after_first, self._before_filler, self._before_extra = (
            Buffers(model.task, model.attributes) for _ in range(3)
        )
        self._last: Pass | None = None
        self._has_first = False

    def before(self, coming: Pass) -> None:
        """After the previous backward pass, which may read what its forward pass wrote."""
        last, self._last = self._last, coming._replace(batch=None)
        if self._exact and last:
            if _is_first(last):
                self._after_first.remember()
                self._has_first = True
            self._at_start.restore()
        elif not self._exact:
            if last and last.is_filler:
                self._before_filler.restore()
            if coming.is_filler:
                self._before_filler.remember()

    def finish(self) -> None:
        """After the step's last backward pass. A second call does nothing."""
        last, has_first = self._last, self._has_first
        self._last, self._has_first = None, False
        if last and self._exact and not _is_first(last):
            (self._after_first if has_first else self._at_start).restore()
        elif last and last.is_filler:
            self._before_filler.restore()

    @contextlib.contextmanager
    def extra_passes(self) -> Iterator[None]:
        """Around passes that will be run again."""
        self._before_extra.remember()
        yield
        self._before_extra.restore()

    def before_extra(self) -> None:
        if self._exact:
            self._at_start.restore()


def _is_first(each: Pass) -> bool:
    return each.where.part == 0 and not each.is_filler
