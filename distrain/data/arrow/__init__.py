"""Arrow tables as rows of blocks, their column types, and cutting them into batches of tensors."""
