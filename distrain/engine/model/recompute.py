"""`recompute`: a block keeps only its inputs, and is computed again in the backward pass.

torch replays its own generators. The others, the block's buffers, and the lists, dicts and Hugging Face caches that it
is given are seen to here, so that the second computation equals the first and leaves no trace.
"""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distrain.config.schema import Place
from distrain.engine.parallel.blocks import find_blocks, require_blocks
from distrain.objects import reachable
from distrain.seeding import OwnGenerators
from distrain.torch_internals import buffer_table, non_persistent_buffers
from distrain.trees import map_tensors


def recompute_blocks(task: nn.Module, setting: bool | list[str]) -> None:
    """It replaces each block's `forward`. A wrapping module would rename the parameters."""
    place, generators = Place("recompute"), OwnGenerators(task)
    for block in require_blocks(find_blocks(task, setting, place), place).values():
        block.forward = functools.partial(_forward, block, block.forward, generators)


def _forward(
    block: nn.Module, forward: Callable[..., Any], generators: OwnGenerators, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # the compiler replays no side effect
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
    buffers = {
        (module, name): None if buffer is None else buffer.clone()
        for module in block.modules()
        for name, buffer in buffer_table(module).items()
        if name not in non_persistent_buffers(module)
    }
    states = _random_states(generators)
    before = {id(each): _copy(each) for each in (*args, *kwargs.values()) if _may_change(each)}
    calls = 0

    def run(*given: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1:
            return forward(*given, **kwargs)

        def as_it_was(value: Any) -> Any:
            return _copy(before[id(value)]) if id(value) in before else value

        with _with_buffers(buffers), _with_random_states(generators, states):
            return forward(*map(as_it_was, given), **{name: as_it_was(value) for name, value in kwargs.items()})

    return checkpoint(run, *args, use_reentrant=False)


def _may_change(value: Any) -> bool:
    """A layer appends its keys and values to a cache, in training too, unless the model was given use_cache=False."""
    is_cache = any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)
    return is_cache or isinstance(value, list | dict)


def _copy(value: Any) -> Any:
    """With the same tensors."""
    if isinstance(value, list | dict):
        return map_tensors(value, lambda tensor: tensor)
    return copy.deepcopy(value, {id(each): each for each in reachable(value) if isinstance(each, torch.Tensor)})


@contextlib.contextmanager
def _with_buffers(buffers: dict[tuple[nn.Module, str], torch.Tensor | None]) -> Iterator[None]:
    now = {(module, name): buffer_table(module)[name] for module, name in buffers}
    try:
        for (module, name), buffer in buffers.items():
            buffer_table(module)[name] = None if buffer is None else buffer.clone()
        yield
    finally:
        for (module, name), buffer in now.items():
            buffer_table(module)[name] = buffer


def _random_states(generators: OwnGenerators) -> tuple[Any, Any, Any]:
    return random.getstate(), np.random.get_state(), generators.states()


@contextlib.contextmanager
def _with_random_states(generators: OwnGenerators, states: tuple[Any, Any, Any]) -> Iterator[None]:
    def put(python: Any, numpy: Any, own: Any) -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        generators.load_states(own)

    now = _random_states(generators)
    put(*states)
    try:
        yield
    finally:
        put(*now)
