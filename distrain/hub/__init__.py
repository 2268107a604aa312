"""The hub merges the workers' totals and keeps the run's records. On Ray it lives in an actor, else on worker 0."""
