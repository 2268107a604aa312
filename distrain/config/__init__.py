"""Typed settings: how they are declared, read from files and overrides, and compared."""
