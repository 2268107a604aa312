"""Which rows are used, and in what order an epoch takes them. Nothing here reads a row."""
