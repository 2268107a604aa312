"""Writes a run's folder: its owner and lease, its stored config, status and history, and the rules for resuming."""
