"""Runs the user's loading code (a Dataset, `collate`, `transform`) so that it gives the same on any worker."""
