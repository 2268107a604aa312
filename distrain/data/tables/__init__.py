"""Tables as a source of batches: held in memory or streamed, with a cache of converted copies."""
