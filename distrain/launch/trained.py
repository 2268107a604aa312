"""What evaluation and prediction share: a run's config and chosen weights, launched as a throwaway run."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from distrain.config.loading import with_given
from distrain.config.objects.given import DESCRIPTION
from distrain.config.overrides import check_evaluation, check_placement
from distrain.config.schema import is_within
from distrain.config.sections.data import Data, From
from distrain.config.sections.run import Config
from distrain.console.progress import Console
from distrain.errors import InputError
from distrain.launch import preflight, torchrun, training
from distrain.results.choice import ChosenWeights, Which
from distrain.results.run import Run
from distrain.runs import code_digests, identity
from distrain.runs.attempt import Evaluating
from distrain.runs.config_file import stored_config
from distrain.runs.horizon import length_at
from distrain.runs.outcome import Outcome
from distrain.runs.owner import OwnedRun
from distrain.storage import Location

READING = ("columns", "csv", "dtypes", "fill", "map", "pack")  # the settings that a source may have of its own


@dataclass(frozen=True)
class Trained:
    """`config` is the run's, with the overrides. `other_weights` are an `init_from` among those."""

    run: Run
    config: Config
    base: str
    chosen: ChosenWeights
    other_weights: str | dict[str, str] | None
    where: Evaluating

    def launch(
        self,
        config: Config,
        where: Evaluating,
        scratch: Location,
        on_ray: training.Launcher,
        owner: training.Owner = OwnedRun,
    ) -> Outcome:
        """Run the job in the `dir` of `config`. An average of checkpoints is written into `scratch`."""
        code = code_digests.digests(preflight.check_code(config))
        if torchrun.is_first():
            self._name_changes(code)
        weights = self.other_weights or self.chosen.as_init_from(scratch, write=torchrun.is_first())
        return training.run_to_end(replace(config, init_from=weights), self.base, on_ray, where, owner)

    def _name_changes(self, code: dict[str, str]) -> None:
        warn = Console(quiet=True).warn
        if edited := code_digests.edited(self.run.metadata.code or {}, code):
            warn(f"code has been edited since this run was trained: {', '.join(edited)}")
        for change in identity.forbidden(identity.changes(self.run.config, self.base, self.config, self.base)):
            if f".{DESCRIPTION}." in change.key:
                warn(f"an object is not as it was in training: {change}")


def open_trained(
    run: Run,
    overrides: dict[str, Any],
    which: Which,
    average: int | None,
    unused: Collection[str] = (),
) -> Trained:
    """It refuses overrides that would have no effect. `unused` are those of `READING` that the job has no use for."""
    folder, metadata = Location.given(run.dir), run.metadata
    config, base = stored_config(folder, metadata, _implied(overrides) | overrides)
    config = with_given(config, run.given)
    other_dir = overrides.get("dir") and Location.given(str(overrides["dir"]))
    check_evaluation(run.config, replace(config, dir=str(other_dir or folder), callbacks=run.config.callbacks))
    check_placement(config, overrides, torchrun.is_active())
    if "data.valid" in overrides:
        config = replace(config, data=_read_as_in_training(config.data, [*unused, *typed_settings(overrides)]))
    other_weights = config.init_from if "init_from" in overrides else None
    if other_weights and (which is not None or average is not None):
        option = "--average" if which is None else "--which"
        raise InputError(f"init_from: it names the weights to use, and so does {option}; leave one of them out")
    chosen = run.choose(which, average)
    step, position = chosen.checkpoint.step, chosen.checkpoint.manifest.position
    if config.micro_batch_size == "auto":
        config = replace(config, micro_batch_size=position.micro_batch_size)
    return Trained(
        run, config, base, chosen, other_weights, Evaluating(step, position.epoch, length_at(step, metadata))
    )


def typed_settings(overrides: Collection[str]) -> list[str]:
    """Those of `READING` that the overrides give."""
    return [name for name in READING if any(is_within(key, [f"data.{name}"]) for key in overrides)]


def _read_as_in_training(data: Data, left_alone: Collection[str]) -> Data:
    """For `--data`: if the training sources all have a `map` or the like of their own, it is wanted here too."""
    sources = [given for key, given in data.sources.items() if key.startswith("data.train")]
    given = [each for key, each in data.sources.items() if not key.startswith("data.train")]
    for name in (name for name in READING if name not in left_alone):
        own = [each.settings[name] for each in sources if isinstance(each, From) and name in each.settings]
        if len(own) < len(sources):
            continue
        if all(each == own[0] for each in own):
            data = replace(data, **{name: own[0]})
        elif name in ("map", "pack") and not all(isinstance(each, From) for each in given):
            raise InputError(
                f"data.valid: the run's sources each have their own {name}; say which this data needs, "
                f"as in --data '{{test: {{from: FILE, {name}: ...}}}}'"
            )
    return data


def _implied(overrides: dict[str, Any]) -> dict[str, Any]:
    """What the overrides need in order to take effect, unless they say otherwise."""
    implied: dict[str, Any] = {"cluster.workers": 0}
    if "batch_size" in overrides:
        implied["micro_batch_size"] = None
    if "validate.metric" in overrides:
        implied["validate.mode"] = "min"  # nothing is ranked
    return implied


def one_row(folder: Location, column: str) -> From:
    """A table that stands in for the training data, which a launch needs and these jobs do not read."""
    file = folder / "one-row.jsonl"
    if torchrun.is_first():
        file.write(json.dumps({column: 1}).encode())
    return From(str(file), {"columns": None, "dtypes": {}, "fill": {}, "map": None})
