"""The spike guard: small state machines on numbers that are the same on every worker."""
