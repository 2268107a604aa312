"""The names in a run's or a sweep's folder, and its format version."""

from distrain.storage import Location

FORMAT = 2

METADATA = "run.json"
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
    *(METADATA, SWEEP, STATUS, CONFIG, REDACTED_CONFIG, METRICS, EVENTS, SKIPS, CHECKPOINTS, PREPARED, ERROR, RAY_LOG),
    *(EARLIER, TRIALS, DONORS),
)


def remove_own(folder: Location) -> None:
    """Delete a folder that was made for a run that was then refused, unless something else has been put into it."""
    if set(folder.names()) <= {*WRITTEN, LEASE}:
        try:
            folder.remove()
        except OSError:  # another worker has just written the same refusal into it
            folder.remove()
