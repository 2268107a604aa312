"""All that touches Ray. Ray places the engine, restarts it and steers it; the engine does not know."""
