"""run.json and sweep.json, as typed records. The keys written here are the stored format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distrain import layout
from distrain.errors import InputError
from distrain.runs.fork import Fork
from distrain.storage import Location

T = TypeVar("T")


@dataclass(kw_only=True)
class Metadata:
    """What a run and a sweep both record.

    `base` is the project's folder, from which the config's paths start, and `dir` the folder that this was written
    to. `metric` and `mode` rank validations. `changes` are those of settings and code between starts.
    """

    base: str = ""
    dir: str = ""
    metric: str = ""
    mode: str = "min"
    changes: list[dict[str, Any]] = field(default_factory=list)

    def _shared_json(self) -> dict[str, Any]:
        place = {"base": self.base, "dir": self.dir}
        return {"format": layout.FORMAT, **place, "metric": self.metric, "mode": self.mode, "changes": self.changes}


def _shared_fields(stored: dict[str, Any]) -> dict[str, Any]:
    place = dict(base=stored["base"], dir=stored["dir"])  # noqa: C408
    return dict(place, metric=stored["metric"], mode=stored["mode"], changes=stored.get("changes", []))


@dataclass(kw_only=True)
class RunMetadata(Metadata):
    """run.json. `curve_steps` is the length that curves span, and `data` each set's fingerprint by its setting.

    `code` has the digests of the user's files; it is None until a run has trained under a distrain that takes them.
    Only a branch has a `fork`.
    """

    attempts: list[dict[str, Any]] = field(default_factory=list)
    curve_steps: int | None = None
    data: dict[str, str] = field(default_factory=dict)
    code: dict[str, str] | None = None
    micro_batch_size_is_set: bool = True
    fork: Fork | None = None

    def write(self, folder: Location) -> None:
        own = {
            "attempts": self.attempts,
            "curve_steps": self.curve_steps,
            "data": self.data,
            "code": self.code,
            "micro_batch_size_is_set": self.micro_batch_size_is_set,
            "fork": self.fork and self.fork.to_json(),
        }
        known = {key: value for key, value in own.items() if value is not None}
        (folder / layout.METADATA).write_json(self._shared_json() | known)

    @classmethod
    def read(cls, folder: Location) -> "RunMetadata | None":
        """None if the folder holds no run."""
        return _read(folder, layout.METADATA, cls._from_json)

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> "RunMetadata":
        return cls(
            **_shared_fields(stored),
            attempts=stored["attempts"],
            curve_steps=stored.get("curve_steps"),
            data=stored.get("data", {}),
            code=stored.get("code"),
            micro_batch_size_is_set=stored.get("micro_batch_size_is_set", True),
            fork=Fork.from_json(stored["fork"]) if "fork" in stored else None,
        )


@dataclass
class TrialRecord:
    """A trial in sweep.json. Its `state` is open, finished, stopped, failed or diverged.

    Secrets in `params` are masked. `point` is the values as Tune sees them, from which they can be had whole.
    `error` is for a failure that left no run to tell of it. `earlier` has the params that PBT has replaced, each
    with the last step taken under them.
    """

    name: str
    params: dict[str, Any]
    point: dict[str, Any]
    state: str = "open"
    error: str | None = None
    stop_at: int | None = None
    earlier: list[list[Any]] = field(default_factory=list)

    def params_at(self, step: int) -> dict[str, Any]:
        return next((params for until, params in self.earlier if step <= until), self.params)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "params": self.params,
            "point": self.point,
            "state": self.state,
            "error": self.error,
            "stop_at": self.stop_at,
            "earlier": self.earlier,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrialRecord":
        return cls(
            name=stored["name"],
            params=stored["params"],
            point=stored["point"],
            state=stored.get("state", "open"),
            error=stored.get("error"),
            stop_at=stored.get("stop_at"),
            earlier=stored.get("earlier", []),
        )


@dataclass(kw_only=True)
class SweepMetadata(Metadata):
    """sweep.json. `keys` are the searched settings, and `seconds` the time spent over all starts."""

    status: str
    reason: str
    keys: list[str]
    seconds: float
    trials: list[TrialRecord]

    def write(self, folder: Location) -> None:
        own = {"status": self.status, "reason": self.reason, "keys": self.keys, "seconds": self.seconds}
        trials = [trial.to_json() for trial in self.trials]
        (folder / layout.SWEEP).write_json(self._shared_json() | own | {"trials": trials})

    @classmethod
    def read(cls, folder: Location) -> "SweepMetadata | None":
        """None if the folder holds no sweep."""
        return _read(folder, layout.SWEEP, cls._from_json)

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> "SweepMetadata":
        return cls(
            **_shared_fields(stored),
            status=stored["status"],
            reason=stored["reason"],
            keys=stored["keys"],
            seconds=stored["seconds"],
            trials=[TrialRecord.from_json(trial) for trial in stored["trials"]],
        )


def read_marker(folder: Location, name: str) -> dict[str, Any] | None:
    """The file that marks a folder as a run's or a sweep's, if there is one and its format can be read."""
    try:
        stored = (folder / name).read_json()
    except ValueError as error:
        raise InputError(f"{folder / name} is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error}") from None
    if stored is None:
        return None
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{folder / name} was not written by distrain; choose another dir")
    if stored["format"] > layout.FORMAT:
        raise InputError(
            f"{folder} has format {stored['format']}, and this distrain reads up to {layout.FORMAT}; upgrade it"
        )
    return stored


def _read(folder: Location, name: str, from_json: Callable[[dict[str, Any]], T]) -> T | None:
    stored = read_marker(folder, name)
    try:
        return None if stored is None else from_json(stored)
    except KeyError as missing:
        raise InputError(f"{folder / name} is damaged: it lacks {missing}") from None
