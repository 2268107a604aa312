"""Checkpoints: what is in one, writing it in the background, and finding, checking and loading it."""
