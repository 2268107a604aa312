"""Says and records what has changed when a run is started again: settings, code, and the length of its curves."""

from collections.abc import Callable, Iterable
from typing import Any

from distrain.config.changes import Change
from distrain.runs import code


class Changelog:
    """`facts` are those of run.json, which the caller stores. `digests` are those of the code as it is now."""

    def __init__(
        self, facts: dict[str, Any], pending: list[Change], digests: dict[str, str], say: Callable[[str], None]
    ) -> None:
        self._facts, self.pending, self._digests, self._say = facts, pending, digests, say

    def changed_since(self, step: int, keys: Iterable[str]) -> bool:
        """Whether any of these settings differs from what the checkpoint of this step was saved under."""
        changed = {each["key"] for each in self._facts["changes"] if each["step"] >= step}
        return not changed.union(change.key for change in self.pending).isdisjoint(keys)

    def record_settings(self, step: int) -> None:
        for change in self.pending:
            self._say(f"from step {step} on, {change}")
            self._facts["changes"].append({"step": step, **change._asdict()})
        self.pending = []

    def record_length(self, step: int, length: int, has_curves: bool) -> None:
        old, self._facts["curve_steps"] = self._facts.get("curve_steps", length), length
        if has_curves and old != length:
            self._say(f"from step {step} on, the curves span {length:,} steps, not {old:,}")
            self._facts["changes"].append({"step": step, "key": "curve_steps", "old": old, "new": length})

    def record_edits(self, step: int) -> list[str]:
        """Returns the files that differ from those that the run was last trained with."""
        known = self._facts.get("code", {})
        names = code.edited(known, self._digests)
        for name in names:
            record = {"step": step, "key": "code", "file": name, "old": known[name], "new": self._digests[name]}
            if record not in self._facts["changes"]:
                self._facts["changes"].append(record)
        return names

    def adopt_code(self, step: int) -> None:
        if names := self.record_edits(step):
            self._say(f"from step {step} on, the run goes on with edited code: {', '.join(names)}")
        self._facts["code"] = self._digests
