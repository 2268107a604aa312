"""Split: the first step's probe on more rows, and with no allowance for statistics that follow the split."""

import torch

from distrain import data
from distrain.checking.finding import Finding
from distrain.config.sections.run import Config
from distrain.engine.model.model import build_task
from distrain.engine.model.modes import EvalModeParts
from distrain.engine.split_probe.comparison import compare
from distrain.storage import Location


def check_split(config: Config, cache: Location, device: torch.device) -> Finding:
    task, source = build_task(config, device).to(device), data.open_train(config, cache)
    EvalModeParts(task)  # puts it in the modes that training would
    rows = min(config.batch_total, source.rows)
    if rows < 2:
        return Finding("Split", True, "It takes 2 rows, and there is 1", tried=False)
    found = compare(task, config, source, device, rows)
    noise = " and ".join(found.noise)
    noise = noise and f" Apart from that, {noise}, which are the same only with the same micro_batch_size."
    if found.difference:
        return Finding("Split", False, found.difference + noise)
    if found.statistics:
        remedy = "Set micro_batch_size to make the micro-batches the same on any number of workers."
        return Finding("Split", False, f"{'; '.join(found.statistics)}, so the result follows the split. {remedy}")
    if found.obstacle:
        return Finding("Split", True, f"Nothing could be compared, as {found.obstacle}.", tried=False)
    return Finding("Split", True, f"{rows} rows give the same loss and gradient whole and in parts.{noise}")
