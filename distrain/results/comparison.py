"""Several runs side by side: how each did, and the settings in which they differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distrain import layout
from distrain.config.changes import differences
from distrain.config.loading import storable
from distrain.metrics.totals import finite_or_none
from distrain.redaction import WITHHELD, redact, redacted
from distrain.results.run import Run
from distrain.results.series import is_loss
from distrain.results.sweep import Sweep
from distrain.runs import journal
from distrain.storage import Location


@dataclass(frozen=True)
class ComparedRun:
    """`train` has its last training losses, and `valid` its best checkpoint's metrics, keyed `set/metric` by set."""

    name: str
    run: Run
    train: dict[str, float | None]
    valid: dict[str, float | None]


class Comparison:
    """Runs in the order given. A sweep stands for its best trial.

    `settings` maps the dotted key of each one that differs to its value in each run, with secrets masked. `code` does
    the same for the digests of the user's files.
    """

    def __init__(self, opened: Sequence[Run | Sweep]) -> None:
        runs = [each if isinstance(each, Run) else each.best_run() for each in opened]
        configs = [storable(run.config) | {"dir": None} for run in runs]  # first, so that all their secrets are known
        names = short_names([redact(run.dir) for run in runs])
        self.runs = [ComparedRun(name, run, *_results(run)) for name, run in zip(names, runs, strict=True)]
        self.settings = differing_settings(configs)
        self.code = _differing_code([run.metadata.code or {} for run in runs])

    def summary(self) -> dict[str, Any]:
        """What `show --json` prints."""
        runs = [
            {"name": each.name, "dir": redact(each.run.dir)}
            | each.run.summary()
            | {"train": each.train, "valid": each.valid}
            for each in self.runs
        ]
        return dict(finite_or_none({"runs": runs, "settings": self.settings, "code": self.code}))


def short_names(folders: Sequence[str]) -> list[str]:
    """Each path without the leading folders that all of them share."""
    parts = [folder.rstrip("/").split("/") for folder in folders]
    shared = 0
    while all(len(each) > shared + 1 and each[shared] == parts[0][shared] for each in parts):
        shared += 1
    return ["/".join(each[shared:]) for each in parts]


def _results(run: Run) -> tuple[dict[str, float | None], dict[str, float | None]]:
    train: dict[str, float | None] = {}
    valid: dict[str, float | None] = {}
    best = run.best
    is_in_history = best in run.checkpoints  # and was not set aside by PBT
    for line in journal.read(Location(run.dir), layout.METRICS):
        if line["phase"] == "train" and not line.get("summary"):
            train = line["metrics"]
        elif line["phase"] == "valid" and best and is_in_history and line["step"] == best.step:
            prefix = f"{line['set']}/" if "set" in line else ""
            valid |= {prefix + name: value for name, value in line["metrics"].items()}
    return {name: value for name, value in train.items() if is_loss(name)}, valid


def differing_settings(configs: Sequence[Any]) -> dict[str, list[Any]]:
    """Of stored configs. A secret that differs is listed, and shows as the mask on all sides."""
    configs = [_without_module_folders(each) for each in configs]
    return dict(_differing(configs, [_masked(redacted(each)) for each in configs], ""))


def _without_module_folders(value: Any, name: Any = None) -> Any:
    """A module is stored with its folder only if an extended file named it, which makes no difference to the run."""
    if isinstance(value, dict):
        return {key: _without_module_folders(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_module_folders(item) for item in value]
    is_module = name == "use" and isinstance(value, str) and ".py:" not in value
    return value.rpartition("/")[2] if is_module else value


def _masked(value: Any) -> Any:
    """One run's secret may be another's ordinary argument."""
    if isinstance(value, dict):
        return {_masked(name): _masked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _differing(values: Sequence[Any], shown: Sequence[Any], key: str) -> Iterator[tuple[str, list[Any]]]:
    """`shown` are the same `values`, masked. Each difference is named by its deepest key."""
    if not _differ(values, key):
        return
    found: list[tuple[str, list[Any]]] = []
    for name in _names_within(shown, key):
        inner = [[_entry(each, name) for each in side] for side in (values, shown)]
        found += _differing(inner[0], inner[1], f"{key}.{name}" if key else str(name))
    known = shown if WITHHELD in str(values) else values  # a secret that was not stored is not known to differ
    if found:
        yield from found
    elif _differ(known, key):
        yield key, list(shown)


def _differ(values: Sequence[Any], key: str) -> bool:
    return any(next(differences(values[0], other, key), None) for other in values[1:])


def _names_within(values: Sequence[Any], key: str) -> list[Any]:
    """The keys or places of values that are alike enough to be compared part by part."""
    if key != "accumulate" and all(isinstance(each, dict) for each in values):
        return list(dict.fromkeys(name for each in values for name in each))
    are_lists_alike = all(isinstance(each, list) and len(each) == len(values[0]) for each in values)
    if are_lists_alike and all(isinstance(item, dict) for each in values for item in each):
        return list(range(len(values[0])))
    return []


def _entry(container: Any, name: Any) -> Any:
    return container.get(name) if isinstance(container, dict) else container[name]


def _differing_code(digests: Sequence[dict[str, str]]) -> dict[str, list[str | None]]:
    """A file that only one run has goes with a setting, or an import, that differs."""
    files = dict.fromkeys(file for each in digests for file in each)
    found = {file: [each.get(file) for each in digests] for file in files}
    return {file: versions for file, versions in found.items() if len(set(versions) - {None}) > 1}
