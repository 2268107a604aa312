"""The tensors that go into and out of a block, within any tuples, lists, dicts and dataclasses, as FSDP finds them."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


def _items(value: Any) -> dict[Any, Any]:
    """None of anything but a container."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _refill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, dict):
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for name, item in items.items():
            object.__setattr__(container, name, item)


def change_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Only the containers in which something changes are copied."""
    if isinstance(value, torch.Tensor):
        return change(value)
    items = _items(value)
    changed = {key: change_tensors(item, change) for key, item in items.items()}
    if all(map(operator.is_, changed.values(), items.values())):
        return value
    if isinstance(value, tuple):
        return type(value)(*changed.values()) if hasattr(value, "_fields") else type(value)(changed.values())
    _refill(rebuilt := copy.copy(value), changed)
    return rebuilt


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in _items(value).values() for tensor in tensors_in(item)]


def group_input_gradients(block: nn.Module) -> None:
    """Has a block add up its own share of an input's gradient before it hands that on.

    FSDP has the same effect, and so would otherwise change the order of those sums.
    """

    def with_aliases(_: nn.Module, *given: Any) -> Any:
        # Autograd goes from the newest node to the oldest, and FSDP hands the gradients on from the first to the last.
        tensors = reversed(tensors_in(given))
        aliases = [each.view_as(each) if each.requires_grad and not each.is_sparse else each for each in tensors]
        return change_tensors(given, lambda _: aliases.pop())

    block.register_forward_pre_hook(torch.compiler.disable(with_aliases), with_kwargs=True)
    keep_changes_to_arguments(block)


def keep_changes_to_arguments(block: nn.Module) -> None:
    """Its pre-hooks so far hand it copies of its caller's lists and dicts. What it does to those reaches the caller."""
    call = _Call()
    block.register_forward_pre_hook(torch.compiler.disable(call.note_given), prepend=True, with_kwargs=True)
    block.register_forward_pre_hook(torch.compiler.disable(call.note_copies), with_kwargs=True)
    block.register_forward_hook(torch.compiler.disable(call.write_back))


class _Call:
    """A block's present call. Of each container that was copied, it knows the caller's and what the copy held."""

    def __init__(self) -> None:
        self._given: list[Any] = []
        self._pairs: list[tuple[Any, Any, dict[Any, Any]]] = []

    def note_given(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._given = [*args, *kwargs.values()]

    def note_copies(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._pairs, self._given = list(_replaced(self._given, [*args, *kwargs.values()])), []

    def write_back(self, *_: Any) -> None:
        pairs, self._pairs = self._pairs, []
        originals = {id(copied): own for own, copied, _ in pairs}
        for own, copied, before in pairs:
            now = _items(copied)
            if now.keys() != before.keys() or any(now[key] is not before[key] for key in now):
                _refill(own, {key: originals.get(id(item), item) for key, item in now.items()})


def _replaced(given: Any, copied: Any) -> Iterator[tuple[Any, Any, dict[Any, Any]]]:
    """What lies within `given` and was replaced in `copied`, with its replacement and that one's items."""
    theirs = _items(copied)
    for key, own in _items(given).items():
        if (other := theirs.get(key, own)) is not own:
            yield own, other, _items(other)
            yield from _replaced(own, other)
