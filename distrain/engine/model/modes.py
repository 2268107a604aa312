"""Which parts of a task stay in eval mode while it trains, as a frozen teacher or backbone does.

Eval mode alone says little, since `from_pretrained` gives it to a model that is about to be trained with dropout.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from distrain.task import Task


class EvalModeParts:
    """Puts a new task in training mode, but for the parts that were in eval mode and turn out not to learn."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._built_in_eval_mode = {
            f"{prefix}.{name}".lstrip("."): child
            for prefix, parent in task.named_modules()
            for name, child in parent.named_children()
            if parent.training and not child.training and [*child.parameters(), *child.buffers()]
        }
        self._idle: dict[str, list[nn.Parameter]] = {}  # the kept parts that could learn, with what they would train
        self._keep(path for path, part in self._built_in_eval_mode.items() if not _trainable(part))

    def keep_untrained(self, parameters: Mapping[str, nn.Parameter]) -> bool:
        """After an optimizer's first backward pass. Says whether it showed a part to be frozen, as by `no_grad`."""
        trained = set(parameters.values())

        def learns_nothing(part: nn.Module) -> bool:
            return all(each in trained and each.grad is None for each in _trainable(part))

        found = [path for path, part in self._built_in_eval_mode.items() if part.training and learns_nothing(part)]
        if not found or all(each.grad is None for each in trained):
            return False
        self._keep(found)
        self._find_idle()
        return True

    def release_those_that_learn(self) -> None:
        """One that got no gradient at first may begin to later, as a pretrained encoder does after a warm-up."""
        for path, parameters in list(self._idle.items()):
            if any(each.grad is not None for each in parameters):
                self._task._kept_in_eval_mode = tuple(kept for kept in self._task._kept_in_eval_mode if kept != path)
                self._task.get_submodule(path).train()
                del self._idle[path]

    def _keep(self, paths: Iterable[str]) -> None:
        """From now on, `task.train()` leaves these parts out."""
        self._task._kept_in_eval_mode = tuple(sorted({*self._task._kept_in_eval_mode, *paths}))
        self._task.train()

    def _find_idle(self) -> None:
        kept = {path: _trainable(self._task.get_submodule(path)) for path in self._task._kept_in_eval_mode}
        self._idle = {path: parameters for path, parameters in kept.items() if parameters}

    def state_dict(self) -> dict[str, Any]:
        """A callback may have put more parts in eval mode, or frozen them, at some earlier epoch."""
        return {
            "kept": list(self._task._kept_in_eval_mode),
            "eval": [path for path, module in self._task.named_modules() if not module.training],
            "frozen": [name for name, parameter in self._task.named_parameters() if not parameter.requires_grad],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        modules, parameters = dict(self._task.named_modules()), dict(self._task.named_parameters())
        self._keep(modules.keys() & set(state["kept"]))
        for path in modules.keys() & set(state["eval"]):
            modules[path].training = False
        for name in parameters.keys() & set(state["frozen"]):
            parameters[name].requires_grad_(False)
        self._find_idle()


def _trainable(part: nn.Module) -> list[nn.Parameter]:
    return [each for each in part.parameters() if each.requires_grad]
