"""Healing in place: when a worker is lost, the others stop at a consistent cut, and a new group goes on from there."""
