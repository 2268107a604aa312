"""Map-style Datasets as a source of batches."""
