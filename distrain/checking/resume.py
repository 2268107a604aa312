"""Resume: three steps in one go against the same with a stop after the first, through real checkpoints."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from distrain import data
from distrain.checking.finding import Finding
from distrain.checkpoint.serialization import has_state_dict
from distrain.config.references import Use
from distrain.config.sections.run import Checkpointing, Config
from distrain.console.progress import Console
from distrain.engine.model.attributes import Attributes
from distrain.engine.parallel.world import World
from distrain.launch.in_process import lead
from distrain.launch.signals import Signals
from distrain.launch.training import meet_data
from distrain.results.run import Run, open_run
from distrain.runs.owner import OwnedRun
from distrain.storage import Location
from distrain.task import Callback, State

STEPS = 3

Afresh = Callable[[], AbstractContextManager[None]]  # undoes what a try does to objects in this process


def _loose_state(task: nn.Module) -> dict[str, Any]:
    """What the modules hold outside their state_dict, as text that can be compared."""
    saved, usual, found = task.state_dict().keys(), vars(nn.Module()).keys(), {}
    for path, module in task.named_modules():
        if type(module).__module__.startswith("torchmetrics"):
            continue
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            if name not in usual and not has_state_dict(value) and (full := f"{path}.{name}".lstrip(".")) not in saved:
                found[full] = repr(_gist(value))
    return found


def _gist(value: Any) -> Any:
    return value.detach().double().sum().item() if torch.is_tensor(value) else value


def check_resume(config: Config, base: str, cache: Location, device: torch.device, afresh: Afresh) -> Finding:
    drifted: set[str] = set()

    class Watch(Callback):
        def on_start(self, state: State) -> None:
            self.before, self.saved = _loose_state(state.task), Attributes(state.task, device)

        def on_step(self, state: State, loss: float, applied: bool) -> None:
            changed = {name for name, value in _loose_state(state.task).items() if self.before.get(name) != value}
            drifted.update(changed - set(self.saved.names()))

    config = replace(config, steps=STEPS, epochs=None, time_limit=None, checkpoint=Checkpointing(keep=1))
    config = replace(config, callbacks=[*config.callbacks, Use(Watch)])

    def attempt(name: str, stop_at_once: bool = False) -> Run:
        signals, console = Signals(), Console(quiet=True)
        signals.received = signal.SIGTERM if stop_at_once else None
        with afresh(), OwnedRun(replace(config, dir=f"{config.dir}/{name}"), base, console.warn) as run:
            run.cache = cache
            data.prepare(run.config, cache)
            outcome = meet_data(run, console.warn) or lead(run, run.attempt(1, 1), World(device), console, signals)
            run.end(outcome)
        if outcome.status == "failed":
            raise outcome.error(outcome.message)
        return open_run(run.folder)

    whole = attempt("whole")
    attempt("broken", stop_at_once=True)
    if _same(whole, attempt("broken")):
        detail = f"{STEPS} steps end bit for bit the same with a restart after the first"
        if drifted:
            detail += (
                f". But {', '.join(sorted(drifted)[:4])} changes and is not saved: see that it cannot matter later"
            )
        return Finding("Resume", True, detail)
    what = f"{STEPS} steps end differently with a restart after the first"
    if drifted:
        names, fix = ", ".join(sorted(drifted)[:4]), "register_buffer or get_extra_state, or work it out from ctx.step"
        return Finding("Resume", False, f"{what}. Likely cause: {names} changes but is not in state_dict; use {fix}.")
    if _same(whole, attempt("again")):
        cause = "state outside state_dict: in a global variable, a callback, the optimizer or the Dataset"
    else:
        cause = (
            "a global variable, the clock, an unseeded generator or a nondeterministic kernel: unbroken runs differ too"
        )
    return Finding("Resume", False, f"{what}. Likely cause: {cause}.")


def _same(a: Run, b: Run) -> bool:
    if [line["metrics"] for line in a.records] != [line["metrics"] for line in b.records]:
        return False
    theirs = b.weights()
    return all(torch.equal(value, theirs[name]) for name, value in a.weights().items() if torch.is_tensor(value))
