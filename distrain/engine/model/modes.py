"""Which parts of a task stay in eval mode while it trains, as a frozen teacher or backbone does.

Eval mode alone says little, since `from_pretrained` gives it to a model that is about to be trained with dropout.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from distrain.task import Task


def start_training(task: Task) -> dict[str, nn.Module]:
    """Puts a new task in training mode. Returns the parts that were in eval mode under a parent that was not."""
    parts = {
        f"{prefix}.{name}".lstrip("."): child
        for prefix, parent in task.named_modules()
        for name, child in parent.named_children()
        if parent.training and not child.training and [*child.parameters(), *child.buffers()]
    }
    frozen = [path for path, part in parts.items() if not any(each.requires_grad for each in part.parameters())]
    keep_in_eval_mode(task, frozen)
    return parts


def keep_in_eval_mode(task: Task, paths: Iterable[str]) -> None:
    """From now on, `task.train()` leaves these parts out."""
    task._kept_in_eval_mode = tuple(sorted({*task._kept_in_eval_mode, *paths}))
    task.train()


def release(task: Task, path: str) -> None:
    task._kept_in_eval_mode = tuple(kept for kept in task._kept_in_eval_mode if kept != path)
    task.get_submodule(path).train()


def switched_off(task: Task) -> dict[str, Any]:
    """For a checkpoint. A callback may have put more parts in eval mode, or frozen them, at some earlier epoch."""
    return {
        "kept": list(task._kept_in_eval_mode),
        "eval": [path for path, module in task.named_modules() if not module.training],
        "frozen": [name for name, parameter in task.named_parameters() if not parameter.requires_grad],
    }


def switch_off(task: Task, stored: dict[str, Any]) -> None:
    modules, parameters = dict(task.named_modules()), dict(task.named_parameters())
    keep_in_eval_mode(task, modules.keys() & set(stored["kept"]))
    for path in modules.keys() & set(stored["eval"]):
        modules[path].training = False
    for name in parameters.keys() & set(stored["frozen"]):
        parameters[name].requires_grad_(False)
