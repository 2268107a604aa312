"""Where Tune gets its trials: first those left open by an earlier start, then the searcher's new ones."""

from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search import SearchAlgorithm, Searcher, SearchGenerator

from distrain.config.loading import storable
from distrain.errors import InputError
from distrain.metrics.ranking import ranked
from distrain.ray.tune import results
from distrain.ray.tune.results import SCORE, Result
from distrain.ray.tune.space import Point, SeededSearch, Space
from distrain.runs.metadata import TrialRecord
from distrain.sweeps.sweep_state import SweepState


class Search:
    """The searcher. Nothing of it is stored: before its first new proposal, it is told the stored trials again.

    A seeded searcher proposes those once more, hears how each went, and so comes to the very state that it had. Once it
    proposes anything else, it gets the rest through `add_evaluated_point`, if it has that.
    """

    def __init__(self, sweep_state: SweepState, space: Space) -> None:
        self._sweep_state, self._space = sweep_state, space
        self._searcher, self._most = _searcher(sweep_state, space), space.most_trials(sweep_state.tune)
        is_stateless = isinstance(self._searcher, SeededSearch)
        self._proposals = len(sweep_state.entries) if is_stateless else 0
        self._unclaimed = [] if is_stateless else list(sweep_state.entries)  # stored, and not proposed in this start
        self._ids: dict[str, str] = {}  # the searcher's own, for the trials whose end it waits for
        self._added: set[str] = set()
        self._takes_points = True
        self._spent = False

    @property
    def exhausted(self) -> bool:
        return self._spent or len(self._sweep_state.entries) >= self._most

    def propose(self) -> TrialRecord | None:
        while not self.exhausted:
            trial_id = f"{self._proposals:03}"
            point = self._searcher.suggest(trial_id)
            if not isinstance(point, dict):
                self._spent = point == Searcher.FINISHED
                return None
            self._proposals += 1
            if stored := next((entry for entry in self._unclaimed if entry.point == storable(point)), None):
                self._claim(stored, trial_id)
            elif self._add_points():
                self._searcher.on_trial_complete(trial_id, error=True)  # it was proposed without knowing those
            else:
                entry = self._sweep_state.add(self._space.params(point), point)
                self._ids[entry.name] = trial_id
                return entry
        return None

    def observe(self, entry: TrialRecord, result: Result) -> None:
        if entry.name in self._ids:
            self._searcher.on_trial_result(self._ids[entry.name], result)

    def conclude(self, entry: TrialRecord) -> None:
        if entry.state != "open" and entry.name in self._ids:
            best = self._best(entry)
            self._searcher.on_trial_complete(self._ids.pop(entry.name), best, error=best is None)

    def _best(self, entry: TrialRecord) -> Result | None:
        """A trial is judged by its best validation, not its last."""
        known = results.history(self._sweep_state, entry) if entry.state in ("finished", "stopped") else []
        return next(iter(ranked(known, lambda each: each[SCORE], self._sweep_state.config.validate.mode)), None)

    def _claim(self, entry: TrialRecord, trial_id: str) -> None:
        self._unclaimed.remove(entry)
        if entry.name in self._added:  # it would count twice
            self._searcher.on_trial_complete(trial_id, error=True)
            return
        self._ids[entry.name] = trial_id
        for result in results.history(self._sweep_state, entry):
            self.observe(entry, result)
        self.conclude(entry)

    def _add_points(self) -> bool:
        """Tells it the unclaimed trials that are over. Returns whether it has learnt anything."""
        learnt = False
        for entry in self._unclaimed:
            if not self._takes_points or entry.state == "open" or entry.name in self._added:
                continue
            self._added.add(entry.name)
            if not (best := self._best(entry)):
                continue
            try:
                self._searcher.add_evaluated_point(entry.point, best[self._searcher.metric])
                learnt = True
            except (NotImplementedError, TypeError):  # the latter for a space that is a function, or several metrics
                self._takes_points = False
                self._added.remove(entry.name)
        return learnt


def _searcher(sweep_state: SweepState, space: Space) -> Searcher:
    chosen, config = sweep_state.tune.search, sweep_state.config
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
    if not chosen.set_search_properties(metric, mode, dict(space.domains)) and (space.domains or not own_goal):
        raise InputError("tune.search: a searcher with its own space needs its own metric and mode, and no tune.space")
    return chosen


class _Given(Searcher):
    point: Point

    def suggest(self, trial_id: str) -> Point:
        return self.point


class Supply(SearchAlgorithm):
    """Hands trials to Tune as paused, so that none starts before the scheduler chooses it.

    A population gets all its trials at once. Otherwise a trial is proposed only when a pool is free for it, so that the
    searcher knows as much as it can.
    """

    def __init__(
        self, search: Search, waiting: list[TrialRecord], most_live: float, halted: Callable[[], bool]
    ) -> None:
        self._search, self._waiting, self._most_live, self._halted = search, waiting, most_live, halted
        self._given = _Given()
        self._generator = SearchGenerator(self._given)
        self._live: list[Trial] = []
        self.entries: dict[str, TrialRecord] = {}

    def add_configurations(self, experiments: Any) -> None:
        self._generator.add_configurations(experiments)

    def next_trial(self) -> Trial | None:
        if self._halted() or self._count_live() >= self._most_live:
            return None
        entry = self._waiting.pop(0) if self._waiting else self._search.propose()
        if entry is None:
            return None
        self._given.point = entry.point
        trial: Trial = self._generator.next_trial()
        trial.set_status(Trial.PAUSED)
        self.entries[trial.trial_id] = entry
        self._live.append(trial)
        return trial

    def _count_live(self) -> int:
        self._live = [trial for trial in self._live if not trial.is_finished()]
        return len(self._live)

    def is_finished(self) -> bool:
        """Not until the last trial has ended: once this is true, Tune stops reusing its actors."""
        return not self._count_live() and (self._halted() or (self._search.exhausted and not self._waiting))
