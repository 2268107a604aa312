"""What the driver hands to a worker: an attempt, and the means to find the user's files on the worker's host."""

import contextlib
import os
import sys
from dataclasses import dataclass, replace

import ray
from ray import cloudpickle

from distrain.config.loading import given_objects
from distrain.launch.given_objects import require_picklable
from distrain.ray.upload.package import LocalCopy, Package, check_inputs, package_for
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


@dataclass(frozen=True)
class PackedAttempt:
    """An attempt with the driver's import paths, working folder and package of files.

    The attempt is pickled apart: it may hold the user's classes, which a worker can load only once it has the files.
    """

    attempt: bytes
    package: Package | None
    import_paths: list[str]
    folder: str

    @classmethod
    def pack(cls, attempt: Attempt) -> bytes:
        import_paths = [os.path.abspath(path) for path in sys.path]
        try:
            pickled = cloudpickle.dumps(attempt)
        except Exception:
            require_picklable(given_objects(attempt.config), cloudpickle.dumps)
            raise
        packed_attempt = cls(pickled, package_for(attempt.config), import_paths, os.getcwd())
        return bytes(cloudpickle.dumps(packed_attempt))

    @staticmethod
    def unpack(packed: bytes) -> "PackedAttempt":
        packed_attempt: PackedAttempt = cloudpickle.loads(packed)
        return packed_attempt

    def enter(self) -> Attempt:
        """Sets this process up as the driver's is. Returns the attempt, with its paths as this host has them."""
        copy = LocalCopy()
        if self.package:
            runtime = ray.get_runtime_context()
            session = os.path.join(runtime.get_temp_dir(), runtime.get_session_name())  # it goes with Ray's own files
            copy = self.package.unpack(os.path.join(session, "distrain"))
        # Copies go first: the host may have an older version of the code at the driver's path.
        sys.path[:0] = [copy.folder(path) for path in self.import_paths if copy.folder(path) != path]
        sys.path += [path for path in self.import_paths if path not in sys.path and os.path.exists(path)]
        with contextlib.suppress(OSError):
            os.chdir(copy.folder(self.folder))

        attempt: Attempt = cloudpickle.loads(self.attempt)
        if self.package:
            needs = dict(self.package.needs)
            if attempt.checkpoint:  # only a run's first step reads its first weights
                needs = {setting: path for setting, path in needs.items() if not setting.startswith("init_from")}
            check_inputs(needs, self.package.key_files)
        return replace(attempt, config=copy.config(attempt.config))

    def explained(self, outcome: Outcome) -> Outcome:
        """A failure on this host, with its remedy if it may have come of a file that was not sent."""
        return self.package.explained(outcome) if self.package else outcome
