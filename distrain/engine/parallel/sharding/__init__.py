"""`shard`: FSDP2. It is imported only by a run that uses it, as torch takes seconds to load its part."""
