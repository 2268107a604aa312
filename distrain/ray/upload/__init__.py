"""Chooses the user's files that other hosts need, and takes them there."""
