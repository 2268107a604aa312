"""Finds a table's files, and reads Parquet, CSV, JSON, Arrow and ORC."""
