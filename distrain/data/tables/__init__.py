"""Tables as a source of batches: in memory or streamed, with a cache of converted copies."""
