"""A run's folder: checkpoints, history and lease, and reading it back. Only `packing` and `weights` import torch."""
