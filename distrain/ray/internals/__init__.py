"""The private parts of Ray 2.61's core, Train and Tune that distrain uses. The job client's are in jobs/client.py.

tests/ray/test_internals.py fails if Ray changes one of them. Run it before allowing a new Ray in pyproject.toml.
"""
