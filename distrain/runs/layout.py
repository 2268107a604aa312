"""The names in a run's or a sweep's folder, and its format version."""

from typing import Any

from distrain.errors import InputError
from distrain.storage import Location

FORMAT = 1

FACTS = "run.json"
SWEEP = "sweep.json"
STATUS = "status.json"
CONFIG = "config.yaml"
REDACTED_CONFIG = "config.redacted.yaml"
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
SKIPS = "skip_batches.json"
CHECKPOINTS = "checkpoints"
LEASE = "lease"
PREPARED = "prepared"
ERROR = "error.txt"
RAY_LOG = "ray.log"
EARLIER = "earlier"
TRIALS = "trials"
DONORS = "donors"
OUTPUTS = "outputs"
TRACKERS = "trackers"
WANDB = "wandb"
PROFILES = "profiles"
PLOTS = "plots"

# Any run or sweep may replace these.
WRITTEN = (
    *(FACTS, SWEEP, STATUS, CONFIG, REDACTED_CONFIG, METRICS, EVENTS, SKIPS, CHECKPOINTS, PREPARED, ERROR, RAY_LOG),
    *(EARLIER, TRIALS, DONORS),
)


def remove_own(folder: Location) -> None:
    """Delete a folder that was made for a run that was then refused, unless something else has been put into it."""
    if set(folder.names()) <= {*WRITTEN, LEASE}:
        folder.remove()


def read_facts(folder: Location, name: str = FACTS) -> dict[str, Any] | None:
    """The file that marks a folder as a run's, or a sweep's. None if there is none."""
    try:
        facts = (folder / name).read_json()
    except ValueError as error:
        raise InputError(f"{folder / name} is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error}") from None
    if facts is None:
        return None
    if not isinstance(facts, dict) or not isinstance(facts.get("format"), int):
        raise InputError(f"{folder / name} was not written by distrain; choose another dir")
    if facts["format"] > FORMAT:
        raise InputError(f"{folder} has format {facts['format']}, and this distrain reads up to {FORMAT}; upgrade it")
    return facts


def read_status(folder: Location) -> dict[str, Any]:
    """It is rewritten often and not synced, so a power cut may leave it torn. Nothing depends on it but display."""
    try:
        return dict((folder / STATUS).read_json({}))
    except ValueError:
        return {}
