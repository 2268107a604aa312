"""Every worker's metrics that the hub could still lose, so that any one survivor can report for them all."""

from collections import deque
from dataclasses import replace

from distrain.engine.healing import piggyback
from distrain.engine.healing.piggyback import Received
from distrain.engine.metrics.loss_outputs import add_entries
from distrain.hub.messages import Report
from distrain.metrics.sets import Sets
from distrain.metrics.totals import Totals


class Ledger:
    """The reports since the hub's last backup, each with the piggybacks of its steps."""

    def __init__(self) -> None:
        self._open: list[Received] = []
        self._closed: deque[tuple[Report, list[Received]]] = deque()

    def add(self, received: Received) -> None:
        self._open.append(received)

    def close(self, common: Report) -> None:
        """`common` is a report with the mark, and with only those totals that every worker knows."""
        self._closed.append((common, self._open))
        self._open = []

    def note_validation(self, totals: Sets) -> None:
        """The hub has merged the last report's validation into these."""
        self._closed[-1][0].valid = totals

    def forget_before(self, index: int) -> None:
        while self._closed and self._closed[0][0].index < index:
            self._closed.popleft()

    def whole_reports(self) -> list[Report]:
        """As worker 0 would have sent them, had it taken all the rows."""
        reports = []
        for common, turns in self._closed:
            train = Totals()
            for entries, _ in (tree for received in turns for tree in piggyback.decode(received)):
                add_entries(train, entries)
            train.merge(common.train)
            mark = common.mark and replace(common.mark, starts=False, rejoins=False)
            reports.append(replace(common, train=train, mark=mark))
        return reports
