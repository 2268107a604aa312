"""A new group's first collectives: the survivor that is furthest on, the donor, brings the others to its cut."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distrain.engine.callbacks import Callbacks
from distrain.engine.healing.cannot_heal import CannotHeal
from distrain.engine.healing.cut import Cut
from distrain.engine.healing.healable_loop import HealableLoop
from distrain.engine.healing.own_state import Estate, Inheritance
from distrain.engine.healing.resident import Resident
from distrain.engine.healing.without_gradients import without_gradients
from distrain.engine.parallel.ddp import Ddp
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.engine.train_state import TrainState
from distrain.hub.messages import WAITING, Link
from distrain.runs.attempt import Attempt
from distrain.task import Callback
from distrain.trees import map_tensors


class Standing(NamedTuple):
    """What a worker tells the others of its holding, if it has one."""

    progress: tuple[int, ...] = ()
    likeness: Any = None
    rank: int | None = None
    is_bound: bool = False
    flaw: str = ""


class Handover(NamedTuple):
    """The donor's plan. The `followers` take its state, and the others hold the same already.

    If it `rebuilds`, every worker builds the task and the callbacks anew, as on a resume.
    """

    generation: int
    cut: Cut
    followers: dict[int, Inheritance]
    hook: tuple[str, list[Any]] | None
    rebuilds: bool


def rejoin(attempt: Attempt, world: World, link: Link, resident: Resident, only_saves: bool) -> HealableLoop:
    """A collective. Raises CannotHeal on every worker if the survivors lack something that the run depends on."""
    attempt = replace(attempt, replays_scheduler=False, changed_options=())
    link.heartbeat.doing = WAITING
    standings: list[Standing] = world.gather(_standing(resident))
    donor = max(range(world.size), key=lambda rank: standings[rank].progress)
    plan = _plan_or_flaw(attempt, standings, resident, only_saves) if world.rank == donor else None
    handover: Handover | str = world.share(plan, donor)
    if isinstance(handover, str):
        raise CannotHeal(handover)
    attempt = replace(attempt, micro_batch_size=handover.cut.position.micro_batch_size)
    follows = world.rank in handover.followers
    received = _receive_state(world, resident, donor, follows) if handover.followers else None

    if follows:
        resident.holding, resident.flaw = None, "a second worker was lost while the first was being replaced"
    if handover.rebuilds:
        resident.discard()
        gc.collect()
    if not resident.state:
        link.heartbeat.doing = "building the task"
        resident.build_alone(attempt, world)
    link.heartbeat.doing = WAITING
    loop = _new_loop(attempt, world, link, resident, handover, only_saves)
    if follows:
        assert resident.state
        _follow(resident.state, loop.callbacks, received, handover, handover.followers[world.rank])
    resident.callbacks = loop.callbacks.all
    return loop


def _standing(resident: Resident) -> Standing:
    if not (holding := resident.holding):
        return Standing(is_bound=resident.is_bound, flaw=resident.flaw)
    cut, generation = holding.cut, holding.generation
    likeness = cut.likeness and (generation, cut.likeness)
    return Standing((generation, *cut.progress), likeness, holding.estate.rank, resident.is_bound)


def _plan_or_flaw(attempt: Attempt, standings: list[Standing], resident: Resident, only_saves: bool) -> Handover | str:
    if not (holding := resident.holding):
        return next(filter(None, (each.flaw for each in standings)), "no worker is left that holds the state")
    estate, cut, own = holding.estate, holding.cut, _standing(resident)
    is_resized = len(standings) != len(estate.table)
    if only_saves and not _can_be_stored(attempt, cut, estate):
        return "the survivors' state is not one that a checkpoint can hold"
    has_on_start = any(type(each).on_start is not Callback.on_start for each in resident.callbacks or ())
    rebuilds = any(each.is_bound for each in standings) or (is_resized and has_on_start)  # it may have noted its rank
    followers = {}
    try:
        for rank, standing in enumerate(standings):
            is_donor = (standing.rank, standing.progress) == (own.rank, own.progress)
            is_level = is_donor or (standing.likeness is not None and standing.likeness == own.likeness)
            place = _place_of(rank, standing, own) if is_resized else rank
            if rebuilds or not is_level or place != standing.rank:
                followers[rank] = estate.inheritance(place, is_resized)
    except CannotHeal as flaw:
        return str(flaw)
    hook = (estate.call.hook, estate.call.details) if estate.call else None
    return Handover(holding.generation, cut, followers, hook, rebuilds)


def _place_of(rank: int, standing: Standing, donors: Standing) -> int:
    """In a group of another size, the former rank whose own state a worker is to have. Worker 0's must live on."""
    was_with_the_donor = standing.progress[:1] == donors.progress[:1]
    return standing.rank if rank and was_with_the_donor and standing.rank is not None else 0


def _can_be_stored(attempt: Attempt, cut: Cut, estate: Estate) -> bool:
    """By fewer workers, so that a resume on the former number is the unbroken run."""
    has_history_by_worker = attempt.config.spike.rule != "quantile" and not attempt.config.exact
    return cut.is_between_steps and estate.has_one_task_state() and not has_history_by_worker


def _receive_state(world: World, resident: Resident, donor: int, follows: bool) -> Any:
    """Into new memory, so that no worker's own is half overwritten if the donor dies too."""
    if world.rank != donor:
        return world.share(None, donor, keeps=follows)
    assert resident.state and resident.holding
    callbacks = {number: state for number, state in resident.holding.estate.now.items() if isinstance(number, int)}
    state = (*resident.state.state_dict(), callbacks)
    world.share(state, donor, keeps=False)
    return map_tensors(state, lambda tensor: tensor.to("cpu", copy=True)) if follows else None


def _new_loop(
    attempt: Attempt, world: World, link: Link, resident: Resident, handover: Handover, only_saves: bool
) -> HealableLoop:
    state, train = resident.state, resident.train
    assert state and train
    state.regroup(attempt)
    with _all_trainable(state):
        strategy = resident.strategy = Ddp(attempt.config, world)
        strategy.connect(state.task, [turn.optimizer for turn in state.turns])
        valid, callbacks = resident.valid, resident.callbacks
        loop = HealableLoop(attempt, state, strategy, train, valid, link, callbacks, handover.cut, only_saves)
    resident.loop = loop
    generation, shares = resident.snapshots
    loop.rollback.take_over(handover.cut.rollback, shares if generation == handover.generation else {})
    return loop


@contextlib.contextmanager
def _all_trainable(state: TrainState) -> Iterator[None]:
    """As a newcomer's are. A callback may have frozen some of a survivor's since."""
    frozen = [each for turn in state.turns for each in turn.optimizer.parameters.values() if not each.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _follow(state: TrainState, callbacks: Callbacks, received: Any, handover: Handover, own: Inheritance) -> None:
    """The state is loaded again after each hook, since the donor's has had that hook's changes already."""
    weights, training, donors_callbacks = received

    def load(states_of_callbacks: dict[int, Any]) -> None:
        state.buffers.forget_late()
        state.load_state_dict(weights, training, "another worker")
        state.attributes.reset(state.attributes.changed())
        state.attributes.load_changed(own.attributes or {})
        state.attributes.load_extra_state(own.extra_state or {})
        for number, each in states_of_callbacks.items():
            if each is not None:
                callbacks.load_state_of(number, map_tensors(each, torch.clone))

    load(donors_callbacks | own.before)
    if callbacks.start_alone():
        load(donors_callbacks | own.before)
    if handover.hook and own.missed:
        for number in own.missed:
            _catch_up(callbacks, number, *handover.hook, is_needed=number in own.private)
        load({number: each for number, each in donors_callbacks.items() if number not in own.private})


def _catch_up(callbacks: Callbacks, number: int, hook: str, details: list[Any], is_needed: bool) -> None:
    """Unless its state `is_needed`, a callback is called only for what else it does, such as writing a file."""
    try:
        with without_gradients():
            callbacks.call_alone(number, hook, details)
    except (Exception, CannotHeal) as error:
        if is_needed or is_lost_peer(error):
            raise
