"""Which rows each step takes, the values that follow the step number, and where a run stands. Arithmetic only."""
