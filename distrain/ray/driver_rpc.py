"""Lets actors call the driver, which Ray has no way to do. It is apart from `tune` so that it starts quickly."""

import asyncio
import contextlib
import itertools
import threading
import traceback
import uuid
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class DriverRpc:
    """An actor that queues calls until the driver takes them, and passes its replies back."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[tuple[int, str, tuple[Any, ...]]] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def call(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        await self._calls.put((number, method, arguments))
        return await reply

    async def take(self) -> tuple[int, str, tuple[Any, ...]]:
        return await self._calls.get()

    async def reply(self, number: int, value: Any, error: str | None) -> None:
        reply = self._replies.pop(number)
        if error:
            reply.set_exception(RuntimeError(error))
        else:
            reply.set_result(value)


@contextlib.contextmanager
def serving(target: object) -> Iterator[str]:
    """Yields the name of an actor whose `call(method, ...)` runs that method of `target`, in a thread of its own."""
    name = f"distrain-driver-rpc-{uuid.uuid4().hex}"
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(DriverRpc).options(name=name, num_cpus=0, scheduling_strategy=here).remote()

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        outcome: tuple[Any, str | None]
        try:
            outcome = (getattr(target, method)(*arguments), None)
        except Exception:
            outcome = (None, traceback.format_exc())
        actor.reply.remote(number, *outcome)

    def listen() -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):
            while True:
                threading.Thread(target=answer, args=ray.get(actor.take.remote()), daemon=True).start()

    listener = threading.Thread(target=listen, name="distrain-driver-rpc", daemon=True)
    listener.start()
    try:
        yield name
    finally:
        ray.kill(actor)
        listener.join(10)
