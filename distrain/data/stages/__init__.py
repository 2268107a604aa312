"""What is done to rows once, before any is drawn: mapping, packing, and sorting into buckets by length."""
