"""Says and records what has changed when a run is started again: settings, code, and the length of its curves."""

from collections.abc import Callable

from distrain.config.changes import Change
from distrain.config.schema import is_within
from distrain.runs import code_digests
from distrain.runs.metadata import RunMetadata


class Changelog:
    """The changes of one run. The caller stores `metadata`. `digests` are those of the code as it is now."""

    def __init__(
        self, metadata: RunMetadata, pending: list[Change], digests: dict[str, str], log: Callable[[str], None]
    ) -> None:
        self._metadata, self.pending, self._digests, self._log = metadata, pending, digests, log

    def keys_since(self, step: int) -> set[str]:
        """The settings that differ from what the checkpoint of this step was saved under."""
        recorded = {each["key"] for each in self._metadata.changes if each["step"] >= step}
        return recorded.union(change.key for change in self.pending)

    def changed_since(self, step: int, section: str) -> bool:
        """Whether one of those is this setting, or lies within it."""
        return any(is_within(key, [section]) for key in self.keys_since(step))

    def record_settings(self, step: int) -> None:
        for change in self.pending:
            self._log(f"from step {step} on, {change}")
            self._metadata.changes.append({"step": step, **change._asdict()})
        self.pending = []

    def record_length(self, step: int, length: int, has_curves: bool) -> None:
        old, self._metadata.curve_steps = self._metadata.curve_steps or length, length
        if has_curves and old != length:
            self._log(f"from step {step} on, the curves span {length:,} steps, not {old:,}")
            self._metadata.changes.append({"step": step, "key": "curve_steps", "old": old, "new": length})

    def record_edits(self, step: int) -> list[str]:
        """Returns the files that differ from those that the run was last trained with."""
        known = self._metadata.code or {}
        names = code_digests.edited(known, self._digests)
        for name in names:
            record = {"step": step, "key": "code", "file": name, "old": known[name], "new": self._digests[name]}
            if record not in self._metadata.changes:
                self._metadata.changes.append(record)
        return names

    def adopt_code(self, step: int) -> None:
        if names := self.record_edits(step):
            self._log(f"from step {step} on, the run goes on with edited code: {', '.join(names)}")
        self._metadata.code = self._digests
