"""Reads a run or a sweep back from its folder. Nothing here writes one, or runs stored code."""
