"""Finds a table's files, and reads Parquet, CSV and JSON Lines."""
