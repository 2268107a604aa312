"""Predictions for new rows: launches the prediction job as an evaluation is launched, and joins what it writes.

The throwaway run's folder lies beside the output, and stays until that is whole, so that the same command goes on.
"""

import hashlib
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType
from typing import Any

from pyarrow.fs import FileType

from distrain import data, layout
from distrain.config.loading import storable
from distrain.config.references import Use
from distrain.config.sections.data import From
from distrain.config.sections.run import BatchBudget, Config
from distrain.config.throwaway import for_throwaway_run
from distrain.console.formatting import counted, short_path
from distrain.data import unlabelled
from distrain.data.formats.files import find_files, list_files
from distrain.data.stages.progress import progress
from distrain.data.tables.lineage import Recipe
from distrain.errors import InputError
from distrain.launch import preflight, torchrun, training
from distrain.launch.trained import Trained, one_row, open_trained, typed_settings
from distrain.predictions import output, parts
from distrain.results.choice import Which
from distrain.results.run import Run
from distrain.runs.attempt import Predicting
from distrain.runs.outcome import Outcome
from distrain.runs.owner import Log, OwnedRun
from distrain.schedule.plan import Extent
from distrain.storage import Location, is_url

_RECORD, _PARTS = "prediction.json", "parts"


@dataclass(frozen=True)
class _Request:
    """`sources` has a digest for each thing that the predictions depend on, but for the data's fingerprint.

    A run whose batches go by a `budget` had about `usual_rows` in a micro-batch.
    """

    out: Location
    weights: str
    sources: dict[str, str]
    budget: BatchBudget | None
    usual_rows: int


def predict(
    run: Run, overrides: dict[str, Any], which: Which, average: int | None, out: Location, on_ray: training.Launcher
) -> None:
    """The rows are those of `data.valid` among the overrides."""
    try:
        _predict(run, overrides, which, average, out, on_ray)
    except InputError as error:  # in the terms of this command, and not of the run that carries it out
        message = re.sub(r"\bdata\.valid(?=[:\s])", "--data", re.sub(r"^dir:", "--out:", str(error)))
        raise type(error)(message.replace("choose another dir", "choose another --out")) from None


def _predict(
    run: Run, overrides: dict[str, Any], which: Which, average: int | None, out: Location, on_ray: training.Launcher
) -> None:
    output.check_writable(out)
    output.check_replaceable(out)
    trained = open_trained(run, overrides, which, average, unused=["pack"])
    folder = _folder_beside(out)
    config = _for_prediction(trained.config, run.config, overrides, folder)
    if isinstance(path := config.data.valid, str) and any(_is_same(each.location, out) for each in find_files(path)[1]):
        raise InputError(f"--out: {out} is among the files of --data; name another")
    budget, position = trained.config.batch_size, trained.chosen.checkpoint.manifest.position
    rows_in_batch = position.rows_seen / max(position.step, 1) / max(config.factors.values())
    request = _Request(
        out=out,
        weights=str(trained.other_weights or f"{trained.chosen} of {run.dir}"),
        sources=_sources(config, trained),
        budget=budget if isinstance(budget, BatchBudget) else None,
        usual_rows=int(rows_in_batch * config.batch_total / trained.config.batch_total),
    )
    try:
        stand_in = one_row(folder, "row")
        config = replace(config, data=replace(config.data, train=stand_in))
        scratch = folder / request.sources["weights"]  # another command may be at work here, on other weights
        trained.launch(config, trained.where, scratch, on_ray, partial(_OwnedPrediction, request))
    finally:
        if torchrun.is_first() and not (folder / layout.LEASE).exists():
            folder.remove()


def _folder_beside(out: Location) -> Location:
    """Hidden, so that it is not read with a folder of Parquet files."""
    address, mark, query = str(out).partition("?") if is_url(str(out)) else (str(out), "", "")
    parent, _, name = address.rpartition("/")
    return Location(f"{parent}/.{name}.distrain{mark}{query}")


def _is_same(one: Location, other: Location) -> bool:
    return os.path.realpath(one.path) == os.path.realpath(other.path) if one.local else one.path == other.path


def _for_prediction(config: Config, stored: Config, overrides: Mapping[str, Any], folder: Location) -> Config:
    """Its batches have a number of rows that no count of workers bears on. Under a budget, that is still the budget."""
    given: object = config.data.valid
    if isinstance(given, dict) and len(given) == 1:
        given = next(iter(given.values()))
    if not isinstance(given, str | Use | From):
        raise InputError("--data: give one table or Dataset to predict for")
    own, origin = (given.settings, given.origin) if isinstance(given, From) else ({}, given)
    typed = [*own, *typed_settings(overrides)]
    settings = replace(config.data, train=origin, valid=origin, **own)
    if settings.pack and "pack" in typed:
        raise InputError("data.pack: predictions are made for each row, so rows are not packed; leave this out")
    size = config.micro_batch_size if isinstance(config.micro_batch_size, int) else config.batch_total
    config = replace(for_throwaway_run(config, str(folder)), data=settings, callbacks=[], ema=None)
    config = preflight.check_code(replace(config, batch_size=size, micro_batch_size=size))
    if preflight.lacks_method(config.task, "predict"):
        raise InputError(
            f"task: {config.task.name} has no predict method; add `def predict(self, batch, ctx)`, which returns a "
            "dict of columns"
        )
    assert isinstance(config.data.valid, str | Use)
    return replace(
        config, data=unlabelled.for_prediction(config.data, config.data.valid, stored.data, config.seed, typed)
    )


def _sources(config: Config, trained: Trained) -> dict[str, str]:
    origin = config.data.valid
    loading = [*([origin] if isinstance(origin, Use) else []), *config.data.functions]
    settings = (config.task, replace(config.data, loaders=0), config.seed, config.precision, config.params)
    weights: list[Any] = [each.manifest for each in trained.chosen.checkpoints]
    others = trained.other_weights or {}
    for source in map(Location, [others] if isinstance(others, str) else others.values()):
        info = source.info()
        weights += [others, info.size, info.mtime_ns, list_files(source, []) if info.type == FileType.Directory else ()]
    # Large data's fingerprint is of samples, so the dates of its files count too, and of those that code names.
    recipes = [Recipe(use) for use in loading]
    inputs = [file for recipe in recipes for file in recipe.files(Location(trained.run.dir)).values()]
    inputs += find_files(origin)[1] if isinstance(origin, str) else []
    files = [(each.name, each.size, each.modified) for each in inputs]
    found = {
        "weights": weights,
        "data": (files, [use.given.digest() for use in loading if use.given]),
        "settings": (storable(settings), config.micro_batch_size, storable(trained.config.batch_size)),
        "code": [recipe.code for recipe in (Recipe(config.task), *recipes)],
    }
    return {name: hashlib.sha256(ascii(value).encode()).hexdigest()[:24] for name, value in found.items()}


class _OwnedPrediction(OwnedRun):
    """The throwaway run's owner. It keeps the parts only of the very same prediction, and joins them at the end."""

    def __init__(self, request: _Request, config: Config, base: str, log: Log) -> None:
        super().__init__(config, base, log)
        self._request, self._is_written = request, False

    def _start_afresh(self) -> None:
        self._store()

    @property
    def _predicting(self) -> Predicting | None:
        return self.evaluating and self.evaluating.predicting

    def meet_data(self, extent: Extent, fingerprints: Mapping[str, str]) -> None:
        assert self.evaluating
        super().meet_data(extent, fingerprints)
        rows, budget = data.open_valid(self.config, self.cache)[None].rows, self._request.budget
        if self.config.data.map and (before := unlabelled.count_unmapped(self.config, self.cache)) != rows:
            self._log(f"data.map makes {rows:,} rows of the {before:,} in the data, and the predictions are for those")
        if budget:
            longest = unlabelled.longest_row(self.config, budget, self.cache)
            size = int(self.config.batch_total // longest) if longest else self._request.usual_rows
            self.config = replace(self.config, micro_batch_size=max(size, 1))
        self.evaluating = self.evaluating._replace(predicting=Predicting(self._parts(fingerprints["data.valid"]), rows))

    def _parts(self, fingerprint: str) -> Location:
        """Each beginning gets a new folder, which no worker that is left from an earlier one can write to."""
        sources, record = self._request.sources, (self.folder / _RECORD).read_json()
        if record:
            changed = {name for name, digest in sources.items() if record["sources"].get(name) != digest}
            changed |= {"data"} if data.change_in(record["fingerprint"], fingerprint) else set()
            earlier = self.folder / _PARTS / record["parts"]
            if not changed:
                return earlier
            if parts.written(earlier):
                self._log(f"an unfinished prediction had other {' and '.join(sorted(changed))}, so this starts anew")
        (self.folder / _PARTS).remove()
        name = uuid.uuid4().hex
        (self.folder / _RECORD).write_json({"sources": sources, "fingerprint": fingerprint, "parts": name})
        return self.folder / _PARTS / name

    def begin(self) -> Outcome | None:
        assert self._predicting
        folder, rows = self._predicting
        left = sum(gap.rows for gap in parts.missing(parts.written(folder), rows))
        if left < rows:
            self._log(f"going on from an unfinished prediction, which has {rows - left:,} of {counted(rows, 'row')}")
        return super().begin() if left else Outcome("finished")

    def end(self, outcome: Outcome) -> None:
        if outcome.status == "finished" and self._predicting:
            (folder, rows), out = self._predicting, self._request.out
            with progress(f"Writing {short_path(str(out))}", rows) as advance:
                output.join(folder, rows, out, self._request.weights, advance)
            self._is_written = True
        elif outcome.status == "interrupted":
            self._log(f"the rows so far are kept in {short_path(str(self.folder))}; to go on, run the same command")
        super().end(outcome)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        super().__exit__(kind, error, trace)
        is_refused = isinstance(error, InputError) and not (self.folder / _PARTS).names()
        if (self._is_written or is_refused) and not self.lease.lost:
            self.folder.remove()
