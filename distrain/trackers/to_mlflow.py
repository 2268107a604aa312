"""MLflow, at `MLFLOW_TRACKING_URI` or else where MLflow puts runs by default."""

import contextlib
import fcntl
import glob
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from distrain.trackers.client import LoggedValues, TrackedRun

MAX_METRICS, MAX_PARAMS, MAX_NAME, MAX_VALUE = 1000, 100, 250, 6000  # MLflow's limits
STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
SQLITE, DRAFT = "sqlite:///", ".distrain-draft-"


class Client:
    def __init__(self, tracked: TrackedRun) -> None:
        # MLflow would try again for minutes without a word. The feeder tries again too, and says why.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        uri = os.environ.get("MLFLOW_TRACKING_URI")  # never remembered: it may hold a password
        if not uri:
            uri = tracked.notes.get("store") or mlflow.get_tracking_uri()
            tracked.remember(store=uri)
        with _locked(uri):
            _create_atomically(uri)
            self._client = mlflow.MlflowClient(uri)
            experiment = self._experiment(tracked.project("MLFLOW_EXPERIMENT_NAME"))
        run = self._earlier_run(tracked, experiment) or self._new_run(tracked, experiment)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        # MLflow cannot take points back, so each curve goes on from the last step that it has.
        self._reached = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._log_settings(run, dict(_dotted(tracked.config)))

    def _experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        try:
            return str(found.experiment_id if found else self._client.create_experiment(name))
        except MlflowException:
            if found := self._client.get_experiment_by_name(name):  # another trial was quicker
                return str(found.experiment_id)
            raise

    def _earlier_run(self, tracked: TrackedRun, experiment: str) -> Run | None:
        try:
            run = self._client.get_run(tracked.notes["run"]) if "run" in tracked.notes else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.experiment_id == experiment and run.info.lifecycle_stage == "active" else None

    def _new_run(self, tracked: TrackedRun, experiment: str) -> Run:
        tags = {"distrain.sweep": tracked.sweep} if tracked.sweep else {}
        run = self._client.create_run(experiment, tags=tags, run_name=tracked.name)
        tracked.remember(run=run.info.run_id)
        return run

    def _log_settings(self, run: Run, settings: dict[str, str]) -> None:
        """Log the settings as parameters. A parameter cannot be changed, so a setting's later value is a tag."""
        known = run.data.params
        params = [Param(key, value) for key, value in settings.items() if key not in known]
        tags = [
            RunTag(_legal(f"changed.{key}"), value)
            for key, value in settings.items()
            if known.get(key, value) != value or f"changed.{key}" in run.data.tags
        ]
        for start in range(0, len(params), MAX_PARAMS):
            self._client.log_batch(self._id, params=params[start : start + MAX_PARAMS])
        if tags:
            self._client.log_batch(self._id, tags=tags)

    def send(self, batch: list[LoggedValues]) -> None:
        metrics = [
            Metric(_legal(name), value, int(logged.at * 1000), logged.step)
            for logged in batch
            for name, value in logged.flat.items()
            if logged.step > self._reached.get(_legal(name), 0)
        ]
        for start in range(0, len(metrics), MAX_METRICS):
            self._client.log_batch(self._id, metrics=metrics[start : start + MAX_METRICS], synchronous=True)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, STATUSES[status])


@contextlib.contextmanager
def _locked(uri: str) -> Iterator[None]:
    """Lock a SQLite store's folder: two trials that create its tables at once leave it damaged."""
    with contextlib.ExitStack() as stack:
        if uri.startswith(SQLITE):
            with contextlib.suppress(OSError):  # not every file system has locks
                folder = os.path.dirname(os.path.abspath(uri.removeprefix(SQLITE)))
                os.makedirs(folder, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _create_atomically(uri: str) -> None:
    """Create a SQLite store under another name first. One that a kill cut short can never be opened (MLflow 3)."""
    path = uri.removeprefix(SQLITE)
    if path == uri or path == ":memory:" or "?" in path or os.path.lexists(path):
        return
    for leftover in glob.glob(f"{glob.escape(path)}{DRAFT}*"):
        os.remove(leftover)
    draft = f"{path}{DRAFT}{uuid.uuid4().hex[:8]}"  # MLflow keeps its connection to a name that it has opened
    mlflow.MlflowClient(f"{SQLITE}{draft}").search_experiments(max_results=1)
    os.replace(draft, path)


@cache
def _legal(name: str) -> str:
    """A name that MLflow takes. One that had to be changed gets a checksum, so that it stays apart from the others."""
    parts = [re.sub(r"[^\w.\- :]|^\.+|^$", "_", part) for part in name.split("/")]
    legal = "/".join(parts).encode()[: MAX_NAME - 9].decode(errors="ignore")  # it may become a file's name
    return name if legal == name else f"{legal}-{zlib.crc32(name.encode(errors='replace')):08x}"


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        elif value is not None:
            yield _legal(f"{prefix}{name}"), str(value)[:MAX_VALUE]
