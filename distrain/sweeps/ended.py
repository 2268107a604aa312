"""What a new start means for the trials that are over, and that no run's owner will open again."""

from collections.abc import Callable, Iterator
from typing import Any

from distrain.config.changes import differences
from distrain.config.loading import storable
from distrain.config.mentions import texts
from distrain.config.settings import Config
from distrain.errors import InputError
from distrain.redaction import secrets_in
from distrain.runs import code, identity, layout
from distrain.runs.stored import exposes_secrets, store_config, stored_config
from distrain.storage import Location
from distrain.sweeps.ledger import Entry, Ledger
from distrain.sweeps.trials import trial_config

Values = dict[str, Any]


def review(ledger: Ledger, params_of: Callable[[Values], Values]) -> None:
    """Names the code that was edited since they ran, and stores their secrets as they are now.

    `params_of` gives a point's values, of which the ledger holds only a masked copy.
    """
    digests: dict[tuple[str, ...], dict[str, str]] = {}
    edits: dict[tuple[str, str, str], list[str]] = {}
    for entry, config, facts in _ended(ledger, params_of):
        uses = tuple(text for _, text, _ in texts(storable(config) | {"dir": None}) if ":" in text)
        if uses not in digests:  # reading the code takes long, and most trials have the same
            digests[uses] = code.digests(config)
        for file in code.edited(facts.get("code", {}), digests[uses]):
            edits.setdefault((file, facts["code"][file], digests[uses][file]), []).append(entry.name)
        if secrets_in(storable(config)):
            _renew_secrets(ledger.folder_of(entry), facts, config, ledger.base)
    for (file, old, new), names in edits.items():
        ledger.note_edit(file, old, new, names)


def _ended(ledger: Ledger, params_of: Callable[[Values], Values]) -> Iterator[tuple[Entry, Config, Values]]:
    """Each with the config that it would have now, and its run's facts."""
    for entry in ledger.entries:
        if entry.state == "open":
            continue
        try:
            facts = layout.read_facts(ledger.folder_of(entry))
            config = trial_config(ledger.config, ledger.base, params_of(entry.point), str(ledger.folder_of(entry)))
        except InputError:  # what only this trial needed may be gone
            continue
        if facts:
            yield entry, config, facts


def _renew_secrets(folder: Location, facts: Values, config: Config, base: str) -> None:
    """`eval` and `task()` build the best trial's task from the config in that trial's folder."""
    stored, old_base = stored_config(folder, facts)
    rotated = {change.key for change in identity.changes(stored, old_base, config, base) if change.is_secret}
    if rotated or exposes_secrets(folder):
        changes = differences(storable(stored), storable(config))
        overrides = {change.key: change.new for change in changes if change.key in rotated}
        store_config(folder, stored_config(folder, facts, overrides)[0])
