"""Stops a training loop where a lost worker left it, and takes it up there in another group."""

from collections.abc import Mapping
from time import perf_counter

from distrain import layout
from distrain.data.source import Source
from distrain.engine.healing.cannot_heal import CannotHeal
from distrain.engine.healing.cut import Cut
from distrain.engine.healing.own_state import Estate
from distrain.engine.healing.without_gradients import without_gradients
from distrain.engine.loop import TrainingLoop
from distrain.engine.parallel.strategy import Strategy, Votes
from distrain.engine.train_state import TrainState
from distrain.hub.messages import Link, Report
from distrain.metrics.totals import Totals
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import INTERRUPTED, Outcome
from distrain.task import Callback


class HealableLoop(TrainingLoop):
    """Given a survivor's `cut`, it goes on from there instead of from a checkpoint, or `only_saves` there."""

    def __init__(
        self,
        attempt: Attempt,
        state: TrainState,
        strategy: Strategy,
        train: Source,
        valid: Mapping[str | None, Source],
        link: Link,
        kept: list[Callback] | None = None,
        cut: Cut | None = None,
        only_saves: bool = False,
    ) -> None:
        self._inherited, self._only_saves = cut, only_saves
        super().__init__(attempt, state, strategy, train, valid, link, kept, cut.position.copy() if cut else None)

    def cut(self) -> tuple[Cut, Estate]:
        """Once the loop has ended, as when a worker was lost. Raises CannotHeal if it has left no sound state."""
        callbacks, steps, own = self.callbacks, self._steps, self._backup and self._backup.own
        assert self._backup and own
        if self._errors.holds_one or self._spikes.error or self._writer.failure:
            raise CannotHeal("the run was about to end on an error")
        if callbacks.was_cut_short:
            raise CannotHeal("a callback was halfway through")
        if not self._position.step:
            raise CannotHeal("the first step was under way")
        steps.undo_turn()
        if self._is_validating:
            if callbacks.was_called("on_validation") and own.has_changed():
                raise CannotHeal("validation and a callback had changed the task's attributes")
            own.restore(all_of_them=True)
        elif unwatched := own.unwatched():
            raise CannotHeal(f"the task had only just begun to change its attribute {unwatched[0]}")
        self._state.torchmetrics.forget()
        self._reporter.report(self._mark())
        cut = Cut(
            position=self._position.copy(),
            taken=steps.taken,
            investigation=self._spikes.underway,
            call=callbacks.unfinished or callbacks.last_call,
            early_stop=self._early_stop,
            save_is_due=self._save_is_due,
            reports=self._backup.ledger.whole_reports(),
            next_report=self._reporter.index,
            times_heard=own.times_heard,
            rollback=self.rollback.handover(),
            reducers=[reducer.state_dict() for reducer in self._strategy.reducers],
            frozen=self._state.frozen.handover(),
        )
        return cut, own.estate()

    def _restore(self) -> None:
        if not (cut := self._inherited):
            super()._restore()
            return
        assert self._backup
        self._steps.taken, self._spikes.underway, self.callbacks.unfinished = cut.taken, cut.investigation, cut.call
        self._early_stop, self._save_is_due, self._reporter.index = cut.early_stop, cut.save_is_due, cut.next_report
        for report in cut.reports:
            self._backup.ledger.close(report)
        for reducer, state in zip(self._strategy.reducers, cut.reducers, strict=True):
            reducer.load_state_dict(state)
        self._state.frozen.take_over(cut.frozen, self._attempt.folder / layout.CHECKPOINTS)

    def _start(self) -> Outcome | None:
        return self._rejoin(self._inherited) if self._inherited else super()._start()

    def _rejoin(self, cut: Cut) -> Outcome | None:
        """The hub merges nothing until every worker has got here, so it is never ahead of one that is left behind."""
        position, world = self._position, self._world
        self._exchange()
        self.has_begun = self._has_work_to_save = True
        for report in cut.reports:
            self._link.send(report if world.is_rank_zero else Report(report.index, world.rank, Totals(), Totals()))
        torn = self._link.ask(self._reporter.report(self._mark(starts=True, rejoins=True))).torn
        self._began = perf_counter() - position.seconds
        if any(is_best and (step < position.step or cut.taken) for step, is_best in torn.items()):
            raise CannotHeal("a lost worker was writing one of the best checkpoints")
        self._save_is_due |= bool(torn) or self.rollback.has_lost_its_way_back
        if self._only_saves:
            self._write_checkpoint(INTERRUPTED, self._contents.unfinished_work(self._early_stop))
            return INTERRUPTED
        if investigation := self._spikes.underway:
            must_roll_back = investigation.has_rewound
            counts = position.turns[self._state.turns[investigation.turn].name]
            if not self._spikes.investigate(investigation, counts) and must_roll_back:
                raise CannotHeal("the weights from before a rollback were needed again")
        if cut.taken:
            return None
        with without_gradients():
            self._finish_interrupted_hook()
        if not position.settled and position.step % self._config.log.every == 0:
            self._report(closes_window=True)
        return self._after_step(Votes())
