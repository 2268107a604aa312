"""What follows a spike: diagnosing its cause, and rolling back to a snapshot or a checkpoint."""
