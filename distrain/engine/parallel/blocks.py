"""A model's blocks: the modules that `shard` gathers, and `recompute` computes again, one at a time."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from distrain.checkpoint.weights import plain_name
from distrain.config.schema import Place
from distrain.errors import suggest

Blocks = dict[str, nn.Module]  # by path


def find_blocks(task: nn.Module, setting: bool | list[str], place: Place) -> Blocks:
    """Those that patterns name, or else the usual ones. None lies within another."""
    if isinstance(setting, list):
        return _named(task, setting, place)
    return _usual(task, nn.ModuleList) or _usual(task, nn.Sequential)


def require_blocks(blocks: Blocks, place: Place) -> Blocks:
    if not blocks:
        place.fail(
            "the task has no blocks, so no memory would be saved. Put its layers in a ModuleList, or name the "
            f"modules, as in `{place.key}: [encoder, decoder.layers.*]`"
        )
    return blocks


def _usual(task: nn.Module, container: type[nn.Module]) -> Blocks:
    """A Hugging Face model's `_no_split_modules`, and the children of other models' containers."""

    def within(path: str, parent: nn.Module, kinds: set[str]) -> Iterator[tuple[str, nn.Module]]:
        kinds = kinds.union(getattr(parent, "_no_split_modules", None) or ())
        for name, child in parent.named_children():
            is_listed = any(kind.__name__ in kinds for kind in type(child).__mro__)
            holds_listed = any(type(each).__name__ in kinds for each in child.modules())
            if _can_be_block(child) and (is_listed or (isinstance(parent, container) and not holds_listed)):
                yield plain_name(f"{path}{name}"), child
            else:
                yield from within(f"{path}{name}.", child, kinds)

    return _once_each(within("", task, set()))


def _named(task: nn.Module, patterns: list[str], place: Place) -> Blocks:
    """A container that is never called, such as a ModuleList, stands for its children."""
    modules = {plain_name(path): module for path, module in task.named_modules() if path}
    for pattern in patterns:
        if not any(fnmatchcase(path, pattern) for path in modules):
            place.fail(f"{pattern} matches no module; {suggest(pattern, modules)}")

    def within(path: str, parent: nn.Module, is_named: bool) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            full = plain_name(f"{path}{name}")
            matches = is_named or any(fnmatchcase(full, pattern) for pattern in patterns)
            if matches and _can_be_block(child):
                yield full, child
            else:
                yield from within(f"{path}{name}.", child, matches)

    return _once_each(within("", task, False))


def _can_be_block(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None


def _once_each(found: Iterator[tuple[str, nn.Module]]) -> Blocks:
    paths: dict[nn.Module, str] = {}
    for path, module in found:
        paths.setdefault(module, path)
    return {path: module for module, path in paths.items()}


def untied(task: nn.Module, blocks: Blocks) -> Blocks:
    """Those that share no parameter with a module outside them."""
    holders = Counter(each for block in blocks.values() for each in block.parameters())
    waiting, inside = [task], set(blocks.values())
    while waiting:
        module = waiting.pop()
        holders.update(module.parameters(recurse=False))
        waiting += [child for child in module.children() if child not in inside]
    return {path: block for path, block in blocks.items() if all(holders[each] == 1 for each in block.parameters())}
