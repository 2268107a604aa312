"""The names in a run's or a sweep's folder, and its format version. The reference lists them from here."""

from distrain.storage import Location

FORMAT = 2

METADATA = "run.json"
"""Marks the folder as a run's. It records each start and change, and digests of the data and the code."""
SWEEP = "sweep.json"
"""Marks the folder as a sweep's. It has the status, the time spent, the changes, and each trial's values and state."""
STATUS = "status.json"
"""The run's status and progress, rewritten while it trains."""
CONFIG = "config.yaml"
"""The config, with its overrides and defaults filled in. If it holds secrets, only its owner can read it."""
REDACTED_CONFIG = "config.redacted.yaml"
"""A copy of the config without its secrets, if it has any."""
METRICS = "metrics.jsonl"
"""The history of training and validation metrics."""
EVENTS = "events.jsonl"
"""Alarms, rollbacks and warnings."""
SKIPS = "skip_batches.json"
"""The steps that the spike guard skipped, with their rows."""
CHECKPOINTS = "checkpoints"
"""The kept checkpoints."""
LEASE = "lease"
"""Records which process is writing the folder, so that a second one is refused."""
PREPARED = "prepared"
"""Data that was converted, mapped or packed before training. It can be deleted while nothing runs."""
ERROR = "error.txt"
"""Why the run failed, if it did."""
RAY_LOG = "ray.log"
"""Ray's own messages."""
EARLIER = "earlier"
"""The history and config of each start that saved no checkpoint, as `1/`, `2/` and so on."""
TRIALS = "trials"
"""A sweep's trials, as `000/`, `001/` and so on. Each is an ordinary run's folder."""
DONORS = "donors"
"""While a PBT sweep runs, the checkpoints that other trials may continue from."""
OUTPUTS = "outputs"
"""The files that callbacks write with `state.write`."""
TRACKERS = "trackers"
"""Records which run of each tracker belongs to this run, so that a resumed run continues it."""
TENSORBOARD = "tensorboard"
"""TensorBoard's event files."""
WANDB = "wandb"
"""The local files of Weights & Biases."""
PROFILES = "profiles"
"""The traces that the setting `profile` asks for."""
REPORT = "report.html"
"""The page that `distrain report` writes."""
PLOTS = "plots"
"""That page's plots, as PNG files."""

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
