"""Calls the callbacks' `on_validation`, and adds the metrics that they return to the validation's own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from distrain.config.sections.run import Config
from distrain.data.loading.moving import to_device
from distrain.data.source import ShortBatch
from distrain.engine.callbacks import Call, Callbacks
from distrain.engine.metrics import returned
from distrain.engine.metrics.returned import Returned
from distrain.engine.validation import Validator
from distrain.errors import InputError, suggest
from distrain.hub.messages import WAITING
from distrain.metrics.sets import Sets, keyed_means, merge_sets
from distrain.metrics.totals import Totals
from distrain.schedule.plan import deal, whole_set
from distrain.seeding import Purpose, derive, seed_globals

HOOK = "on_validation"


class Completed(NamedTuple):
    """What a worker reports of a validation. `scored_early` says that the score was there before the callbacks."""

    totals: Sets
    scored_by: list[int]
    scored_early: bool


class ValidationCallbacks:
    """The part of a validation that comes before the hub's.

    The workers merge their totals here, so that the hub logs and ranks a validation only when it is complete. What is
    merged so far is kept in the `Call`, which is saved after an error: the callbacks that were through are not called
    again, and their metrics are not lost.
    """

    def __init__(self, config: Config, callbacks: Callbacks, validator: Validator) -> None:
        self._config, self._callbacks, self._validator = config, callbacks, validator
        self._world, self._errors = validator.world, validator.errors
        self._states_before: dict[int, Any] = {}
        self.confirm: Callable[[], None] | None = None  # a collective after each callback, if the run can heal

    def run(self, own: Sets, on_score: Callable[[float], None] | None = None) -> Completed:
        """A collective. `own` are this worker's totals.

        `on_score` gets the value of `validate.metric` before the callbacks, if it does not wait for one of them.
        """
        if not self._callbacks.have(HOOK):
            return Completed(own, [], scored_early=False)
        is_resumed = self._callbacks.was_interrupted_in(HOOK)
        sets = merge_sets(self._world.gather(own))
        call = self._callbacks.begin(HOOK, keyed_means(sets, self._config.derived))
        call.totals = call.totals or _stored(sets)
        sets = {name: Totals.from_state_dict(state) for name, state in call.totals}
        first, metric = next(iter(sets)), self._config.validate.metric
        score = call.details[0].get(metric if first is None else f"{first}/{metric}")
        if on_score and score is not None and not is_resumed:
            on_score(score)
        for number in self._callbacks.still_due(call):
            with self._undone_if_broken(call, number) if self.confirm else contextlib.nullcontext():
                self._call_one(call, number, sets)
        reported = sets if self._world.is_rank_zero else {name: Totals() for name in sets}
        return Completed(reported, call.scored_by, scored_early=score is not None)

    def conclude(self, is_logged: bool) -> None:
        """A validation that the hub has refused will be made again, by callbacks that must not remember this one."""
        if not is_logged:
            self._callbacks.states_to_save |= self._states_before
        self._states_before = {}

    @contextlib.contextmanager
    def _undone_if_broken(self, call: Call, number: int) -> Iterator[None]:
        """If a worker is lost, all call this callback again. That cannot be if it has changed the model."""
        callbacks, (sample, options) = self._callbacks, self._callbacks.look_at_model()
        totals, scored_by = call.totals, call.scored_by
        try:
            yield
            assert self.confirm
            self.confirm()
        except Exception as error:
            if self._world.is_broken_by(error):
                call.done, call.totals, call.scored_by = number, totals, scored_by
                sample_now, options_now = callbacks.look_at_model()
                is_unchanged = options_now == options and torch.equal(sample_now, sample)
                callbacks.was_cut_short = not (is_unchanged and number in self._states_before)
                if not callbacks.was_cut_short:
                    callbacks.load_state_of(number, self._states_before[number])
            raise

    def _call_one(self, call: Call, number: int, sets: Sets) -> None:
        callbacks, errors, who = self._callbacks, self._errors, self._callbacks.name_of(number, HOOK)
        own, given = Returned(), keyed_means(sets, self._config.derived)
        before = callbacks.copy_of_state(number)
        self._states_before |= before
        callbacks.states_to_save = before
        with errors.caught():
            result = callbacks.call_on_validation(number, dict(given), functools.partial(self._batches, own))
            own.take(result, given, who)
            if not own:  # it need not be called again, even if it has failed on another worker
                call.done, callbacks.states_to_save = number + 1, {}
        self._validator.heartbeat.doing = WAITING
        errors.stop_if_any()
        parts = self._world.gather(own)
        call.done, callbacks.states_to_save = number, before
        with errors.caught():
            if metrics := returned.merged(parts, who):
                returned.add_to(sets, metrics, self._config.derived, who)
                call.totals, call.scored_by = _stored(sets), [*call.scored_by, number]
            call.done, callbacks.states_to_save = number + 1, {}
        errors.stop_if_any()

    def _batches(self, own: Returned, name: str | None, whole: bool) -> Iterator[Any]:
        """What `state.valid_batches` gives. Random numbers follow the batch, and not the worker that has it."""
        validator, world = self._validator, self._world
        name = next(iter(validator.sets)) if name is None else name
        if name not in validator.sets:
            known = [each for each in validator.sets if each]
            remedy = suggest(str(name), known) if known else "the one that there is has no name, so give none"
            raise InputError(f"state.valid_batches: there is no validation set called {name}; {remedy}")
        if not whole:
            own.shares_read.add(name)
        source, (rank, workers) = validator.sets[name], (0, 1) if whole else (world.rank, world.size)
        share = deal(whole_set(source.rows), validator.micro_batch_size, rank, workers, source.extent.buckets)
        with contextlib.closing(source.read(share)) as batches:
            for where, batch in zip(share, batches, strict=True):
                validator.heartbeat.tick()
                self._errors.show_progress()
                batch, rows = batch if isinstance(batch, ShortBatch) else (batch, where.rows)
                if rows:
                    seed_globals(derive(self._config.seed, Purpose.CALLBACK, where.step, where.part), world.device)
                    yield batch if world.device.type == "cpu" else to_device(batch, world.device)


def _stored(sets: Mapping[str | None, Totals]) -> list[list[Any]]:
    return [[name, totals.state_dict()] for name, totals in sets.items()]
