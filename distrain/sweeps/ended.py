"""What a new start means for the trials that are over, and that no run's owner will open again."""

from collections.abc import Callable, Iterator
from typing import Any

from distrain.config.changes import differences
from distrain.config.loading import storable
from distrain.config.paths import texts
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.redaction import secrets_in
from distrain.runs import code_digests, identity
from distrain.runs.config_file import exposes_secrets, store_config, stored_config
from distrain.runs.metadata import RunMetadata, TrialRecord
from distrain.storage import Location
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.trials import trial_config

Values = dict[str, Any]


def review(sweep: SweepState, params_of: Callable[[Values], Values]) -> None:
    """Names the code that was edited since they ran, and stores their secrets as they are now.

    `params_of` gives a point's values, of which sweep.json holds only a masked copy.
    """
    digests: dict[tuple[str, ...], dict[str, str]] = {}
    edits: dict[tuple[str, str, str], list[str]] = {}
    for trial, config, metadata in _ended(sweep, params_of):
        uses = tuple(text for _, text, _ in texts(storable(config) | {"dir": None}) if ":" in text)
        if uses not in digests:  # reading the code takes long, and most trials have the same
            digests[uses] = code_digests.digests(config)
        known = metadata.code or {}
        for file in code_digests.edited(known, digests[uses]):
            edits.setdefault((file, known[file], digests[uses][file]), []).append(trial.name)
        if secrets_in(storable(config)):
            _renew_secrets(sweep.folder_of(trial), metadata, config, sweep.base)
    for (file, old, new), names in edits.items():
        sweep.note_edit(file, old, new, names)


def _ended(
    sweep: SweepState, params_of: Callable[[Values], Values]
) -> Iterator[tuple[TrialRecord, Config, RunMetadata]]:
    """The trials that are over, each with the config that it would have now, and its run's metadata."""
    for trial in sweep.trials:
        if trial.state == "open":
            continue
        folder = sweep.folder_of(trial)
        try:
            metadata = RunMetadata.read(folder)
            config = trial_config(sweep.config, sweep.base, params_of(trial.point), str(folder))
        except InputError:  # what only this trial needed may be gone
            continue
        if metadata:
            yield trial, config, metadata


def _renew_secrets(folder: Location, metadata: RunMetadata, config: Config, base: str) -> None:
    """Stores the present secrets in a trial's config, from which `eval` and `task()` build its task."""
    stored, old_base = stored_config(folder, metadata)
    rotated = {change.key for change in identity.changes(stored, old_base, config, base) if change.is_secret}
    if rotated or exposes_secrets(folder):
        changes = differences(storable(stored), storable(config))
        overrides = {change.key: change.new for change in changes if change.key in rotated}
        store_config(folder, stored_config(folder, metadata, overrides)[0])
