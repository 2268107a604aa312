"""What the driver hands to a worker: an attempt, and the means to find the user's files on the worker's host."""

import contextlib
import os
import sys
from dataclasses import dataclass, field, replace

from ray import cloudpickle

from distrain.ray import internals
from distrain.ray.cluster import worker_checks
from distrain.ray.upload.package import Arrival, Package, parcel_for
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


@dataclass(frozen=True)
class Job:
    """An attempt, pickled apart because it may hold the user's classes, and where the driver found those."""

    attempt: bytes
    parcel: Package | None
    import_paths: list[str] = field(default_factory=lambda: [os.path.abspath(path) for path in sys.path])
    folder: str = field(default_factory=os.getcwd)

    @classmethod
    def pack(cls, attempt: Attempt) -> bytes:
        return bytes(cloudpickle.dumps(cls(cloudpickle.dumps(attempt), parcel_for(attempt.config))))

    @staticmethod
    def unpack(packed: bytes) -> "Job":
        job: Job = cloudpickle.loads(packed)
        return job

    def enter(self) -> Attempt:
        """Returns the attempt with its paths as this host has them."""
        arrival = self.parcel.open(os.path.join(internals.session_folder(), "distrain")) if self.parcel else Arrival()
        # Copies go first: the host may have an older version of the code at the driver's path.
        sys.path[:0] = [copy for path in self.import_paths if (copy := arrival.folder(path)) != path]
        sys.path += [path for path in self.import_paths if path not in sys.path and os.path.exists(path)]
        with contextlib.suppress(OSError):
            os.chdir(arrival.folder(self.folder))
        attempt: Attempt = cloudpickle.loads(self.attempt)
        if self.parcel:
            done_with = "init_from" if attempt.checkpoint else None
            needs = {key: path for key, path in self.parcel.needs.items() if key != done_with}
            worker_checks.check_inputs(needs, self.parcel.key_files)
        return replace(attempt, config=arrival.config(attempt.config))

    def explained(self, outcome: Outcome) -> Outcome:
        """A failure on this host, with its remedy if it may have come of a file that was not sent."""
        return self.parcel.explained(outcome) if self.parcel else outcome
