"""How workers share a model: the world of workers, the strategy interface, and DDP."""
