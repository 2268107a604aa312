"""Where Tune gets its trials: first those left open by an earlier start, then the searcher's new ones."""

from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search import SearchAlgorithm, Searcher, SearchGenerator

from distrain.config.loading import storable
from distrain.errors import InputError
from distrain.metrics.ranking import ranked
from distrain.ray.tune import results
from distrain.ray.tune.results import SCORE, TuneResult
from distrain.ray.tune.space import Point, SeededSearch, Space
from distrain.runs.metadata import TrialRecord
from distrain.sweeps.sweep_state import SweepState


class Search:
    """A sweep's searcher. Its state is not stored: before its first new proposal, the stored trials are replayed.

    A seeded searcher proposes those once more, hears how each went, and so comes to the very state that it had. Once it
    proposes anything else, it gets the rest through `add_evaluated_point`, if it has that.
    """

    def __init__(self, sweep: SweepState, space: Space) -> None:
        self._sweep, self._space = sweep, space
        self._searcher = _searcher(sweep, space)
        self._max_trials = space.max_trials(sweep.tune)
        is_stateless = isinstance(self._searcher, SeededSearch)
        self._proposals = len(sweep.trials) if is_stateless else 0
        self._unclaimed = [] if is_stateless else list(sweep.trials)  # stored, and not proposed in this start
        self._ids: dict[str, str] = {}  # the searcher's own, for the trials whose end it waits for
        self._added: set[str] = set()
        self._takes_points = True
        self._is_finished = False

    @property
    def exhausted(self) -> bool:
        return self._is_finished or len(self._sweep.trials) >= self._max_trials

    def propose(self) -> TrialRecord | None:
        while not self.exhausted:
            trial_id = f"{self._proposals:03}"
            point = self._searcher.suggest(trial_id)
            if not isinstance(point, dict):
                self._is_finished = point == Searcher.FINISHED
                return None
            self._proposals += 1
            if stored := next((record for record in self._unclaimed if record.point == storable(point)), None):
                self._claim(stored, trial_id)
            elif self._add_points():
                self._searcher.on_trial_complete(trial_id, error=True)  # it was proposed without knowing those
            else:
                record = self._sweep.add(self._space.params(point), point)
                self._ids[record.name] = trial_id
                return record
        return None

    def observe(self, record: TrialRecord, result: TuneResult) -> None:
        if record.name in self._ids:
            self._searcher.on_trial_result(self._ids[record.name], result)

    def conclude(self, record: TrialRecord) -> None:
        if record.state != "open" and record.name in self._ids:
            best = self._best(record)
            self._searcher.on_trial_complete(self._ids.pop(record.name), best, error=best is None)

    def _best(self, record: TrialRecord) -> TuneResult | None:
        """The trial's best validation, by which it is judged. None unless it finished or was stopped."""
        known = results.history(self._sweep, record) if record.state in ("finished", "stopped") else []
        return next(iter(ranked(known, lambda each: each[SCORE], self._sweep.config.validate.mode)), None)

    def _claim(self, record: TrialRecord, trial_id: str) -> None:
        self._unclaimed.remove(record)
        if record.name in self._added:  # it would count twice
            self._searcher.on_trial_complete(trial_id, error=True)
            return
        self._ids[record.name] = trial_id
        for result in results.history(self._sweep, record):
            self.observe(record, result)
        self.conclude(record)

    def _add_points(self) -> bool:
        """Tells it the unclaimed trials that are over. Returns whether it has learnt anything."""
        learnt = False
        for record in self._unclaimed:
            if not self._takes_points or record.state == "open" or record.name in self._added:
                continue
            self._added.add(record.name)
            if not (best := self._best(record)):
                continue
            try:
                self._searcher.add_evaluated_point(record.point, best[self._searcher.metric])
                learnt = True
            except (NotImplementedError, TypeError):  # the latter for a space that is a function, or several metrics
                self._takes_points = False
                self._added.remove(record.name)
        return learnt


def _searcher(sweep: SweepState, space: Space) -> Searcher:
    chosen, config = sweep.tune.search, sweep.config
    if chosen == "random":
        return SeededSearch(space, config.seed)
    if chosen == "optuna":
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        chosen = OptunaSearch(seed=config.seed % 2**32)
    if not isinstance(chosen, Searcher):
        raise InputError(f"tune.search: {type(chosen).__name__} is not a Tune Searcher; `random` covers grids")
    own_goal = chosen.metric and chosen.mode
    metric, mode = (None, None) if own_goal else (SCORE, config.validate.mode)
    takes_space = chosen.set_search_properties(metric, mode, dict(space.domains))
    is_self_contained = own_goal and not space.domains
    if not takes_space and not is_self_contained:
        raise InputError("tune.search: a searcher with its own space needs its own metric and mode, and no tune.space")
    return chosen


class _FixedPoint(Searcher):
    """Suggests whatever `point` is, so that Tune's own generator can build a Trial for it."""

    point: Point

    def suggest(self, trial_id: str) -> Point:
        return self.point


class TrialSource(SearchAlgorithm):
    """Hands trials to Tune as paused, so that none starts before the scheduler chooses it.

    A population gets all its trials at once. Otherwise a trial is proposed only when it can start, so that the searcher
    knows as much as it can.
    """

    def __init__(self, search: Search, waiting: list[TrialRecord], max_live: float, halted: Callable[[], bool]) -> None:
        self._search, self._waiting, self._max_live, self._halted = search, waiting, max_live, halted
        self._fixed = _FixedPoint()
        self._generator = SearchGenerator(self._fixed)
        self._live: list[Trial] = []
        self.records: dict[str, TrialRecord] = {}  # by Tune's id

    def add_configurations(self, experiments: Any) -> None:
        self._generator.add_configurations(experiments)

    def next_trial(self) -> Trial | None:
        if self._halted() or self._count_live() >= self._max_live:
            return None
        record = self._waiting.pop(0) if self._waiting else self._search.propose()
        if record is None:
            return None
        self._fixed.point = record.point
        trial: Trial = self._generator.next_trial()
        trial.set_status(Trial.PAUSED)
        self.records[trial.trial_id] = record
        self._live.append(trial)
        return trial

    def _count_live(self) -> int:
        self._live = [trial for trial in self._live if not trial.is_finished()]
        return len(self._live)

    def is_finished(self) -> bool:
        """Whether the last trial has ended. It must not be true sooner, as Tune then stops reusing its actors."""
        if self._count_live():
            return False
        return self._halted() or (self._search.exhausted and not self._waiting)
