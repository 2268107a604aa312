"""Gets the objects of a config to the workers: the same ones to each, and with nothing lost on the way."""

from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import torch.distributed as dist

from distrain.config.loading import given_objects, map_uses
from distrain.config.objects.given import GivenObject
from distrain.config.sections.run import Config
from distrain.engine.parallel.world import World
from distrain.errors import InputError
from distrain.task import Callback, Task
from distrain.torch_internals import gradient_hooks


def check_objects(config: Config) -> None:
    for key, given in given_objects(config).items():
        base = {"task": Task, "callback": Callback}.get(given.role, object)
        if not isinstance(given.value, base):
            raise InputError(f"{key}: this is a {type(given.value).__name__}; it must be a distrain.{base.__name__}")
    if not config.task.given:
        return
    for name, parameter in config.task.load().named_parameters():
        if gradient_hooks(parameter):
            raise InputError(
                f"task: {name} has a gradient hook, which torch leaves out of a copy; give the task's class, or a "
                "function that builds it, in place of the object"
            )


def require_picklable(objects: Mapping[str, GivenObject], dumps: Callable[[Any], bytes]) -> None:
    for key, given in objects.items():
        try:
            dumps(given.value)
        except Exception as error:
            raise InputError(
                f"{key}: the {type(given.value).__name__} object cannot be sent to the workers ({error}); open its "
                "files and connections only when they are first used, or give a class or function that builds it"
            ) from None


def with_first_workers_objects(config: Config, world: World) -> Config:
    """A collective, for workers that have each run the user's script, and may each have drawn other weights or rows.

    Only those objects travel that differ from worker 0's. The callbacks go with the task, whose parts they may hold.
    """
    objects = given_objects(config)
    if world.size == 1 or not objects:
        return config
    digests: list[Any] = [None] * world.size
    compared = {key: each.digest() for key, each in objects.items() if each.role != "callback"}
    dist.all_gather_object(digests, compared)
    differing = {key for key in digests[0] if any(each.get(key) != digests[0][key] for each in digests)}
    if not differing:
        return config
    sent = {key: each for key, each in objects.items() if ("task" if each.role == "callback" else key) in differing}
    message = [_pickled(sent) if world.is_rank_zero else None]
    dist.broadcast_object_list(message, src=0)
    if isinstance(message[0], InputError):
        raise message[0]
    if world.is_rank_zero:
        return config
    received = cloudpickle.loads(message[0])
    shared: Config = map_uses(config, lambda use: use.of(received[use.place.key]) if use.place.key in sent else use)
    return shared


def _pickled(objects: Mapping[str, GivenObject]) -> bytes | InputError:
    try:
        return bytes(cloudpickle.dumps(objects))
    except Exception:
        try:
            require_picklable(objects, cloudpickle.dumps)
        except InputError as error:
            return InputError(f"{error}. Nothing is sent if all workers build equal objects, as after manual_seed")
        raise
