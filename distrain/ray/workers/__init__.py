"""Ray Train workers: starting them, their line to the hub, and restarting them after a failure."""
