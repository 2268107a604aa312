"""A run's folder: its checkpoints, history and lease, and reading it back. Nothing here imports torch on its own."""
