"""The run that a tracker follows, and what its folder remembers about the tracker's own run."""

import json
import math
import os
import posixpath
import uuid
from typing import Any

from distrain import layout
from distrain.config.changes import differences, may_change
from distrain.redaction import redacted
from distrain.storage import Location


class Subject:
    """`config` is as stored, but with its secrets masked. `first` is the first line of the run's history."""

    def __init__(
        self, tracker: str, folder: Location, config: dict[str, Any], first: dict[str, Any], resumed: bool
    ) -> None:
        self.folder, self.config = folder, config
        self.sweep = _sweep_around(folder)
        self._file = folder / layout.TRACKERS / f"{tracker}.json"
        try:
            self.notes: dict[str, Any] = self._file.read_json({})
        except ValueError:
            self.notes = {}
        if "config" in self.notes:  # older folders have secrets here
            self.remember(config=json.dumps(redacted(json.loads(self.notes["config"]))))
        loss = next((value for value in first["metrics"].values() if value and math.isfinite(value)), 0.0)
        if not self.notes or not (resumed or self._is_repeated(loss)):
            self.notes = {}
            self.remember(id=uuid.uuid4().hex[:16], config=json.dumps(config), first=loss)

    def _is_repeated(self, loss: float) -> bool:
        """A run with no checkpoint starts afresh, and perhaps with other settings or mended code."""
        changes = differences(json.loads(self.notes["config"]), self.config)
        same = all(may_change(change.key) for change in changes)
        return same and math.isclose(loss, self.notes["first"], rel_tol=1e-5)

    def remember(self, **notes: Any) -> None:
        self.notes |= notes
        self._file.write_json(self.notes)

    @property
    def name(self) -> str:
        return f"{self.sweep}/{self.folder.name}" if self.sweep else self.folder.name

    def project(self, variable: str) -> str:
        """Once chosen it is kept, so that a run may be continued from a shell that lacks the variable."""
        name = self.config["log"]["project"] or os.environ.get(variable) or self.notes.get("project", "distrain")
        self.remember(project=name)
        return str(name)


def _sweep_around(folder: Location) -> str | None:
    """The name of the sweep whose trial this is."""
    above = posixpath.dirname(folder.path)
    for path in (above, posixpath.dirname(above)):
        try:
            if path and folder.filesystem.get_file_info(posixpath.join(path, layout.SWEEP)).is_file:
                return posixpath.basename(path)
        except OSError:
            break  # the right to write a run's folder may not reach above it
    return None
