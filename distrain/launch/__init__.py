"""Getting a run going: the checks before it, signals during it, and the two launchers that need no Ray."""
