"""Sums and counts, their means, and the ranking of validations. Plain numbers only."""
